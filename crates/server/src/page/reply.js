// One reply of the chat, as it streams.

// The data of each server-sent event, up to [DONE].
async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

const FULL_CONTEXT = "This conversation has filled the model's context. Clear it to go on, or send less.";

function waitingFor(model) {
  if (model.told_to_sleep) return "The model was put to sleep, and answers after a POST to /wake_up";
  return model.state === "Ready" ? "Waiting for the first token" : "Waking the model";
}

// `record` is all that a reload keeps of it. Tokens are the server's count, since a chunk may hold several.
class Reply {
  #sent = performance.now();
  #first = null;
  #last = null;
  #ending = "";
  #context = Infinity;
  #redraw = null;
  #reasoning = element("p", { class: "reasoning", dir: "auto" });
  #fold = element("details", { hidden: "" }, element("summary", { class: "quiet" }, "Reasoning"), this.#reasoning);
  #text = element("div", { class: "content" });
  #status = element("p", { class: "speed quiet" });
  #error = element("p", { class: "error" });

  constructor(record) {
    this.record = { content: "", reasoning: "", status: "", error: "", ...record };
    const author = element("p", { class: "author quiet" }, record.model);
    this.node = element("div", { class: "assistant" }, author, this.#fold, this.#text, this.#status);
    this.#draw();
  }

  // `model` is its row of /model_states.
  begin(model) {
    this.#context = model.max_model_len ?? Infinity;
    this.node.setAttribute("aria-busy", "true");
    this.#status.textContent = waitingFor(model);
  }

  add({ choices: [choice], usage, prompt_progress: progress }) {
    const { content, reasoning } = choice?.delta ?? {};
    this.record.content += content ?? "";
    this.record.reasoning += reasoning ?? "";
    if (choice?.finish_reason === "length") this.#ending = "reached the length limit";
    if (choice?.finish_reason === "abort") this.#ending = "ended by the server";
    if (choice?.finish_reason === "length" && usage?.total_tokens >= this.#context) this.record.error = FULL_CONTEXT;
    if (usage?.completion_tokens > (this.#last?.tokens ?? 0)) {
      this.#last = { time: performance.now(), tokens: usage.completion_tokens };
      this.#first ??= this.#last;
    }
    this.record.status = progress
      ? `Reading the prompt: ${number(progress.processed)} of ${number(progress.total)} tokens`
      : this.#speed();
    // The whole text is parsed each time, so not for each token.
    this.#redraw ??= setTimeout(() => this.#draw(), 30 + this.record.content.length / 200);
  }

  end(error) {
    if (error?.name === "AbortError") this.#ending = "stopped";
    else if (error?.message.includes("maximum context length")) this.record.error = `${FULL_CONTEXT}\n${error.message}`;
    else if (error) this.record.error = explained(error);
    this.record.status = this.#speed();
    this.#draw();
    this.node.removeAttribute("aria-busy");
  }

  #speed() {
    const [first, last] = [this.#first, this.#last];
    return [
      last?.time > first?.time && `${number((1000 * (last.tokens - first.tokens)) / (last.time - first.time))} tokens/s`,
      first && `first token in ${duration(first.time - this.#sent)}`,
      last && counted(last.tokens, "token"),
      this.#ending,
    ].filter(Boolean).join(" · ");
  }

  #draw() {
    const [{ content, reasoning, status, error }, log] = [this.record, this.node.parentNode];
    const isAtEnd = log && log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    clearTimeout(this.#redraw);
    this.#redraw = null;
    this.#fold.hidden = !reasoning;
    this.#reasoning.textContent = reasoning;
    // Blocks that are finished stay, and with them the user's selection.
    const fresh = markdown(content);
    while (this.#text.children.length > fresh.length) this.#text.lastChild.remove();
    for (const [index, node] of fresh.entries()) {
      const old = this.#text.children[index];
      if (!old) this.#text.append(node);
      else if (!old.isEqualNode(node)) old.replaceWith(node);
    }
    this.#status.textContent = status;
    this.#error.textContent = error;
    if (error) this.node.append(this.#error);
    // It follows the reply, unless the user has scrolled up to read.
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }
}


// The chat box.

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

// Tokens are the server's count, since a chunk may hold several.
class Reply {
  content = "";
  #sent = performance.now();
  #first = null;
  #last = null;
  #ending = "";
  #reasoning = element("p", { class: "reasoning", dir: "auto" });
  #text = element("p", { class: "content", dir: "auto" });
  #speed = element("p", { class: "speed quiet" }, "Waiting for the first token");
  node = element("div", { class: "assistant", "aria-busy": "true" }, this.#reasoning, this.#text, this.#speed);

  add({ choices: [choice], usage }) {
    const { content, reasoning } = choice?.delta ?? {};
    if (reasoning) this.#reasoning.append(reasoning);
    if (content) this.#text.append(content);
    this.content += content ?? "";
    if (choice?.finish_reason === "length") this.#ending = "reached the length limit";
    if (choice?.finish_reason === "abort") this.#ending = "ended by the server";
    if (usage?.completion_tokens > (this.#last?.tokens ?? 0)) {
      this.#last = { time: performance.now(), tokens: usage.completion_tokens };
      this.#first ??= this.#last;
      this.#showSpeed();
    }
  }

  end(error) {
    if (error?.name === "AbortError") this.#ending = "stopped";
    else if (error) this.node.append(element("p", { class: "error" }, explained(error)));
    this.#showSpeed();
    this.node.removeAttribute("aria-busy");
  }

  #showSpeed() {
    const [first, last] = [this.#first, this.#last];
    this.#speed.textContent = [
      last?.time > first?.time && `${number((1000 * (last.tokens - first.tokens)) / (last.time - first.time))} tokens/s`,
      first && `first token in ${duration(first.time - this.#sent)}`,
      last && counted(last.tokens, "token"),
      this.#ending,
    ].filter(Boolean).join(" · ");
  }
}

const explained = (error) => (error instanceof TypeError ? "The connection to the server failed." : error.message);

const dataUrlOf = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

// The images that go with the next message. The server judges what they are, and names what it cannot take.
class Attachments {
  #images = [];

  constructor() {
    const take = (event, transfer) => {
      // Office programs copy text together with a picture of it.
      const isText = event.type === "paste" && transfer.types.includes("text/rtf");
      if (!transfer.files.length || isText) return;
      event.preventDefault();
      this.#add([...transfer.files]);
    };
    byId("draft").onpaste = (event) => take(event, event.clipboardData);
    byId("chat").ondrop = (event) => take(event, event.dataTransfer);
    byId("chat").ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
  }

  async #add(files) {
    const read = await Promise.allSettled(files.map(async (file) => ({ name: file.name, url: await dataUrlOf(file) })));
    this.set([...this.#images, ...read.flatMap(({ value }) => value ?? [])]);
    for (const [index, { reason }] of read.entries()) {
      if (reason) byId("attachments").append(element("p", { class: "error" }, `Cannot read ${files[index].name}.`));
    }
  }

  get all() {
    return this.#images;
  }

  set(images) {
    this.#images = images;
    const thumbnail = (image) => {
      const button = element("button", { type: "button", title: "Remove", "aria-label": `Remove ${image.name}` }, picture(image));
      button.onclick = () => this.set(images.filter((other) => other !== image));
      return button;
    };
    byId("attachments").replaceChildren(...images.map(thumbnail));
  }
}

const picture = ({ name, url }) => element("img", { src: url, alt: name });

class Chat {
  #turns = [];
  #attachments = new Attachments();
  #running = null;

  // `onChange` hears of whatever may have changed a model's state.
  constructor(onChange) {
    this.onChange = onChange;
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      if (this.#running) this.#running.abort();
      else this.#send();
    };
    byId("draft").onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.#running && !byId("send").disabled) this.#send();
    };
    byId("clear").onclick = () => {
      this.#running?.abort();
      this.#turns = [];
      this.#attachments.set([]);
      byId("messages").replaceChildren();
    };
  }

  offer(names) {
    setOptions(byId("model"), names.map((name) => [name, name]));
    byId("model").hidden = names.length < 2;
    byId("send").disabled = !names.length && !this.#running;
  }

  async #send() {
    const [draft, log, turns] = [byId("draft"), byId("messages"), this.#turns];
    const [text, images] = [draft.value, this.#attachments.all];
    if (!text.trim() && !images.length) return;
    const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    const question = { role: "user", content: images.length ? [...parts, { type: "text", text }] : text };
    const reply = new Reply();
    // Follows the reply, unless the user has scrolled up to read.
    const following = (change) => {
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      change();
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    };
    log.append(element("p", { class: "user", dir: "auto" }, ...images.map(picture), text), reply.node);
    log.scrollTop = log.scrollHeight;
    draft.value = "";
    this.#attachments.set([]);
    this.#running = new AbortController();
    byId("send").textContent = "Stop";

    let failure;
    try {
      const body = {
        model: byId("model").value,
        messages: [...turns, question],
        stream: true,
        stream_options: { include_usage: true, continuous_usage_stats: true },
      };
      const response = await call("v1/chat/completions", { body, signal: this.#running.signal });
      this.onChange();
      for await (const chunk of chunksOf(response)) following(() => reply.add(chunk));
    } catch (error) {
      failure = error;
    }
    following(() => reply.end(failure));
    if (reply.content || !failure) {
      turns.push(question, { role: "assistant", content: reply.content });
    } else if (turns === this.#turns) {
      draft.value ||= text;
      this.#attachments.set([...images, ...this.#attachments.all]);
    }
    this.#running = null;
    byId("send").textContent = "Send";
    this.onChange();
  }
}


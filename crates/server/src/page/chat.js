// The chat box.

const questionNode = ({ text, images }) => element("p", { class: "user", dir: "auto" }, ...images.map(picture), text);

function messageOf({ text, images }) {
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: images.length ? [...parts, { type: "text", text }] : text };
}

class Chat {
  // Each has a question, and the record of its reply.
  #turns = tabStorage.load("conversation") ?? [];
  // From each name that can chat to its row of /model_states.
  #models = new Map();
  #attachments = new Attachments();
  #running = null;

  // `onChange` hears of whatever may have changed a model's state.
  constructor(onChange) {
    this.onChange = onChange;
    byId("composer").onsubmit = (event) => event.preventDefault();
    byId("send").onclick = (event) => {
      // The second click of two would stop the reply that the first began.
      if (event.detail > 1) return;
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
      this.#save();
      this.#attachments.set([]);
      byId("messages").replaceChildren();
    };
    addEventListener("pagehide", () => this.#save());
    const log = byId("messages");
    log.append(...this.#turns.flatMap(({ question, reply }) => [questionNode(question), new Reply(reply).node]));
    log.scrollTop = log.scrollHeight;
  }

  offer(models) {
    const able = models.filter(({ tasks }) => tasks.includes("generate"));
    const isFirst = !this.#models.size;
    this.#models = new Map(able.flatMap((model) => model.names.map((name) => [name, model])));
    setOptions(byId("model"), [...this.#models.keys()].map((name) => [name, name]));
    const latest = this.#turns.at(-1)?.reply.model;
    if (isFirst && this.#models.has(latest)) byId("model").value = latest;
    byId("model").hidden = this.#models.size < 2;
    byId("send").disabled = !able.length && !this.#running;
    byId("no-chat").hidden = able.length > 0 || !models.some(({ tasks }) => tasks.length);
  }

  // Images that the browser has no space for are left out.
  #save() {
    const textOnly = ({ question, reply }) => ({ question: { ...question, images: [] }, reply });
    if (!tabStorage.save("conversation", this.#turns)) tabStorage.save("conversation", this.#turns.map(textOnly));
  }

  async #send() {
    const [draft, log, turns, model] = [byId("draft"), byId("messages"), this.#turns, byId("model").value];
    const question = { text: draft.value, images: this.#attachments.all };
    if (!question.text.trim() && !question.images.length) return;
    const earlier = turns.flatMap((turn) => [messageOf(turn.question), { role: "assistant", content: turn.reply.content }]);
    const reply = new Reply({ model });
    reply.begin(this.#models.get(model));
    turns.push({ question, reply: reply.record });
    log.append(questionNode(question), reply.node);
    log.scrollTop = log.scrollHeight;
    draft.value = "";
    this.#attachments.set([]);
    this.#running = new AbortController();
    byId("send").textContent = "Stop";

    let failure;
    try {
      const body = {
        model,
        messages: [...earlier, messageOf(question)],
        stream: true,
        stream_options: { include_usage: true, continuous_usage_stats: true },
        return_progress: true,
      };
      const response = await call("v1/chat/completions", { body, signal: this.#running.signal });
      this.onChange();
      for await (const chunk of chunksOf(response)) reply.add(chunk);
    } catch (error) {
      failure = error;
    }
    reply.end(failure);
    if (failure && !reply.record.content && turns === this.#turns) {
      turns.pop();
      draft.value ||= question.text;
      this.#attachments.set([...question.images, ...this.#attachments.all]);
    }
    this.#save();
    this.#running = null;
    byId("send").textContent = "Send";
    this.onChange();
  }
}


// The list of models. Only /model_states is asked, which wakes nothing.

// It is changed in place, so that it keeps its focus and stays open.
class ModelRow {
  #summary = element("summary", {});
  #changes = element("ol", { class: "quiet" });
  #shown = null;
  node = element("details", {}, this.#summary, this.#changes);

  show(model) {
    if (this.#shown === JSON.stringify(model)) return;
    this.#shown = JSON.stringify(model);
    const facts = [
      model.pinned && "pinned",
      model.told_to_sleep && "asleep until /wake_up",
      model.active_requests > 0 && counted(model.active_requests, "request"),
      model.waiting_requests > 0 && `${model.waiting_requests} waiting`,
      model.memory_bytes > 0 && bytes(model.memory_bytes) + (model.state === "Ready" ? "" : " when awake"),
    ];
    this.#summary.replaceChildren(
      element("span", { class: "name" }, model.id),
      element("span", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
      element("span", { class: "state", "data-state": model.state }, model.state),
    );
    if (model.error) this.#summary.append(element("span", { class: "error" }, model.error));
    const change = ({ time, state, reason }) =>
      element("li", {}, [timeOfDay(time * 1000), state, reason].filter(Boolean).join(" · "));
    this.#changes.replaceChildren(...model.history.slice(-8).reverse().map(change));
  }
}

class ModelList {
  #rows = [];

  show({ models, memory_reserved_bytes: reserved, memory_budget_bytes: budget }) {
    byId("memory").textContent = budget ? `${bytes(reserved)} of ${bytes(budget)} reserved` : "";
    if (this.#rows.length !== models.length) {
      this.#rows = models.map(() => new ModelRow());
      byId("models").replaceChildren(...this.#rows.map((row) => row.node));
    }
    for (const [index, model] of models.entries()) this.#rows[index].show(model);
  }

  explain(message) {
    this.#rows = [];
    byId("memory").textContent = "";
    byId("models").replaceChildren(element("p", { class: "quiet" }, message));
  }
}


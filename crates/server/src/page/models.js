// The list of models. Only /model_states and /v1/models are asked, which wake nothing.

function modelRow(model, open) {
  const facts = [
    model.pinned && "pinned",
    model.active_requests > 0 && counted(model.active_requests, "request"),
    model.waiting_requests > 0 && `${model.waiting_requests} waiting`,
    model.memory_bytes > 0 && bytes(model.memory_bytes) + (model.state === "Ready" ? "" : " when awake"),
  ];
  const summary = element(
    "summary", {},
    element("span", { class: "name" }, model.id),
    element("span", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
    element("span", { class: "state", "data-state": model.state }, model.state),
  );
  if (model.error) summary.append(element("span", { class: "error" }, model.error));
  const change = ({ time, state, reason }) =>
    element("li", {}, [timeOfDay(time * 1000), state, reason].filter(Boolean).join(" · "));
  const changes = element("ol", { class: "quiet" }, ...model.history.slice(-8).reverse().map(change));
  return element("details", { "data-id": model.id, ...(open && { open: "" }) }, summary, changes);
}

class ModelList {
  #shown = null;

  show(states) {
    const { models, memory_reserved_bytes: reserved, memory_budget_bytes: budget } = states;
    byId("memory").textContent = budget ? `${bytes(reserved)} of ${bytes(budget)} reserved` : "";
    // Rebuilding would lose the user's selection and focus.
    if (this.#shown === JSON.stringify(models)) return;
    this.#shown = JSON.stringify(models);
    const open = [...byId("models").querySelectorAll("[open]")].map((row) => row.dataset.id);
    byId("models").replaceChildren(...models.map((model) => modelRow(model, open.includes(model.id))));
  }

  explain(message) {
    this.#shown = null;
    byId("memory").textContent = "";
    byId("models").replaceChildren(element("p", { class: "quiet" }, message));
  }
}


// The model's task list, shown above the composer.

import { h, renderIfChanged } from "../dom.js";
import { renderIcon } from "../icons.js";

const TASKS_NOTE = "outlast:tasks";
const STATUS_LABELS = { pending: "Pending", in_progress: "In progress", done: "Done" };

export class TaskList {
  element = h("details.task-list", { open: true, hidden: true });

  constructor(viewModel) {
    this.viewModel = viewModel;
  }

  update() {
    const tasks = this.viewModel.notes[TASKS_NOTE] ?? [];
    const doneCount = tasks.filter(({ status }) => status === "done").length;
    this.element.hidden = !tasks.length;
    renderIfChanged(this.element, JSON.stringify(tasks), () => [
      h("summary", `Tasks: ${doneCount} of ${tasks.length} done`),
      h("ol", { tabindex: 0, "aria-label": "Tasks" }, tasks.map(renderTask)),
    ]);
  }
}

function renderTask({ text, status }) {
  const attributes = { role: "img", "aria-label": STATUS_LABELS[status] };
  const marker = h("span.task-marker", attributes, status === "done" && renderIcon("check"));
  return h("li", { "data-task-status": status }, marker, text);
}

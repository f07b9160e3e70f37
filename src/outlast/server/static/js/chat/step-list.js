// The chat's summary of a workflow that an agent has called as a tool, or of its program.

import { h, renderIfChanged } from "../dom.js";
import { buildPageLink, pluralize } from "../format.js";
import { renderIcon } from "../icons.js";
import { renderPlainText } from "../results.js";
import { buildLabel } from "../runs/nodes.js";
import { listSignalWaits, renderSignalPrompt } from "../workflows/controls.js";
import { formatProgramOutput, renderProgramCode } from "../workflows/program.js";
import { flattenStages } from "../workflows/structure.js";

const MAX_ROWS = 12;

export class StepList {
  #rows = h("div");
  #output = h("div");
  #signals = h("div");
  #footer = h("span");

  constructor(viewModel) {
    this.viewModel = viewModel;
    const { isProgram } = viewModel.workflow;
    const label = `Inspect the ${isProgram ? "program" : "workflow"}`;
    const link = h("a", { href: buildPageLink("runs", viewModel.id) }, label);
    this.element = h(
      ".step-list",
      isProgram && renderProgramCode(viewModel.items[0]),
      this.#rows,
      this.#output,
      this.#signals,
      h("p.remark", link, this.#footer),
    );
  }

  update() {
    const { viewModel } = this;
    const output =
      viewModel.workflow.isProgram && viewModel.items.findLast(({ kind }) => kind === "output");
    const labels = flattenStages(viewModel.items.slice(-MAX_ROWS))
      .filter((item) => item.kind !== "user" && item !== output)
      .slice(-MAX_ROWS)
      .map((item) => buildLabel(item, viewModel));
    renderIfChanged(this.#rows, labels, () => labels.map(renderRow));
    if (output && !this.#output.firstChild)
      this.#output.append(h("div", renderPlainText(formatProgramOutput(output))));
    const waits = listSignalWaits(viewModel, () => null, MAX_ROWS);
    renderIfChanged(
      this.#signals,
      waits.map(({ key }) => key),
      () => waits.map(renderSignalPrompt),
    );
    this.#footer.textContent = ` · ${pluralize(viewModel.step, "step")}`;
  }
}

const renderRow = ({ role, iconName, title, text, status, statusText }) =>
  h(
    `.span.is-${role}`,
    { "data-status": status },
    h("span.symbol", renderIcon(iconName)),
    h("b.cut", title),
    h("span.cut.faint.grow", text),
    h("span.aside", statusText),
  );

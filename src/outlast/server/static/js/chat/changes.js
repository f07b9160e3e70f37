// The steps that changed a workspace: their diffs, which of them are in effect, undo and redo.

import { buildRunPath, fetchJson } from "../api.js";
import { showDialog, showToast, withErrorToast } from "../dialogs.js";
import { renderDiff } from "../diff.js";
import { h, renderButton, renderEmptyState, setChildren } from "../dom.js";
import { pluralize } from "../format.js";
import { renderIcon } from "../icons.js";

const CONFLICT_DIALOGS = {
  last_copy: { title: "Undo only the rest?", submitLabel: "Undo the rest" },
  edits: { title: "Replace other edits?", submitLabel: "Go ahead" },
  unconfirmed: {
    title: "Remove or overwrite these files?",
    text: "They changed while a command ran with no sandbox, so some may be yours.",
    submitLabel: "Go ahead",
  },
};

export class ChangeList {
  #expandedSteps = new Set();

  /** `onRestore` is called after each undo and redo. */
  constructor(runId, onRestore) {
    Object.assign(this, { runId, onRestore });
  }

  render({ steps, undone_steps: undoneSteps, can_redo: canRedo }, isRunActive) {
    if (!steps.length)
      return renderEmptyState(
        "undo",
        "No changes yet",
        "Each step that changes a file can be undone here.",
      );
    const isUndone = ({ step }) => undoneSteps.includes(step);
    const redoButton = renderButton("Redo", () => this.#requestUndo({ redo: true }));
    redoButton.disabled = isRunActive || !canRedo;
    const state = h(
      "p.grow",
      h("b", { role: "status" }, describeState(steps, isUndone)),
      h(
        "span.faint",
        isRunActive
          ? "Undo is available once the run has stopped."
          : "Undo reverts a step and those after it.",
      ),
    );
    return [
      h(".changes-head", state, redoButton),
      steps.toReversed().map((step) => this.#renderStep(step, isUndone(step), isRunActive)),
    ];
  }

  #renderStep({ step, paths }, isUndone, isRunActive) {
    const changes = h("div");
    const ontoggle = withErrorToast(async ({ target }) => {
      this.#expandedSteps[target.open ? "add" : "delete"](step);
      if (!target.open) return;
      const { diff } = await fetchJson(buildRunPath(this.runId, "diff", { step }));
      setChildren(changes, renderDiff(diff, true));
    });
    const summary = h(
      "summary.entry",
      renderIcon("right"),
      h("b", `Step ${step}`),
      h("span.cut.faint", paths.slice(0, 9).join(", ")),
    );
    const undoButton = renderButton("Undo", () => this.#requestUndo({ step }), { iconName: "undo" });
    undoButton.disabled = isRunActive;
    return h(
      `.change.${isUndone ? "undone" : ""}`,
      h("details", { open: this.#expandedSteps.has(step), ontoggle }, summary, changes),
      isUndone ? h("span.step-state.faint", "Undone") : undoButton,
    );
  }

  #requestUndo = withErrorToast(async (request) => {
    try {
      await this.#sendUndo(request);
    } catch (error) {
      if (error.status !== 409) throw error;
      showConflictDialog(error, (consent) => this.#sendUndo({ ...request, ...consent }));
    }
  });

  async #sendUndo(body) {
    const { restored, removed, left, kept } = await fetchJson(buildRunPath(this.runId, "undo"), {
      body,
    });
    const sentences = [
      `${pluralize(restored.length, "file")} restored, ${removed.length} removed`,
      left.length && `Not in the snapshots: ${left.join(", ")}`,
      kept.length && `Kept: ${kept.join(", ")}`,
    ];
    showToast(sentences.filter(Boolean).join(". "));
    await this.onRestore();
  }
}

function describeState(steps, isUndone) {
  const lastIndex = steps.findLastIndex((step) => !isUndone(step));
  if (lastIndex < 0) return `The files are as before step ${steps[0].step}`;
  const skippedCount = steps.slice(0, lastIndex).filter(isUndone).length;
  const exception = skippedCount ? `, without ${pluralize(skippedCount, "undone step")}` : "";
  return `The files are as after step ${steps[lastIndex].step}${exception}`;
}

function showConflictDialog({ reason, paths, message }, onConsent) {
  const isUnconfirmed = reason === "unconfirmed";
  showDialog({
    text: message,
    ...CONFLICT_DIALOGS[reason],
    fields:
      isUnconfirmed &&
      h(
        "ul",
        paths.map((path) => h("li", path)),
      ),
    danger: true,
    onSubmit: () => onConsent(isUnconfirmed ? { confirmed: paths } : { force: true }),
  });
}

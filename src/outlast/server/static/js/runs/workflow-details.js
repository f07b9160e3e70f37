// The inspector's content for the items of a workflow's run.

import { renderApproval } from "../approval.js";
import { getCallStatus, isWait, summarizeArguments } from "../calls.js";
import { h, renderIfChanged } from "../dom.js";
import {
  buildPageLink,
  formatDuration,
  formatTimestamp,
  formatUsage,
  renderBadge,
} from "../format.js";
import { renderIcon } from "../icons.js";
import { parseJsonExactly } from "../json.js";
import { renderRedoButton, renderSignalPrompt } from "../workflows/controls.js";
import { renderStatusBar } from "../workflows/fan-out.js";
import { formatProgramOutput, renderProgramCode } from "../workflows/program.js";
import {
  renderCallHistory,
  renderJsonSection,
  renderProperties,
  renderSection,
  renderTextSection,
} from "./sections.js";

const MAX_LISTED_STEPS = 50;
const MAX_HIGHLIGHTED_LENGTH = 100000;
const ATTENTION_STATUSES = ["failed", "waiting", "interrupted", "stopped"];

export const WORKFLOW_RENDERERS = {
  user: (item, { workflow }) => [
    renderProperties({ Started: formatTimestamp(item.at) }),
    workflow.isProgram
      ? renderSection("Program", renderProgramCode(item))
      : [renderValueSection("Input", item.text), renderRedoButton(item.run, 1, item.text)],
  ],

  output: (item, { workflow }) => [
    renderProperties({ Returned: formatTimestamp(item.at) }),
    workflow.isProgram
      ? renderTextSection("Output", formatProgramOutput(item))
      : renderValueSection("Output", item.text),
  ],

  group(group, viewModel, { progressElement, revealStep }) {
    const renderStepLink = (step) =>
      h(
        "button.step-link",
        { onclick: () => revealStep(step) },
        h("b.cut", step.name),
        h("span.cut.faint.grow", summarizeArguments(step)),
        renderBadge(...getCallStatus(step, viewModel.status)),
      );
    const steps = listStepsNeedingAttention(group, viewModel);
    return [
      progressElement,
      renderProperties({ Started: formatTimestamp(group.at) }),
      steps.length > 0 && renderSection("Failed or waiting", steps.map(renderStepLink)),
      !viewModel.workflow.isProgram && renderRedoButton(group.run, group.steps[0].step),
    ];
  },

  call: (step, viewModel, { liveElement }) => [
    renderProperties(getStepProperties(step, viewModel)),
    step.pending.slice(0, MAX_LISTED_STEPS).map((item) => renderApproval(item, "run")),
    step.stepKind === "signal" && !step.result && renderSignalPrompt(step),
    step.originalArguments && renderJsonSection("Input before the edit", step.originalArguments),
    !isWait(step) && renderJsonSection("Input", step.arguments),
    renderOutcome(step, liveElement),
    // A child run has an attempt for each time that it woke.
    !step.child && renderCallHistory(step),
    h(
      ".buttons",
      step.children.map((id) =>
        h("a.button", { href: buildPageLink("runs", id) }, renderIcon("external"), "Open its run"),
      ),
      !viewModel.workflow.isProgram && renderRedoButton(step.run, step.step),
    ),
  ],
};

function getStepProperties(step, viewModel) {
  const { result, mapItem, seconds } = step;
  const wakeAt = step.wakeAt ?? (!result && step.childWait?.wakeAt);
  return {
    Status: renderBadge(...getCallStatus(step, viewModel.status)),
    Step: `${step.step} (${step.stepKind})`,
    Item: mapItem && `${mapItem.index + 1} of ${mapItem.size}`,
    Key: step.stepKey,
    Started: formatTimestamp(step.attempts[0]?.at ?? step.at),
    [step.stepKind === "signal" ? "Times out" : "Wakes"]: wakeAt && formatTimestamp(wakeAt),
    Ended: result && isWait(step) && formatTimestamp(result.at),
    Took: seconds !== null && formatDuration(seconds),
    Spent: result?.usage && formatUsage(result.usage),
    "Call id": step.id,
  };
}

function renderOutcome(step, liveElement) {
  const { result, stepKind } = step;
  if (!result)
    return (
      stepKind === "function" &&
      step.attempts.length > 0 &&
      renderSection("Output so far", liveElement)
    );
  if (result.outcome !== "ok") return !isWait(step) && renderTextSection("Error", result.output);
  if (stepKind === "agent" || result.is_text) return renderTextSection("Output", result.output);
  return stepKind !== "timer" && renderValueSection("Output", result.output);
}

/** Render a value that is stored as JSON text. A string is shown without its quotes and escapes. */
function renderValueSection(title, text) {
  if (text.length > MAX_HIGHLIGHTED_LENGTH) return renderTextSection(title, text);
  try {
    const value = parseJsonExactly(text);
    return typeof value === "string"
      ? renderTextSection(title, value)
      : renderJsonSection(title, value);
  } catch {
    return renderTextSection(title, text); // it has NaN or Infinity
  }
}

const listStepsNeedingAttention = (group, { status }) =>
  group.steps
    .filter((step) => ATTENTION_STATUSES.includes(getCallStatus(step, status)[0]))
    .slice(0, MAX_LISTED_STEPS);

/** Return a value that changes with a fan-out's details. Its progress is updated separately. */
export const getFanOutVersion = (group, viewModel) =>
  listStepsNeedingAttention(group, viewModel).map(({ key, version }) => [key, version]);

export const updateFanOutProgress = (element, { statusText, text, counts }) =>
  renderIfChanged(element, [statusText, counts], () => [
    h("p", h("b", statusText), h("span.faint", ` · ${text}`)),
    renderStatusBar(counts),
  ]);

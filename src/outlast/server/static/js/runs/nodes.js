// The items and labels that the graph and the timeline share.

import {
  getCallStatus,
  getIconName,
  isWait,
  summarizeArguments,
} from "../calls.js";
import { formatRunningTime, getServerTime } from "../clock.js";
import {
  formatCount,
  formatDuration,
  getTotalTokens,
  isActive,
  pluralize,
  truncateToLine,
} from "../format.js";
import { buildFanOutLabel } from "../workflows/fan-out.js";
import { formatProgramOutput, getProgramCode } from "../workflows/program.js";

const SEVERITY_STATUSES = { bad: "failed", warn: "interrupted", good: "completed" };

/** Return the run's items, plus a placeholder for the model request in progress. */
export function listItems(viewModel) {
  if (viewModel.workflow) return viewModel.items;
  const isThinking = isActive(viewModel.status) && !viewModel.isIdle && !viewModel.openCalls.length;
  const placeholder = {
    kind: "thinking",
    key: `${viewModel.id} next`,
    run: viewModel.id,
    step: viewModel.step + 1,
    at: viewModel.info.updated,
  };
  const items = viewModel.items.filter((item) => !item.isRepeated);
  return isThinking ? [...items, placeholder] : items;
}

/** Return the loaded child runs to draw below the item. A workflow's step only links to its own. */
export const listChildRuns = (item, getViewModel) =>
  ((!item.stepKind && item.children) || []).map((id) => getViewModel(id)).filter(Boolean);

const formatRunningSince = (startedAt) =>
  `Running · ${formatRunningTime(getServerTime() - startedAt)}`;
const summarizeValue = (text) => (text === "null" ? "None" : truncateToLine(text));

export function buildLabel(item, viewModel) {
  switch (item.kind) {
    case "group":
      return buildFanOutLabel(item, viewModel);
    case "output":
      return {
        role: "answer",
        iconName: "check",
        title: "Output",
        text: viewModel.workflow.isProgram
          ? truncateToLine(formatProgramOutput(item))
          : summarizeValue(item.text),
      };
    case "user":
      if (viewModel.workflow?.isProgram) {
        const text = truncateToLine(getProgramCode(item));
        return { role: "user", iconName: "terminal", title: "Program", text };
      }
      if (viewModel.workflow)
        return { role: "user", iconName: "play", title: "Input", text: summarizeValue(item.text) };
      return {
        role: "user",
        iconName: "user",
        title: item === viewModel.items[0] ? "Prompt" : "Message",
        text: truncateToLine(item.text),
      };
    case "thinking":
      return {
        role: "model",
        iconName: "spark",
        title: `Step ${item.step}`,
        text: "Waiting for the model",
        status: "running",
        statusText: formatRunningSince(item.at),
      };
    case "note":
      return {
        role: "note",
        iconName: item.iconName,
        title: item.title,
        text: truncateToLine(item.text),
        status: SEVERITY_STATUSES[item.severity],
      };
    case "reply": {
      const statusText = `${formatCount(getTotalTokens(item.usage))} tok · ${formatDuration(item.seconds)}`;
      const text =
        truncateToLine(item.text.trim().split("\n", 1)[0]) ||
        (item.calls.length ? pluralize(item.calls.length, "tool call") : "No text");
      return item.isAnswer && !item.calls.length
        ? { role: "answer", iconName: "check", title: "Answer", text, statusText }
        : { role: "model", iconName: "spark", title: `Step ${item.step}`, text, statusText };
    }
    case "call": {
      const [status, statusLabel] = getCallStatus(item, viewModel.status);
      const { seconds } = item;
      const attemptPrefix =
        item.attempts.length > 1 && !item.child ? `×${item.attempts.length} · ` : "";
      const statusText =
        attemptPrefix +
        (status === "completed" && seconds !== null ? formatDuration(seconds) : statusLabel);
      return {
        role: getCallRole(item),
        iconName: getIconName(item),
        title: item.name,
        text: summarizeArguments(item),
        statusText: status === "running" ? formatRunningSince(item.attempts.at(-1).at) : statusText,
        status,
      };
    }
  }
}

function getCallRole(call) {
  if (isWait(call)) return "wait";
  return call.children.length ? "agent" : "call";
}

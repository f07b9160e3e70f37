// The icon, summary and status of a tool call, shared by chat cards and graph nodes.

import {
  convertToText,
  formatDuration,
  formatShortTime,
  formatTimestamp,
  isActive,
  truncateToLine,
} from "./format.js";

const TOOL_ICONS = {
  run_command: "terminal",
  run_code: "terminal",
  write_file: "edit",
  edit_file: "edit",
  read_file: "file",
  list_files: "folder",
  search_files: "search",
  search: "search",
  read_page: "globe",
  wikipedia: "globe",
  ask_user: "question",
  save_memory: "bookmark",
  search_memory: "bookmark",
  delete_memory: "bookmark",
  load_skill: "spark",
};
const STEP_ICONS = { agent: "agents", workflow: "graph", timer: "clock", signal: "signal" };
const OUTCOME_STATUSES = {
  ok: ["completed", "Done"],
  error: ["failed", "Error"],
  invalid: ["failed", "Invalid"],
  timeout: ["failed", "Timed out"],
  cancelled: ["cancelled", "Cancelled"],
  denied: ["cancelled", "Denied"],
  unknown: ["interrupted", "In doubt"],
};
const PENDING_LABELS = {
  approval: "Needs approval",
  in_doubt: "In doubt",
  question: "Needs an answer",
};

/** Return true for a workflow's step that executes nothing: a timer, or a wait for a signal. */
export const isWait = ({ stepKind }) => stepKind === "timer" || stepKind === "signal";

export function getIconName(call) {
  if (call.stepKind in STEP_ICONS) return STEP_ICONS[call.stepKind];
  if (Object.hasOwn(TOOL_ICONS, call.name)) return TOOL_ICONS[call.name];
  return call.child || call.name.startsWith("transfer_to_") ? "agents" : "tool";
}

function summarizeWait({ stepKind, wakeAt, waitSeconds, result }) {
  if (wakeAt && !result) return `until ${formatShortTime(wakeAt)}`;
  if (stepKind === "timer") return formatDuration(waitSeconds);
  return result?.outcome === "ok" ? truncateToLine(result.output) : "a signal";
}

export function summarizeArguments(call) {
  if (isWait(call)) return summarizeWait(call);
  const { arguments: callArguments, unreadable } = call;
  const primaryArgument =
    callArguments.command ??
    callArguments.query ??
    callArguments.url ??
    callArguments.path ??
    callArguments.prompt ??
    callArguments.question;
  return truncateToLine(
    unreadable ?? primaryArgument ?? Object.values(callArguments).map(convertToText).join(", "),
  );
}

/** Return `[status, label]`. The status selects the colour. */
export function getCallStatus(call, runStatus) {
  const { outcome, details } = call.result ?? {};
  if (details?.timed_out) return OUTCOME_STATUSES.timeout;
  if (outcome === "ok" && details?.exit_code) return ["failed", `Exit ${details.exit_code}`];
  if (call.stepKind && details?.status === "stopped") return ["stopped", "Stopped"];
  if (outcome) return OUTCOME_STATUSES[outcome];
  if (call.pending.length) return ["waiting", PENDING_LABELS[call.pending[0].reason]];
  if (call.stepKind === "signal" || call.childWait?.needsInput) return ["waiting", "Waiting"];
  if (call.stepKind === "timer" || call.childWait) return ["sleeping", "Sleeping"];
  const attempt = call.attempts.at(-1);
  if (!attempt || attempt.end) return ["queued", "Queued"];
  return isActive(runStatus) ? ["running", "Running"] : OUTCOME_STATUSES.unknown;
}

export function formatDecision({
  type,
  by,
  at,
  always,
  answer,
  reason,
  expired,
  arguments: editedArguments,
}) {
  if (expired) return `Denied because its approval expired, ${formatTimestamp(at)}`;
  let verb = "Approved";
  if (type === "call_denied") verb = "Denied";
  else if (answer != null) verb = "Answered";
  else if (editedArguments) verb = "Edited and approved";
  const scope = always ? " for the conversation" : "";
  const suffix = reason ? `: ${reason}` : "";
  return `${verb}${scope} by ${by}, ${formatTimestamp(at)}${suffix}`;
}

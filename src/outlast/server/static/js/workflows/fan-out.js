// The label and the progress bar of a fan-out: a `map`, or many concurrent steps.

import { getCallStatus } from "../calls.js";
import { h } from "../dom.js";
import { pluralize } from "../format.js";
import { isFolded } from "./structure.js";

// The first of these that any step has is the fan-out's status.
const STATUS_LABELS = {
  running: "running",
  waiting: "waiting",
  sleeping: "sleeping",
  interrupted: "in doubt",
  failed: "failed",
  stopped: "stopped",
  cancelled: "cancelled",
  queued: "not started",
  completed: "done",
};

/** Return `[status, count]` pairs. A `map` item that has not started counts as one queued step. */
function countByStatus(group, viewModel) {
  const counts = { queued: 0 };
  for (const step of group.steps) {
    const [status] = getCallStatus(step, viewModel.status);
    counts[status] = (counts[status] ?? 0) + 1;
  }
  // If the workflow has gone on after a map without a failure, its last items needed no step.
  const hasEnded = viewModel.step > group.steps.at(-1).step || viewModel.status === "completed";
  if (group.size && !(hasEnded && counts.completed === group.steps.length))
    counts.queued += group.size - group.branches.length;
  return Object.keys(STATUS_LABELS)
    .filter((status) => counts[status])
    .map((status) => [status, counts[status]]);
}

/** Move the finished steps to the front, from where a progress bar grows. */
const sortForDisplay = (counts) =>
  counts.toSorted(([a], [b]) => (b === "completed") - (a === "completed"));

export function buildFanOutLabel(group, viewModel) {
  const counts = countByStatus(group, viewModel);
  const status = counts.find(([name]) => name !== "queued")?.[0] ?? "queued";
  return {
    role: "fan-out",
    iconName: "layers",
    title: [...new Set(group.steps.map(({ name }) => name))].slice(0, 3).join(", "),
    text: sortForDisplay(counts)
      .map(([name, count]) => `${count.toLocaleString("en")} ${STATUS_LABELS[name]}`)
      .join(" · "),
    statusText: group.size ? pluralize(group.size, "item") : pluralize(group.steps.length, "step"),
    status,
    counts: sortForDisplay(counts),
    isExpanded: !isFolded(group),
  };
}

export const renderStatusBar = (counts) =>
  h(
    "span.status-bar",
    counts.map(([status, count]) => h("i", { "data-status": status, style: { flexGrow: count } })),
  );

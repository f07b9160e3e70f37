// The timeline layout. Long idle periods, such as between two messages, are compressed.

import { isWait } from "../calls.js";
import { getServerTime } from "../clock.js";
import { h } from "../dom.js";
import { formatDuration } from "../format.js";
import { renderIcon } from "../icons.js";
import { flattenStages, isFolded } from "../workflows/structure.js";
import { buildLabel, listChildRuns, listItems } from "./nodes.js";

const ROW_HEIGHT = 34;

export function buildTimelineLayout(root, getViewModel) {
  const now = getServerTime();
  const rows = [];
  // The scale covers the work of folded steps too. A wait adds only its two ends, so that a sleep
  // of days is compressed like any idle period.
  const workSpans = [];

  function getSpans(item, viewModel) {
    if (item.kind === "group")
      return [getExtent(item.steps.flatMap((step) => getSpans(step, viewModel)))];
    const openSpanEnd = Math.max(viewModel.info.updated, viewModel.status === "running" ? now : 0);
    if (isWait(item)) return [[item.at, Math.max(item.result?.at ?? openSpanEnd, item.at)]];
    if (item.attempts?.length)
      return item.attempts.map(({ at, seconds }) => [
        at,
        seconds === undefined ? Math.max(openSpanEnd, at) : at + (seconds ?? 0),
      ]);
    return (item.failures ?? [item]).map(({ at, seconds }) => [at - (seconds ?? 0), at]);
  }

  function addToScale(item, viewModel) {
    const spans = getSpans(item, viewModel);
    workSpans.push(...(isWait(item) ? spans[0].map((at) => [at, at]) : spans));
  }

  function addRows(item, viewModel, depth) {
    rows.push({ item, viewModel, depth });
    if (item.kind !== "group") addToScale(item, viewModel);
    else if (isFolded(item)) for (const step of item.steps) addToScale(step, viewModel);
    else
      for (const member of flattenStages(item.branches.flat()))
        addRows(member, viewModel, depth + 1);
    for (const call of item.calls ?? []) addRows(call, viewModel, depth + 1);
    for (const child of listChildRuns(item, getViewModel))
      for (const childItem of flattenStages(listItems(child).slice(item.child ? 1 : 0)))
        addRows(childItem, child, depth + 1);
  }

  for (const item of flattenStages(listItems(root))) addRows(item, root, 0);
  const getPosition = createTimeScale(workSpans);
  const startedAt = root.items[0].at;
  const nodes = rows.map(({ item, viewModel, depth }, index) => ({
    item,
    y: 8 + index * ROW_HEIGHT,
    height: ROW_HEIGHT,
    getLabel() {
      const spans = getSpans(item, viewModel);
      const bars = spans.map((span) => span.map(getPosition));
      return { ...buildLabel(item, viewModel), depth, offset: spans[0][0] - startedAt, bars };
    },
    render: renderRow,
  }));
  return { kind: "timeline", height: rows.length * ROW_HEIGHT + 16, nodes, decorations: [] };
}

const getExtent = (spans) =>
  spans.reduce(([start, end], [from, to]) => [Math.min(start, from), Math.max(end, to)]);

/** Return a function that maps a timestamp to a position from 0 to 100. */
function createTimeScale(spans) {
  spans.sort(([a], [b]) => a - b);
  const maxGapSeconds = Math.max(spans.reduce((sum, [from, to]) => sum + to - from, 0) / 25, 0.05);
  const positions = new Map();
  let latestEnd = spans[0][0];
  let skippedSeconds = spans[0][0];
  for (const [from, to] of spans) {
    skippedSeconds += Math.max(from - latestEnd - maxGapSeconds, 0);
    latestEnd = Math.max(latestEnd, to);
    positions.set(from, from - skippedSeconds).set(to, to - skippedSeconds);
  }
  return (at) => Math.round((10000 * positions.get(at)) / (latestEnd - skippedSeconds || 1)) / 100;
}

function renderRow(label) {
  const { role, iconName, title, text, statusText, status, depth, offset, bars, counts } = label;
  const name = h(
    "span.name",
    { style: { paddingLeft: `${depth * 16}px` } },
    h("span.symbol", renderIcon(iconName)),
    counts && renderIcon("right"),
    h("b", title),
    h("span.cut.faint", text),
  );
  const track = h(
    "span.track",
    bars.map(([from, to]) => h("i", { style: { left: `${from}%`, width: `${to - from}%` } })),
  );
  return h(
    `button.span.is-${role}`,
    { "data-status": status, "aria-expanded": label.isExpanded?.toString() },
    h("span.faint.offset", `+${formatDuration(offset)}`),
    name,
    track,
    h("span.aside", statusText),
  );
}

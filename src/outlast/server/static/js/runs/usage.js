// A run's working time, and its usage by agent and by model, as the server computes them.

import { formatRunningTime, getServerTime, renderTickingText } from "../clock.js";
import { h } from "../dom.js";
import { formatCost, formatCount, formatDuration, pluralize } from "../format.js";

export function renderWorkingTime({ status, working_seconds: seconds = 0, working_as_of: asOf }) {
  if (status !== "running" || !asOf) return formatDuration(seconds);
  return renderTickingText(() => formatRunningTime(seconds + getServerTime() - asOf));
}

export function formatTotalCost({ cost, unpriced_count: unpricedCount }) {
  if (!unpricedCount) return formatCost(cost);
  return cost ? `${formatCost(cost)}+` : "unknown";
}

/** Return the models that answered, which after a fallback are not the one in `info`. */
export function formatModels(info, usage) {
  const models = usage.models.filter(({ count, failures }) => count > failures);
  return models.map(({ name }) => name).join(", ") || info.model || "none yet";
}

/** Render the breakdowns that say more than the run's totals. */
export function renderUsage({ agents, models, children }) {
  const agentRows = [...agents, { ...children, name: "Child runs" }].filter(hasUsage);
  const hasModelDetails = models.length > 1 || models.some(({ failures }) => failures);
  return [
    agentRows.length > 1 && renderBreakdown("By agent", agentRows, () => []),
    hasModelDetails && renderBreakdown("By model", models, describeRequests),
  ];
}

const hasUsage = ({ tokens, cost }) => tokens > 0 || cost > 0;

const describeRequests = ({ count, failures }) => [
  pluralize(count, "request") + (failures ? `, ${formatCount(failures)} failed` : ""),
];

function renderBreakdown(title, rows, describeCounts) {
  const renderEntry = (totals) => {
    const usage = [`${formatCount(totals.tokens)} tokens`, formatTotalCost(totals)];
    const parts = [...describeCounts(totals), ...(hasUsage(totals) ? usage : [])];
    return h("li", h("b", totals.name), ` ${parts.join(" · ")}`);
  };
  return h(".run-usage", h("span.faint", title), h("ul", rows.map(renderEntry)));
}

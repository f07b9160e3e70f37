// The overview page: runs, failures, latency, tokens and cost over time.

import { fetchJson } from "./api.js";
import { renderChart } from "./chart.js";
import {
  coalesceCalls,
  h,
  renderButton,
  renderEmptyState,
  renderIfChanged,
  renderSegmentedControl,
  renderSkeleton,
} from "./dom.js";
import { formatCost, formatCount, formatDuration, pluralize } from "./format.js";
import { renderHeader, setTitle } from "./header.js";
import { formatTotalCost } from "./runs/usage.js";
import { watchRunList } from "./socket.js";
import { getViewChoice, setViewOptions } from "./view-state.js";

const GROUPINGS = { agent: "By agent", model: "By model", tool: "By tool" };
const RANGES = { 1: "24 hours", 7: "7 days", 30: "30 days", 90: "90 days" };
const COUNT_TITLES = { agent: "Runs", model: "Requests", tool: "Calls" };
const POLL_INTERVAL_MS = 100; // the server itself waits for a while before it answers

const formatLatency = ({ mean_seconds: seconds }) =>
  seconds === null ? "–" : formatDuration(seconds);
const formatFailureRate = ({ failure_rate: rate }) =>
  rate.toLocaleString("en", { style: "percent", maximumFractionDigits: 1 });

async function fetchOverview(by, days) {
  const fetchIn = (zone) => fetchJson(`api/overview?${new URLSearchParams({ by, days, ...zone })}`);
  try {
    return await fetchIn({ timezone: Intl.DateTimeFormat().resolvedOptions().timeZone });
  } catch (error) {
    if (error.status !== 400) throw error;
    // The server's time zone database lacks the browser's name for the zone.
    return fetchIn({ utc_offset: -new Date().getTimezoneOffset() / 60 });
  }
}

export function renderOverviewPage({ signal }) {
  let days = getViewChoice("days", RANGES, 7);
  let groupBy = getViewChoice("by", GROUPINGS, "agent");
  let data = null;
  const tiles = h(".tiles");
  const body = h("div", renderSkeleton(8));

  const loadMetrics = coalesceCalls(async () => {
    try {
      data = await fetchOverview(groupBy, days);
      renderMetrics();
      if (data.uncounted && !signal.aborted) setTimeout(loadMetrics, POLL_INTERVAL_MS);
    } catch (error) {
      renderIfChanged(body, error.message, () =>
        renderEmptyState(
          "alert",
          "The overview can't be shown",
          error.message,
          renderButton("Try again", loadMetrics),
        ),
      );
    }
  });

  function selectView(...choice) {
    [groupBy, days] = choice;
    setViewOptions({ by: groupBy, days });
    loadMetrics();
  }

  function renderMetrics() {
    // The grouping has changed, and its request is still in flight.
    if (!data.series[groupBy]) return;
    renderIfChanged(tiles, data.total, () => renderSummary(data.total));
    renderIfChanged(body, [data, groupBy], () => [
      data.uncounted > 200 &&
        h(
          "p.note",
          h("i.spinner"),
          `Counting ${pluralize(data.uncounted, "more run")}. This happens once.`,
        ),
      data.groups.length
        ? renderBreakdown(data, groupBy)
        : h(
            ".sheet",
            renderEmptyState(
              "chart",
              "Nothing in this period",
              `Once runs have ${groupBy === "tool" ? "called tools" : "been made"}, their figures appear here.`,
            ),
          ),
    ]);
  }

  setTitle("Overview");
  watchRunList(loadMetrics, signal);
  loadMetrics();
  const groupControl = renderSegmentedControl(
    "Group by",
    GROUPINGS,
    groupBy,
    (value) => selectView(value, days),
  );
  const periodControl = renderSegmentedControl("Period", RANGES, days, (value) =>
    selectView(groupBy, value),
  );
  return h(
    ".page",
    renderHeader(h("h1", "Overview")),
    h(".scroller", h(".wide", h(".filters", groupControl, h(".grow"), periodControl), tiles, body)),
  );
}

function renderSummary(overall) {
  const renderTile = (name, value, caption) =>
    h(".tile", h("span.faint", name), h("b", value), h("span.faint.cut", caption));
  return [
    renderTile("Runs", formatCount(overall.count), "not counting sub-agents"),
    renderTile("Failures", formatCount(overall.failures), `${formatFailureRate(overall)} of runs`),
    renderTile("Latency", formatLatency(overall), "mean, for an answer"),
    renderTile("Tokens", formatCount(overall.tokens), "input and output"),
    renderTile(
      "Cost",
      formatTotalCost(overall),
      overall.unpriced_count
        ? `${pluralize(overall.unpriced_count, "request")} unpriced`
        : "at list prices",
    ),
  ];
}

function renderBreakdown(data, groupBy) {
  const { groups, plots, slot_starts: slotStarts, width } = data;
  const renderPlot = ({ title, metric, format, isLineChart }) =>
    renderChart({
      title,
      format,
      isLineChart,
      slotStarts,
      width,
      groups: plots.map((plot) => ({ name: plot.name, values: plot[metric] })),
    });
  const measures = [
    { title: COUNT_TITLES[groupBy], metric: "count", format: formatCount },
    { title: "Failures", metric: "failures", format: formatCount },
    {
      title: "Latency",
      metric: "mean_seconds",
      format: formatDuration,
      formatTotal: formatLatency,
      isLineChart: true,
    },
    groupBy !== "tool" && { title: "Tokens", metric: "tokens", format: formatCount },
    groupBy !== "tool" && {
      title: groups.some((totals) => totals.unpriced_count) ? "Known cost" : "Cost",
      metric: "cost",
      format: (value) => formatCost(value).replace(/(\.\d\d+?)0+$/, "$1"),
      formatTotal: formatTotalCost,
    },
  ].filter(Boolean);
  const renderRow = (totals, index) =>
    h(
      "tr",
      h(
        "td.main",
        h("span.cut", h(`i.swatch.series-${Math.min(index, plots.length - 1)}`), totals.name),
      ),
      measures.map(({ metric, format, formatTotal }) =>
        h("td.number", formatTotal ? formatTotal(totals) : format(totals[metric])),
      ),
    );
  const headerRow = h(
    "tr",
    h("th.main", groupBy),
    measures.map(({ title }) => h("th.number", title)),
  );
  return [
    h(
      ".legend",
      plots.map(({ name }, index) => h("span", h(`i.swatch.series-${index}`), name)),
    ),
    h(".charts", measures.map(renderPlot)),
    h(".sheet", h("table", h("thead", headerRow), h("tbody", groups.slice(0, 200).map(renderRow)))),
  ];
}

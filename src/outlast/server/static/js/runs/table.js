// The live table of all runs in the journal.

import { fetchJson } from "../api.js";
import { renderTickingText } from "../clock.js";
import {
  coalesceCalls,
  h,
  renderButton,
  renderEmptyState,
  renderIconButton,
  renderIfChanged,
  renderSkeleton,
} from "../dom.js";
import {
  buildPageLink,
  capitalize,
  formatCost,
  formatCount,
  formatRelativeTime,
  formatTimestamp,
  formatTimeUntil,
  getRunStatus,
  getRunTitle,
  getTotalTokens,
  pluralize,
  renderBadge,
} from "../format.js";
import { renderHeader, setTitle } from "../header.js";
import { renderIcon } from "../icons.js";
import { watchRunList } from "../socket.js";
import { getViewOptions, setViewOptions } from "../view-state.js";
import { showStartDialog } from "../workflows/controls.js";
import { parseMetadataFilter } from "./metadata-filter.js";
import { renderWorkingTime } from "./usage.js";

const PAGE_SIZE = 50;
const NO_FILTERS = { q: "", metadata: "", status: "", agent: "" };
const TABS = [
  "running",
  "queued",
  "waiting",
  "sleeping",
  "interrupted",
  "failed",
  "stopped",
  "cancelled",
  "completed",
];
const TAB_HINTS = {
  waiting: "Waiting for a decision, an answer or a signal",
  sleeping: "Waiting only for a timer",
};

export function renderRunTablePage({ config, signal }) {
  const setFilters = (changes) => {
    setViewOptions({ offset: "", ...changes });
    loadRuns();
  };
  const renderTextFilter = (name, label, placeholder) =>
    h("input", {
      type: "search",
      placeholder,
      "aria-label": label,
      maxlength: 500,
      value: getViewOptions().get(name),
      oninput: ({ target }) => setFilters({ [name]: target.value }),
    });
  const search = renderTextFilter("q", "Search runs", "Search runs");
  const metadata = renderTextFilter("metadata", "Metadata", "Metadata: key=value");
  const agents = h(
    "select",
    { "aria-label": "Agent", onchange: () => setFilters({ agent: agents.value }) },
    h("option", "All agents"),
  );
  const tabs = h(".tabs", { role: "group", "aria-label": "Status" });
  const body = h(".sheet", renderSkeleton(8));
  const pager = h(".pager");
  const clearFilters = () => {
    search.value = metadata.value = "";
    setFilters(NO_FILTERS);
  };

  function renderPage(page, filters) {
    const { status, agent, offset } = filters;
    // Runs were deleted since this page was selected.
    if (offset && !page.runs.length)
      return setFilters({ offset: Math.max(Math.ceil(page.total / PAGE_SIZE) - 1, 0) * PAGE_SIZE });
    renderIfChanged(tabs, [page.statuses, page.sleeping_count, status], () =>
      renderTabs(page, status, (value) => setFilters({ status: value })),
    );
    const agentNames = [...new Set([...page.agents, agent])].filter(Boolean);
    renderIfChanged(agents, agentNames, () => [
      h("option", { value: "" }, "All agents"),
      agentNames.map((name) => h("option", { value: name }, name)),
    ]);
    agents.value = agent;
    const isFiltered = Object.keys(NO_FILTERS).some((name) => filters[name]);
    renderIfChanged(body, [page.runs, isFiltered], () =>
      page.runs.length ? renderTable(page.runs) : renderNoRuns(isFiltered, clearFilters, config),
    );
    renderIfChanged(
      pager,
      [page.total, offset],
      () => page.runs.length > 0 && renderPager(page, offset, (offset) => setFilters({ offset })),
    );
  }

  function renderError(error) {
    for (const element of [tabs, pager]) renderIfChanged(element, null, () => null);
    const isInvalidFilter = error instanceof SyntaxError || error.status < 500;
    renderIfChanged(body, error.message, () =>
      renderEmptyState(
        "alert",
        isInvalidFilter ? "This filter is incomplete or invalid" : "The runs can't be listed",
        error.message,
        isInvalidFilter
          ? renderButton("Clear the filters", clearFilters)
          : renderButton("Try again", loadRuns),
      ),
    );
  }

  const loadRuns = coalesceCalls(async () => {
    if (signal.aborted) return;
    const filters = readFilters();
    try {
      const page = await fetchPage(filters);
      if (!signal.aborted) renderPage(page, filters);
    } catch (error) {
      renderError(error);
    }
  });
  setTitle("Runs");
  watchRunList(loadRuns, signal);
  loadRuns();
  const tools = h(
    ".filters",
    h("label.with-icon.search-filter", renderIcon("search"), search),
    h("label.with-icon.metadata-filter", renderIcon("braces"), metadata),
    agents,
  );
  const startButton =
    config.workflows.length > 0 &&
    renderButton("Start a workflow", () => showStartDialog(config.workflows), { iconName: "play" });
  return h(
    ".page",
    renderHeader(h("h1", "Runs"), h(".bar-tools", startButton)),
    h(".scroller", h(".wide", tools, tabs, body, pager)),
  );
}

function readFilters() {
  const options = Object.fromEntries(getViewOptions());
  return { ...NO_FILTERS, ...options, offset: Number(options.offset ?? 0) };
}

/** Fetch the page for the first meaning of the metadata filter that any run has. */
async function fetchPage(filters) {
  let page;
  for (const metadata of parseMetadataFilter(filters.metadata)) {
    page = await fetchJson(`api/runs?${buildQuery({ ...filters, metadata })}`);
    if (page.agents.length) break;
  }
  for (const run of page.runs) Object.assign(run, page.working_times[run.id]);
  return page;
}

function buildQuery({ q, metadata, status, agent, offset }) {
  const query = { q, metadata, status, agent, offset, limit: PAGE_SIZE, times: true };
  // In the API, a sleeping run is a `waiting` one.
  if (status === "waiting" || status === "sleeping")
    Object.assign(query, { status: "waiting", sleeping: status === "sleeping" });
  return new URLSearchParams(Object.entries(query).filter(([, value]) => value !== ""));
}

function renderTabs({ statuses, sleeping_count: sleepingCount }, selectedTab, onSelect) {
  const waitingCount = (statuses.waiting ?? 0) - sleepingCount;
  const counts = { ...statuses, waiting: waitingCount, sleeping: sleepingCount };
  const totalCount = Object.values(statuses).reduce((sum, runCount) => sum + runCount, 0);
  const renderTab = (value, text, runCount) =>
    h(
      "button",
      {
        "data-key": value,
        "aria-pressed": String(value === selectedTab),
        title: TAB_HINTS[value],
        onclick: () => onSelect(value),
      },
      text,
      h("span.faint", formatCount(runCount)),
    );
  return [
    renderTab("", "All", totalCount),
    TABS.filter((name) => counts[name] || name === selectedTab).map((name) =>
      renderTab(name, capitalize(name), counts[name] ?? 0),
    ),
  ];
}

function renderPager({ runs, total }, offset, onSelect) {
  const renderPageButton = (iconName, label, targetOffset, disabled) =>
    Object.assign(
      renderIconButton(iconName, label, () => onSelect(targetOffset)),
      { disabled },
    );
  return [
    h("span.faint", `${offset + 1}–${offset + runs.length} of ${pluralize(total, "run")}`),
    renderPageButton("left", "Newer runs", Math.max(offset - PAGE_SIZE, 0), !offset),
    renderPageButton("right", "Older runs", offset + PAGE_SIZE, offset + PAGE_SIZE >= total),
  ];
}

function renderNoRuns(isFiltered, clearFilters, { agents }) {
  if (isFiltered)
    return renderEmptyState(
      "search",
      "No run matches",
      "Try other words, or fewer filters.",
      renderButton("Clear the filters", clearFilters),
    );
  return renderEmptyState(
    "list",
    "No runs yet",
    "Runs from the chat, the terminal and your own scripts all appear here, as they happen.",
    agents.length > 0 && h("a.button.primary", { href: "#/" }, "Start a chat"),
  );
}

function renderTable(runs) {
  const headerRow = h(
    "tr",
    h("th", "Status"),
    h("th.main", "Prompt"),
    h("th.roomy", "Agent"),
    h("th.roomy", "Started"),
    h("th.number.roomy", { title: "Working time, without waits and downtime" }, "Time"),
    ["Steps", "Tokens"].map((name) => h("th.number.roomy", name)),
    h("th.number", "Cost"),
  );
  return h("table.runs", h("thead", headerRow), h("tbody", runs.map(renderRow)));
}

const renderRow = (run) =>
  h(
    "tr",
    {
      onclick: ({ target }) =>
        target.closest("a") || (location.hash = buildPageLink("runs", run.id)),
    },
    h(
      "td",
      renderBadge(getRunStatus(run)),
      run.is_sleeping &&
        h(
          "span.wake-time",
          { title: formatTimestamp(run.wake_at) },
          renderTickingText(() => `wakes ${formatTimeUntil(run.wake_at)}`),
        ),
    ),
    h(
      "td.main",
      h(
        "a.cut",
        { href: buildPageLink("runs", run.id), "data-key": run.id },
        run.is_workflow && h("span.kind-tag", "Workflow"),
        getRunTitle(run),
      ),
    ),
    h("td.roomy", { title: run.model }, h("span.cut", run.agent)),
    h(
      "td.roomy.faint",
      { title: formatTimestamp(run.created) },
      renderTickingText(() => formatRelativeTime(run.created)),
    ),
    [renderWorkingTime(run), run.steps, formatCount(getTotalTokens(run))].map((content) =>
      h("td.number.roomy", content),
    ),
    h(`td.number.${run.cost == null ? "faint" : ""}`, formatCost(run.cost)),
  );

// The run page: a graph or a timeline, and the inspector.

import {
  cancelRun,
  exportRun,
  RESUMABLE_STATUSES,
  resumeRun,
  showDeleteDialog,
} from "../actions.js";
import { renderApproval } from "../approval.js";
import { watchClock } from "../clock.js";
import {
  h,
  renderButton,
  renderIconButton,
  renderIfChanged,
  renderLoadError,
  renderSegmentedControl,
  renderSkeleton,
  setChildren,
  throttleToFrame,
} from "../dom.js";
import {
  buildPageLink,
  formatCost,
  formatCount,
  formatShortTime,
  formatTimestamp,
  getRunStatus,
  getRunTitle,
  getTotalTokens,
  isActive,
  renderBadge,
} from "../format.js";
import { renderHeader, setTitle } from "../header.js";
import { renderIcon } from "../icons.js";
import { watchRun } from "../socket.js";
import { renderUnservedNotice } from "../unserved.js";
import {
  getViewChoice,
  getViewOptions,
  preserveScrollPosition,
  setViewOptions,
} from "../view-state.js";
import { listSignalWaits, renderSignalPrompt } from "../workflows/controls.js";
import { toggleGroup } from "../workflows/structure.js";
import { Canvas } from "./canvas.js";
import { buildGraphLayout } from "./graph.js";
import { Inspector } from "./inspector.js";
import { formatMetadataFilter } from "./metadata-filter.js";
import { buildTimelineLayout } from "./timeline.js";
import { formatModels, renderUsage, renderWorkingTime } from "./usage.js";

const MAX_EXPANDED_SUBAGENTS = 150;
const MAX_PROMPTS = 20;
const LAYOUT_BUILDERS = { graph: buildGraphLayout, timeline: buildTimelineLayout };

export function renderRunPage({ id, signal }) {
  const scheduleUpdate = throttleToFrame(updatePage);
  const viewModels = new Map([[id, watchRun(id, scheduleUpdate, signal)]]);
  const viewModel = viewModels.get(id);
  let view = getViewChoice("view", LAYOUT_BUILDERS, "graph");
  let keyToSelect = getViewOptions().get("node");
  let renderedVersion = null;

  /** Subscribe to `runId` if necessary. Return its view model, or null until it has loaded. */
  function getViewModel(runId) {
    if (runId && !viewModels.has(runId) && viewModels.size <= MAX_EXPANDED_SUBAGENTS)
      viewModels.set(runId, watchRun(runId, scheduleUpdate, signal));
    return viewModels.get(runId)?.isLoaded ? viewModels.get(runId) : null;
  }

  function redrawCanvas() {
    renderedVersion = null;
    updatePage();
    canvas.revealSelection();
  }

  function activateItem(item) {
    if (item.kind !== "group") return;
    toggleGroup(item);
    redrawCanvas();
  }

  function revealStep(step) {
    for (const group of step.groups) group.isFolded = false;
    canvas.select(step);
    redrawCanvas();
  }

  function showItem(item) {
    keyToSelect = null;
    inspector.show(item);
    setViewOptions({ node: item?.key });
  }

  function updateCanvas() {
    const layout = LAYOUT_BUILDERS[view](viewModel, getViewModel);
    canvas.show(layout);
    // A sub-agent's node appears only once its run has loaded.
    const node = keyToSelect && layout.nodes.find(({ item }) => item.key === keyToSelect);
    if (node) canvas.select(node.item);
  }

  const inspector = new Inspector(getViewModel, { onClose: () => canvas.select(null), revealStep });
  const canvas = new Canvas({ onSelect: showItem, onActivate: activateItem }, signal);
  preserveScrollPosition(canvas.element, signal);
  // The bars and the labels of running calls grow with the time.
  watchClock(() => properties.isConnected && viewModel.status === "running" && updateCanvas(), signal);
  const title = h(".title");
  const tools = h(".bar-tools");
  const properties = h("dl.facts");
  const usage = h("div");
  const [notice, approvals, signalPrompts, overflowNote] = [h("div"), h("div"), h("div"), h("div")];
  const prompts = h(".run-waiting", notice, signalPrompts, approvals, overflowNote);
  const viewControl = renderSegmentedControl(
    "View",
    { graph: "Graph", timeline: "Timeline" },
    view,
    (name) => {
      view = name;
      setViewOptions({ view });
      redrawCanvas();
    },
  );
  const body = h(".run-body", h(".wide", renderSkeleton(6)));

  function updatePage() {
    if (signal.aborted) return;
    if (viewModel.error)
      return setChildren(body, renderLoadError("run", viewModel.error, "#/runs", "All runs"));
    if (!viewModel.isLoaded) return;
    inspector.update();
    const version = [...viewModels.values()].reduce((sum, model) => sum + model.version, 0);
    if (renderedVersion === version) return;
    renderedVersion = version;
    const { info } = viewModel;
    if (!properties.isConnected)
      setChildren(
        body,
        h(".run-head", properties, viewControl),
        renderMetadata(info),
        usage,
        prompts,
        canvas.element,
      );
    setTitle(getRunTitle(info));
    renderIfChanged(title, [getRunTitle(info), getRunStatus(info)], () => [
      h("h1.cut", getRunTitle(info)),
      renderBadge(getRunStatus(info)),
    ]);
    renderIfChanged(tools, [info.status, viewModel.isIdle], () =>
      renderActions(info, viewModel.isIdle),
    );
    renderIfChanged(properties, [info, viewModel.usage], () => renderProperties(viewModel));
    renderIfChanged(usage, viewModel.usage, () => renderUsage(viewModel.usage));
    updatePrompts();
    updateCanvas();
  }

  function updatePrompts() {
    const { info, isIdle } = viewModel;
    const isUnfinished = isIdle && info.status !== "completed";
    renderIfChanged(
      notice,
      [isUnfinished, info.status, info.is_sleeping, info.resume_command],
      () => isUnfinished && renderUnservedNotice(info),
    );
    const allPending = viewModel.openCalls.flatMap((call) => call.pending);
    const pending = allPending.slice(0, MAX_PROMPTS);
    const hiddenCount = allPending.length - pending.length;
    const scope = viewModel.workflow ? "run" : "chat";
    renderIfChanged(approvals, pending, () => pending.map((item) => renderApproval(item, scope)));
    renderIfChanged(
      overflowNote,
      hiddenCount,
      () => hiddenCount > 0 && h("p.remark", `${formatCount(hiddenCount)} more after these.`),
    );
    const waits = listSignalWaits(viewModel, getViewModel, MAX_PROMPTS);
    renderIfChanged(
      signalPrompts,
      waits.map(({ key }) => key),
      () => waits.map(renderSignalPrompt),
    );
  }

  const backLink = h(
    "a.icon-button",
    { href: "#/runs", "aria-label": "All runs", title: "All runs" },
    renderIcon("left"),
  );
  return h(".split", h(".page", renderHeader(backLink, title, tools), body), inspector.element);
}

function renderActions(info, isIdle) {
  const { id, status, served, parent } = info;
  const isResumable = RESUMABLE_STATUSES.includes(status) || (status === "queued" && isIdle);
  return [
    isResumable &&
      served &&
      renderButton("Resume", () => resumeRun(id), { kind: "primary", iconName: "play" }),
    (isActive(status) || ["waiting", "interrupted"].includes(status)) &&
      renderButton("Cancel", () => cancelRun(id), { iconName: "stop" }),
    (parent || !info.is_workflow) &&
      h(
        "a.button.quiet",
        { href: buildPageLink(parent ? "runs" : "chat", parent ?? id) },
        renderIcon(parent ? "agents" : "chat"),
        h("span", parent ? "Parent run" : "Chat"),
      ),
    renderIconButton("download", "Export", () => exportRun(id)),
    !parent && renderIconButton("trash", "Delete", () => showDeleteDialog(info)),
  ];
}

function renderProperties({ info, usage }) {
  const properties = {
    [info.is_workflow ? "Workflow" : "Agent"]: info.agent,
    ...(info.is_sleeping && { Wakes: formatShortTime(info.wake_at) }),
    Steps: formatCount(info.steps),
    Time: renderWorkingTime(info),
    Tokens: formatCount(getTotalTokens(info)),
    Cost: formatCost(info.cost),
    ...(!info.is_workflow && { Model: formatModels(info, usage) }),
    Started: formatTimestamp(info.created),
    Id: info.id,
  };
  return Object.entries(properties).map(([name, value]) =>
    h("div", h("dt", name), h("dd.cut", { title: typeof value === "string" && value }, value)),
  );
}

/** Render each of the run's metadata as a link to the runs that share it. */
function renderMetadata({ metadata = {} }) {
  const links = Object.entries(metadata).map(([key, value]) => {
    const filter = formatMetadataFilter(key, value);
    const href = `#/runs?${new URLSearchParams({ metadata: filter })}`;
    return h("a.cut", { href, title: "List the runs with this value" }, filter);
  });
  return links.length > 0 && h(".run-metadata", h("span.faint", "Metadata"), links);
}

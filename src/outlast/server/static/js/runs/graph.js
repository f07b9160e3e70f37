// The top-down graph layout. Parallel calls are side by side, as are a workflow's concurrent
// steps, and a sub-agent is below its call.

import { createSvgElement, h } from "../dom.js";
import { renderIcon } from "../icons.js";
import { renderStatusBar } from "../workflows/fan-out.js";
import { isFanOut, isFolded, listBranches, MAX_COLUMNS } from "../workflows/structure.js";
import { buildLabel, listChildRuns, listItems } from "./nodes.js";

const NODE_WIDTH = 244;
const NODE_HEIGHT = 54;
const FAN_OUT_WIDTH = 320;
const NODE_SIZES = { note: [NODE_WIDTH, 30], group: [FAN_OUT_WIDTH, 68] };
const COLUMN_GAP = 14;
const ROW_GAP = 22;
const FRAME_PADDING = 12;
const MARGIN = 20;

export function buildGraphLayout(root, getViewModel) {
  const nodes = [];
  const edges = [];
  const frames = [];
  const widths = new Map();

  const getTotalWidth = (items, getWidth) =>
    items.reduce((sum, item) => sum + getWidth(item) + COLUMN_GAP, -COLUMN_GAP);
  const getMaxWidth = (items, getWidth) =>
    items.reduce((maxWidth, item) => Math.max(maxWidth, getWidth(item)), NODE_WIDTH);
  const getRowWidth = (branches) => getTotalWidth(branches, getBranchWidth);
  const getRunWidth = (viewModel) => getBranchWidth(viewModel.items);

  function getItemWidth(item) {
    if (item.kind === "group") return getGroupWidth(item);
    const children = listChildRuns(item, getViewModel);
    return children.length ? getTotalWidth(children, getRunWidth) + 2 * FRAME_PADDING : NODE_WIDTH;
  }

  function getGroupWidth(group) {
    if (!isFanOut(group)) return getRowWidth(group.branches);
    if (isFolded(group)) return FAN_OUT_WIDTH;
    return Math.max(getMaxWidth(listRows(group), getRowWidth), FAN_OUT_WIDTH) + 2 * FRAME_PADDING;
  }

  function getBranchWidth(items) {
    if (!widths.has(items))
      widths.set(
        items,
        getMaxWidth(items, (item) =>
          Math.max(getItemWidth(item), getTotalWidth(item.calls ?? [], getItemWidth)),
        ),
      );
    return widths.get(items);
  }

  /** Add a node with an edge from each of `sources`, and return its bottom centre point. */
  function addNode(item, viewModel, x, y, sources) {
    const [width, height] = NODE_SIZES[item.kind] ?? [NODE_WIDTH, NODE_HEIGHT];
    nodes.push({
      item,
      x: x - width / 2,
      y,
      width,
      height,
      getLabel: () => buildLabel(item, viewModel),
      render: renderNode,
    });
    for (const start of sources) edges.push(createEdge(start, { x, y }));
    return { x, y: y + height };
  }

  /** Add `items` one below the other, from `top` if there are no `ends`. Return the last ends. */
  function layOutBranch(items, viewModel, x, top, ends) {
    for (const item of items) {
      const y = getNextY(ends, top);
      if (item.kind !== "group") ends = [layOutItem(item, viewModel, x, y, ends)];
      else if (isFanOut(item)) ends = [layOutFanOut(item, viewModel, x, y, ends)];
      else ends = layOutRow(item.branches, viewModel, x, top, ends);
      if (item.calls?.length)
        ends = layOutRow(
          item.calls.map((call) => [call]),
          viewModel,
          x,
          top,
          ends,
        );
    }
    return ends;
  }

  /** Add `branches` side by side, and return the ends of all of them. */
  function layOutRow(branches, viewModel, x, top, sources) {
    if (branches.length > 1 && sources.length) {
      // Concurrent branches start at one point, so that their edges do not cross.
      const junction = { x, y: getNextY(sources) - ROW_GAP * 0.4 };
      for (const start of sources) edges.push(createEdge(start, junction));
      sources = [junction];
    }
    let left = x - getRowWidth(branches) / 2;
    return branches.flatMap((branch) => {
      const width = getBranchWidth(branch);
      const centreX = left + width / 2;
      left += width + COLUMN_GAP;
      return layOutBranch(branch, viewModel, centreX, top, sources);
    });
  }

  /** Add the fan-out's node and, unless it is folded, a grid of its branches in a frame. */
  function layOutFanOut(group, viewModel, x, y, sources) {
    const end = addNode(group, viewModel, x, y, sources);
    if (isFolded(group)) return end;
    let bottom = end.y;
    for (const row of listRows(group))
      bottom = getBottom(layOutRow(row, viewModel, x, bottom + COLUMN_GAP, []));
    return addFrame(group, x, (y + end.y) / 2, bottom);
  }

  /** Add a frame from `y` to below `contentBottom`, and return its bottom centre point. */
  function addFrame(item, x, y, contentBottom) {
    const width = getItemWidth(item);
    const height = contentBottom + FRAME_PADDING - y;
    const render = () => h(item.kind === "group" ? ".team.is-fan-out" : ".team");
    frames.push({ x: x - width / 2, y, width, height, render });
    return { x, y: y + height };
  }

  /** Add the item's node, with its child runs side by side in a frame below it. */
  function layOutItem(item, viewModel, x, y, sources) {
    const end = addNode(item, viewModel, x, y, sources);
    const children = listChildRuns(item, getViewModel);
    if (!children.length) return end;
    let left = x - getItemWidth(item) / 2 + FRAME_PADDING;
    const childEnds = children.flatMap((child) => {
      const centreX = left + getRunWidth(child) / 2;
      left += getRunWidth(child) + COLUMN_GAP;
      // The call node of a sub-agent already shows its prompt.
      return layOutBranch(listItems(child).slice(item.child ? 1 : 0), child, centreX, end.y, [end]);
    });
    return addFrame(item, x, (y + end.y) / 2, getBottom(childEnds));
  }

  const width = getRunWidth(root) + 2 * MARGIN;
  const ends = layOutBranch(listItems(root), root, width / 2, MARGIN, []);
  return {
    kind: "graph",
    width,
    height: getBottom(ends) + MARGIN,
    nodes,
    decorations: [...frames, ...edges],
  };
}

const getBottom = (points) => Math.max(...points.map(({ y }) => y));
const getNextY = (ends, top) =>
  ends.length ? getBottom(ends) + ROW_GAP * (ends.length > 1 ? 1.6 : 1) : top;

/** Split a fan-out's branches into the rows of its grid. */
function listRows(group) {
  const branches = listBranches(group);
  return Array.from({ length: Math.ceil(branches.length / MAX_COLUMNS) }, (_, index) =>
    branches.slice(index * MAX_COLUMNS, (index + 1) * MAX_COLUMNS),
  );
}

function createEdge(from, to) {
  const x = Math.min(from.x, to.x) - 2;
  const width = Math.abs(to.x - from.x) + 4;
  const height = to.y - from.y;
  const startX = from.x - x;
  const endX = to.x - x;
  const bendY = height - Math.min(ROW_GAP * 0.8, height / 2);
  const radius = Math.sign(endX - startX) * Math.min(10, Math.abs(endX - startX) / 2);
  const d = `M${startX} 0V${bendY - Math.abs(radius)}Q${startX} ${bendY} ${startX + radius} ${bendY}H${endX - radius}Q${endX} ${bendY} ${endX} ${bendY + Math.abs(radius)}V${height}`;
  return {
    x,
    y: from.y,
    width,
    height,
    render: () =>
      createSvgElement(
        "svg",
        { class: "edge", "aria-hidden": true },
        createSvgElement("path", { d }),
      ),
  };
}

function renderNode({ role, iconName, title, text, statusText, status, counts, isExpanded }) {
  const indicator = status === "running" ? h("i.spinner") : renderIcon(iconName);
  const content =
    role === "note"
      ? h("b.cut", title)
      : h(
          "span.words",
          h("span.top", h("b.cut", title), h("span.aside", statusText)),
          h("span.cut.faint", text),
          counts && renderStatusBar(counts),
        );
  return h(
    `button.node.is-${role}`,
    { "data-status": status, "aria-expanded": isExpanded?.toString() },
    h("span.symbol", indicator),
    content,
    counts && renderIcon("right"),
  );
}

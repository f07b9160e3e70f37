// A stacked bar chart or line chart over time slots.

import { createSvgElement, h, setChildren } from "./dom.js";
import { formatCount } from "./format.js";

export function renderChart({ title, groups, format, isLineChart, slotStarts, width }) {
  const slots = slotStarts.length;
  const slotIndexes = [...Array(slots).keys()];
  const getSlotValues = (slot) => groups.map(({ values }) => values[slot] ?? 0);
  const maxValue = Math.max(
    ...slotIndexes.map((slot) =>
      isLineChart ? Math.max(...getSlotValues(slot)) : getSlotValues(slot).reduce((a, b) => a + b),
    ),
  );
  const axisMax = roundUpAxisMax(Math.max(maxValue, format === formatCount ? 2 : 0));
  const formatSlotTime = (slot, isDetailed) => {
    const formatOptions = {
      ...((width > 3600 || isDetailed) && { month: "short", day: "numeric" }),
      ...((width === 3600 || (isDetailed && width < 86400)) && { hour: "numeric" }),
    };
    // If the server knows only the zone's current offset, a day may start an hour early.
    const timestamp = slotStarts[slot] + (width < 86400 ? 0 : width / 2);
    return new Date(timestamp * 1000).toLocaleString(undefined, formatOptions);
  };

  const tooltip = h(".tip", { hidden: true });
  const showTooltip = (slot) => {
    const rows = groups.map(
      ({ name, values }, index) =>
        values[slot] > 0 &&
        h(
          "p",
          h(`i.swatch.series-${index}`),
          h("span.cut.grow", name),
          h("b", format(values[slot])),
        ),
    );
    setChildren(tooltip, h("p.faint", formatSlotTime(slot, true)), rows).hidden =
      !rows.some(Boolean);
    tooltip.dataset.side = slot < slots / 2 ? "right" : "left";
  };
  const renderBars = (slot) =>
    getSlotValues(slot).map(
      (value, index) =>
        value > 0 && h(`i.series-${index}`, { style: { height: `${(100 * value) / axisMax}%` } }),
    );
  const columns = slotIndexes.map((slot) =>
    h(".slot", { onpointerenter: () => showTooltip(slot) }, !isLineChart && renderBars(slot)),
  );

  const renderCurve = ({ values }, index) => {
    const points = values.flatMap((value, slot) =>
      value === null ? [] : `${slot + 0.5} ${100 - (100 * value) / axisMax}`,
    );
    const renderPath = (kind, d) =>
      createSvgElement("path", { class: `${kind} series-${index}`, d });
    return (
      points.length > 0 && [
        renderPath("curve", `M${points.join("L")}`),
        renderPath("points", points.map((point) => `M${point}h0`).join("")),
      ]
    );
  };
  const curves =
    isLineChart &&
    createSvgElement(
      "svg",
      { viewBox: `0 0 ${slots} 100`, preserveAspectRatio: "none" },
      groups.map(renderCurve),
    );
  return h(
    "figure.chart",
    h("figcaption", title),
    h(
      ".y-axis",
      [axisMax, axisMax / 2, 0].map((value) => h("span", value ? format(value) : "0")),
    ),
    h(
      ".plot",
      {
        role: "img",
        "aria-label": `${title} over time. The table has the totals.`,
        onpointerleave: () => (tooltip.hidden = true),
      },
      columns,
      curves,
      tooltip,
    ),
    h(
      ".x-axis",
      [0, slots >> 1, slots - 1].map((slot) => h("span", formatSlotTime(slot))),
    ),
  );
}

function roundUpAxisMax(value) {
  if (!value) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value * 0.9999);
}

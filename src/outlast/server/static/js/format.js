// Formatting of numbers, times and statuses for display.

import { formatRunningTime, getServerTime } from "./clock.js";
import { h } from "./dom.js";

const compactFormat = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumFractionDigits: 1,
});

export const formatCount = (value) =>
  value < 10000 ? Math.round(value).toLocaleString("en") : compactFormat.format(value);
export const pluralize = (value, word) =>
  `${value.toLocaleString("en")} ${word}${value === 1 ? "" : "s"}`;
export const getTotalTokens = (usage) => (usage.input_tokens ?? 0) + (usage.output_tokens ?? 0);
export const formatJson = (value) => JSON.stringify(value, null, 2);
export const convertToText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
export const truncateToLine = (text, maxLength = 200) =>
  convertToText(text ?? "")
    .slice(0, maxLength)
    .replace(/\s+/g, " ")
    .trim();
export const getRunTitle = (run) =>
  run.title ||
  (run.is_workflow && formatWorkflowCall(run)) ||
  truncateToLine(stripAttachments(run.prompt)) ||
  truncateToLine(run.prompt) ||
  "Untitled";
export const isActive = (status) => status === "running" || status === "queued";
export const buildPageLink = (page, id) => `#/${page}/${encodeURIComponent(id)}`;

const formatWorkflowCall = ({ agent, prompt }) =>
  truncateToLine(`${agent}(${prompt === "null" ? "" : prompt})`);

/** A run list entry has no attachment record, so strip the text that the server appended. */
const stripAttachments = (prompt) =>
  prompt.split(/(?:^|\n\n)\[Attached, in the workspace: .*\]$|\n\n<file name="[^"\n]+">\n/, 1)[0];

export function formatCost(cost) {
  if (cost == null) return "unknown";
  if (cost > 0 && cost < 0.0001) return "<$0.0001";
  if (cost === 0) return "$0";
  const digits = cost < 0.1 ? 4 : 2;
  return `$${cost.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

export const formatUsage = (usage) =>
  `${formatCount(getTotalTokens(usage))} tokens · ${usage.cost == null ? "cost unknown" : formatCost(usage.cost)}`;

export function formatDuration(seconds) {
  if (seconds < 0.9995) return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  return seconds < 59.95 ? `${seconds.toFixed(1)} s` : formatRunningTime(Math.round(seconds));
}

export function formatBytes(value) {
  if (value < 1000) return `${value} B`;
  return value < 1e6 ? `${(value / 1e3).toFixed(1)} kB` : `${(value / 1e6).toFixed(1)} MB`;
}

export const formatTimestamp = (timestamp) =>
  new Date(timestamp * 1000).toLocaleString(undefined, {
    dateStyle: "medium",
    timeStyle: "medium",
  });

/** Format a time to the minute, in the browser's time zone unless `timeZone` is given. */
export function formatShortTime(timestamp, timeZone) {
  const date = new Date(timestamp * 1000);
  return date.toLocaleString(undefined, {
    year: date.getFullYear() === new Date().getFullYear() ? undefined : "numeric",
    month: "short",
    day: "numeric",
    hour: "numeric",
    minute: "2-digit",
    timeZone,
  });
}

export function formatTimeUntil(timestamp) {
  const minutes = Math.round((timestamp - getServerTime()) / 60);
  if (minutes < 1) return "within a minute";
  if (minutes < 60) return `in ${minutes} min`;
  if (minutes < 2880) return `in ${Math.round(minutes / 60)} h`;
  return `in ${Math.round(minutes / 1440)} days`;
}

export function formatRelativeTime(timestamp) {
  const minutes = (getServerTime() - timestamp) / 60;
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${Math.floor(minutes)} min ago`;
  if (minutes < 1440) return `${Math.floor(minutes / 60)} h ago`;
  return new Date(timestamp * 1000).toLocaleDateString(undefined, {
    month: "short",
    day: "numeric",
  });
}

export const capitalize = (word) => word[0].toUpperCase() + word.slice(1);
export const renderBadge = (status, text = capitalize(status)) =>
  h("span.badge", { "data-status": status }, text);

/** Return the status to display. A run that waits only for a timer needs nobody's attention. */
export const getRunStatus = (run) => (run.is_sleeping ? "sleeping" : run.status);

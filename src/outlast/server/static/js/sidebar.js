// The sidebar: navigation and the list of chats.

import { showDeleteDialog, showRenameDialog } from "./actions.js";
import { fetchJson } from "./api.js";
import {
  coalesceCalls,
  h,
  renderButton,
  renderIconButton,
  renderIfChanged,
  renderSkeleton,
} from "./dom.js";
import { preserveText } from "./drafts.js";
import { buildPageLink, formatTimestamp, getRunStatus, getRunTitle, truncateToLine } from "./format.js";
import { renderIcon } from "./icons.js";
import { watchRunList } from "./socket.js";
import { getRoutePath } from "./view-state.js";

const PAGE_SIZE = 40;
const MAX_CHATS = 1000;
const INDICATED_STATUSES = ["running", "queued", "waiting", "sleeping", "failed", "interrupted"];

export function renderSidebar(config) {
  // Workflows' runs are listed only if there can be no chats, since schedules start many of them.
  const hasChats = config.agents.length > 0;
  const noun = hasChats ? "chat" : "run";
  const list = h(".chats", renderSkeleton(5));
  const search = h("input", {
    type: "search",
    placeholder: hasChats ? "Search chats" : "Search workflow runs",
    "aria-label": hasChats ? "Search chats" : "Search workflow runs",
    maxlength: 500,
    oninput: () => loadChats(),
  });
  preserveText(search, "chat search");
  let limit = PAGE_SIZE;

  const loadChats = coalesceCalls(async () => {
    const query = new URLSearchParams([
      ["q", search.value],
      ["limit", limit],
      ["order", "updated"],
      ["forks", true],
      ...(hasChats ? config.agents : config.workflows).map(({ name }) => ["agent", name]),
    ]);
    const page = await fetchJson(`api/runs?${query}`).catch(() => null);
    // Keep the current list until the server is reachable again.
    if (!page) return;
    const hasMore = page.total > limit && limit < MAX_CHATS;
    renderIfChanged(
      list,
      [page.runs.map(getRowKey), page.forks, hasMore, !search.value],
      () => [
        renderChatRows(page),
        !page.total &&
          h("p.faint", search.value ? `No ${noun} matches.` : `Your ${noun}s will appear here.`),
        hasMore && renderButton("Show more", showMore, { kind: "quiet" }),
      ],
    );
    highlightCurrentLink();
  });

  const renderNavLink = (href, iconName, text) =>
    h("a.place", { href }, renderIcon(iconName), text);
  const element = h(
    "nav.sidebar",
    {
      "aria-label": "Main",
      onkeydown: ({ key }) => key === "Escape" && closeDrawer(),
      onclick: ({ target }) => target.closest("a") && closeDrawer(),
    },
    h("a.brand", { href: "#/" }, h("img", { src: "static/icon.svg", alt: "" }), "Outlast"),
    hasChats && renderNavLink("#/", "plus", "New chat"),
    renderNavLink("#/runs", "list", "Runs"),
    renderNavLink("#/schedules", "calendar", "Schedules"),
    renderNavLink("#/memory", "bookmark", "Memory"),
    renderNavLink("#/overview", "chart", "Overview"),
    h("label.place.search", renderIcon("search"), search),
    list,
    h(
      ".sidebar-foot",
      renderNavLink("#/api", "braces", "API"),
      renderIconButton("moon", "Switch between light and dark", switchTheme),
    ),
  );

  function showMore() {
    limit = Math.min(limit * 2, MAX_CHATS);
    loadChats();
  }

  function highlightCurrentLink() {
    const currentHash = getRoutePath().replace(/^#\/runs.*/, "#/runs") || "#/";
    for (const anchor of element.querySelectorAll("a:not(.brand)"))
      anchor.ariaCurrent = anchor.getAttribute("href") === currentHash ? "page" : null;
  }

  addEventListener("hashchange", highlightCurrentLink);
  watchRunList(loadChats);
  loadChats();
  return [element, h(".scrim", { onclick: closeDrawer })];
}

const closeDrawer = () => document.body.classList.remove("drawer-open");

const getRowKey = (run) => [run.id, run.title, getRunStatus(run), getPeriodLabel(run.updated)];

/** A fork has its source's title, so show its own first message, or else when it was created. */
const renderForkLabel = ({ message }, { created }) =>
  h(
    "span.fork-label",
    renderIcon("fork"),
    h("span.cut", message ? truncateToLine(message) : `Forked ${formatTimestamp(created)}`),
  );

function renderChatRows({ runs, forks }) {
  let previousPeriod;
  return runs.map((run) => {
    const currentPeriod = getPeriodLabel(run.updated);
    const heading = currentPeriod !== previousPeriod && h("h2", currentPeriod);
    previousPeriod = currentPeriod;
    const status = getRunStatus(run);
    const indicator =
      INDICATED_STATUSES.includes(status) &&
      h("i.dot", { "data-status": status, role: "img", "aria-label": status, title: status });
    const href = buildPageLink(run.is_workflow ? "runs" : "chat", run.id);
    const tools = h(
      ".chat-tools",
      renderIconButton("edit", "Rename", () => showRenameDialog(run)),
      renderIconButton("trash", "Delete", () => showDeleteDialog(run)),
    );
    const label = h(
      "span.chat-label",
      h("span.cut", getRunTitle(run)),
      Object.hasOwn(forks, run.id) && renderForkLabel(forks[run.id], run),
    );
    return [heading, h(".chat-row", h("a", { href }, label, indicator), tools)];
  });
}

function getPeriodLabel(timestamp) {
  const days = (new Date().setHours(0, 0, 0, 0) / 1000 - timestamp) / 86400;
  if (days <= 0) return "Today";
  if (days <= 1) return "Yesterday";
  return days <= 7 ? "This week" : "Earlier";
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const nextTheme = (dataset.theme || systemTheme) === "dark" ? "light" : "dark";
  dataset.theme = nextTheme === systemTheme ? "" : nextTheme;
  localStorage.setItem("outlast-theme", dataset.theme);
}

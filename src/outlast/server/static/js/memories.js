// The memory page: what agents have saved, with a button that deletes each entry.

import { fetchJson } from "./api.js";
import { showDialog } from "./dialogs.js";
import {
  coalesceCalls,
  h,
  renderEmptyState,
  renderIconButton,
  renderIfChanged,
  renderSkeleton,
} from "./dom.js";
import { buildPageLink, formatTimestamp, truncateToLine } from "./format.js";
import { renderHeader, setTitle } from "./header.js";
import { watchRunList } from "./socket.js";
import { getViewOptions, setViewOptions } from "./view-state.js";

const PAGE_SIZE = 50;

export function renderMemoryPage({ signal }) {
  const namespace = getViewOptions().get("namespace");
  const body = h("div", renderSkeleton(4));
  let offset = Math.max(parseInt(getViewOptions().get("offset")) || 0, 0);

  const loadMemories = coalesceCalls(() => {
    const query = new URLSearchParams({ limit: PAGE_SIZE, offset, ...(namespace && { namespace }) });
    return fetchJson(`api/memories?${query}`).then(renderPage, (error) =>
      renderIfChanged(body, error.message, () =>
        renderEmptyState("alert", "The memories can't be listed", error.message),
      ),
    );
  });

  function showPage(newOffset) {
    offset = Math.max(newOffset, 0);
    setViewOptions({ offset });
    loadMemories();
  }

  function renderPager(hasMore) {
    const renderPageButton = (iconName, label, direction, isEnabled) =>
      Object.assign(
        renderIconButton(iconName, label, () => showPage(offset + direction * PAGE_SIZE)),
        { disabled: !isEnabled },
      );
    return h(
      ".pager",
      renderPageButton("left", "Newer", -1, offset),
      renderPageButton("right", "Older", 1, hasMore),
    );
  }

  function renderPage({ memories, has_more: hasMore }) {
    if (signal.aborted) return;
    if (!memories.length && offset) return showPage(offset - PAGE_SIZE);
    renderIfChanged(body, [memories, hasMore], () =>
      memories.length
        ? [
            h("ul.memories", memories.map((memory) => renderMemory(memory, loadMemories))),
            (hasMore || offset > 0) && renderPager(hasMore),
          ]
        : renderEmptyState(
            "bookmark",
            "No memories yet",
            "What an agent saves with `save_memory` appears here, and later chats can find it.",
          ),
    );
  }

  setTitle("Memory");
  watchRunList(loadMemories, signal);
  loadMemories();
  const header = renderHeader(
    h("h1", "Memory"),
    namespace && [
      h("span.cut.faint", namespace),
      h(".bar-tools", h("a.button.quiet", { href: "#/memory" }, "All namespaces")),
    ],
  );
  return h(".page", header, h(".scroller", h(".wide", body)));
}

function renderMemory({ id, namespace, text, created, run_id: runId }, onDelete) {
  const confirmDeletion = () =>
    showDialog({
      title: "Delete this memory?",
      text: truncateToLine(text),
      submitLabel: "Delete",
      danger: true,
      onSubmit: () => fetchJson(`api/memories/${id}`, { method: "DELETE" }).finally(onDelete),
    });
  const namespaceLink = {
    href: `#/memory?${new URLSearchParams({ namespace })}`,
    title: "Only this namespace",
  };
  const runLink = { href: buildPageLink("runs", runId), title: "The run that saved it" };
  return h(
    "li",
    h("p", { dir: "auto" }, text),
    renderIconButton("trash", "Delete memory", confirmDeletion),
    h("footer", h("a", namespaceLink, namespace), h("a", runLink, formatTimestamp(created))),
  );
}

// The workspace panel: the file tree, and the frame around a preview or the list of changes.

import { buildRunPath, downloadFile, fetchJson } from "../api.js";
import { showToast, withErrorToast } from "../dialogs.js";
import {
  h,
  renderEmptyState,
  renderIconButton,
  renderIfChanged,
  renderSegmentedControl,
  renderSkeleton,
} from "../dom.js";
import { formatBytes, isActive, pluralize } from "../format.js";
import { renderIcon } from "../icons.js";
import { createPoller } from "../polling.js";
import { ChangeList } from "./changes.js";
import { FilePreview } from "./file-preview.js";

const POLL_INTERVAL_MS = 1000;
const MAX_EXPANDED_FILE_COUNT = 100;
const MAX_NAMED_OMISSIONS = 5;

const formatOmission = ({ path, reason }) => `${path} (${reason})`;

export class FilePanel {
  #tab = "files";
  #preview = null;
  #isOpenByKey = new Map(); // for the disclosures that have been toggled
  #changeList;
  #poll;

  constructor(viewModel, signal) {
    this.viewModel = viewModel;
    // Background commands and the user change files too, which the journal does not record.
    this.#poll = createPoller(() => this.#loadListing(), {
      intervalMs: POLL_INTERVAL_MS,
      shouldRepeat: () => !this.element.hidden && !viewModel.error,
      signal,
    });
    this.#changeList = new ChangeList(viewModel.id, this.#poll);
    this.body = h(".panel-body", renderSkeleton());
    this.folder = h("p.panel-foot.cut.faint");
    const tabs = renderSegmentedControl(
      "View",
      { files: "Files", steps: "Changes" },
      "files",
      (tab) => this.#navigate(tab),
    );
    this.zipButton = renderIconButton("download", "Download all as a zip", this.#downloadZip);
    const head = h(
      ".bar",
      tabs,
      h(".grow"),
      this.zipButton,
      renderIconButton("close", "Close the files", () => this.toggle()),
    );
    const onkeydown = ({ key }) => key === "Escape" && this.toggle();
    this.element = h(
      "aside.panel",
      { hidden: true, tabindex: -1, "aria-label": "Workspace", onkeydown },
      head,
      this.body,
      this.folder,
    );
  }

  toggle() {
    this.element.hidden = !this.element.hidden;
    if (!this.element.hidden) this.opener = document.activeElement;
    (this.element.hidden ? this.opener : this.element).focus();
    if (!this.element.hidden) this.#poll();
  }

  #fetchListing() {
    return fetchJson(buildRunPath(this.viewModel.id, "files"));
  }

  async #loadListing() {
    try {
      this.listing = await this.#fetchListing();
      const directory = this.listing.folder ?? "";
      renderIfChanged(this.folder, directory, () => h("span", { title: directory }, directory));
      this.zipButton.disabled = this.listing.is_missing;
      this.#renderBody();
    } catch (error) {
      this.#renderEmptyState("alert", "The files can't be listed", error.message);
    }
  }

  #downloadZip = withErrorToast(async () => {
    const { id } = this.viewModel;
    const { omitted } = await this.#fetchListing();
    await downloadFile(buildRunPath(id, "zip"), `${id}.zip`);
    if (!omitted.length) return;
    const names = omitted.slice(0, MAX_NAMED_OMISSIONS).map(formatOmission);
    if (omitted.length > names.length) names.push(`${omitted.length - names.length} more`);
    showToast(`The zip leaves out ${new Intl.ListFormat("en").format(names)}.`, "warn");
  });

  #navigate(tab, path) {
    this.#tab = tab;
    this.#preview = path && new FilePreview(this.viewModel.id, path, () => this.#navigate("files"));
    if (this.listing) this.#renderBody();
    if (!this.element.contains(document.activeElement)) this.element.focus();
  }

  #renderEmptyState(...content) {
    renderIfChanged(this.body, content, () => renderEmptyState(...content));
  }

  #renderBody() {
    const { files, omitted, more: hasMore, is_missing: isMissing, ...history } = this.listing;
    if (!files.some(({ path }) => path === this.#preview?.path)) this.#preview = null;
    if (isMissing) {
      this.#renderEmptyState(
        "alert",
        "The workspace is gone",
        "Its directory was moved or deleted, or is on another machine. Put it back, or fork the chat to get its files in a new directory.",
      );
    } else if (this.#tab === "steps") {
      const isRunActive = isActive(this.viewModel.status);
      renderIfChanged(this.body, [history, isRunActive], () =>
        this.#changeList.render(history, isRunActive),
      );
    } else if (this.#preview) {
      renderIfChanged(this.body, this.#preview.path, () => this.#preview.elements);
      this.#preview.update(files);
    } else if (files.length || omitted.length) {
      const entries = files.map(({ path, size }) => ({ path, size: formatBytes(size) }));
      renderIfChanged(this.body, { entries, omitted, hasMore }, () => [
        h(".tree", this.#renderTree(entries, "")),
        hasMore && h("p.remark", "There are more. The zip has them all."),
        omitted.length > 0 && this.#renderOmissions(omitted),
      ]);
    } else {
      this.#renderEmptyState("folder", "No files", "What the agent writes will appear here.");
    }
  }

  #renderTree(entries, directory) {
    const getEntryName = ({ path }) => path.slice(directory.length).match(/^[^/]*\/?/)[0];
    const groups = [...Map.groupBy(entries, getEntryName)].sort(
      ([a], [b]) => b.endsWith("/") - a.endsWith("/"),
    );
    return groups.map(([name, groupEntries]) => {
      const path = directory + name;
      if (!name.endsWith("/"))
        return h(
          "button.entry",
          { "data-key": path, onclick: () => this.#navigate("files", path) },
          renderIcon("file"),
          h("span.cut.grow", name),
          h("span.faint", groupEntries[0].size),
        );
      return h(
        "details",
        this.#buildDisclosureAttributes(path, groupEntries.length < MAX_EXPANDED_FILE_COUNT),
        h("summary.entry", renderIcon("folder"), name.slice(0, -1)),
        this.#renderTree(groupEntries, path),
      );
    });
  }

  #renderOmissions(omitted) {
    return h(
      "details.omissions.remark",
      this.#buildDisclosureAttributes("omissions", false),
      h("summary", renderIcon("right"), `${pluralize(omitted.length, "item")} not shown or zipped`),
      omitted.map((item) => h("p", formatOmission(item))),
    );
  }

  #buildDisclosureAttributes(key, isOpenByDefault) {
    return {
      open: this.#isOpenByKey.get(key) ?? isOpenByDefault,
      ontoggle: ({ target }) => this.#isOpenByKey.set(key, target.open),
    };
  }
}

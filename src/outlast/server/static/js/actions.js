// The user's actions on a run, shared by all pages.

import { buildRunPath, downloadFile, fetchJson } from "./api.js";
import { renderField, showDialog, showToast, withErrorToast } from "./dialogs.js";
import { h } from "./dom.js";
import { buildPageLink, getRunTitle, truncateToLine } from "./format.js";
import { sendIdempotentCommand } from "./request-ids.js";
import { notifyListChanged, sendCommand } from "./socket.js";
import { getRoutePath } from "./view-state.js";

export const RESUMABLE_STATUSES = ["interrupted", "failed", "stopped", "cancelled"];

export const resumeRun = withErrorToast((id, model) => sendCommand("resume", id, { model }));
export const cancelRun = withErrorToast((id) => sendCommand("cancel", id));
export const exportRun = withErrorToast((id) =>
  downloadFile(buildRunPath(id, "export"), `${id}.jsonl`),
);

export const showRenameDialog = (run) =>
  showDialog({
    title: "Rename",
    fields: renderField(
      "Title",
      h("input", {
        name: "title",
        value: truncateToLine(getRunTitle(run), 80),
        maxlength: 200,
        autocomplete: "off",
      }),
    ),
    submitLabel: "Save",
    onSubmit: ({ title }) => sendCommand("rename", run.id, { title }),
  });

export const showDeleteDialog = (run) =>
  showDialog({
    title: "Delete this run?",
    text: `“${truncateToLine(getRunTitle(run), 80)}” will be deleted for good, with its sub-agents and snapshots. The files in its workspace stay.`,
    submitLabel: "Delete",
    danger: true,
    async onSubmit() {
      await fetchJson(buildRunPath(run.id), { method: "DELETE" });
      if (getRoutePath() === buildPageLink("chat", run.id)) location.hash = "#/";
      if (getRoutePath() === buildPageLink("runs", run.id)) location.hash = "#/runs";
      notifyListChanged();
      showToast("Deleted");
    },
  });

export const showForkDialog = (id, step, page) =>
  showDialog({
    title: step ? `Fork after step ${step}` : "Fork from the start",
    text: "A new run goes on from here, with the files as they were. This one is untouched.",
    fields: [
      renderField(
        step ? "Message" : "Another prompt",
        h("textarea", { name: "message", rows: 3, placeholder: "Optional" }),
      ),
      renderField(
        "Model",
        h("input", { name: "model", list: "models", placeholder: "The same", autocomplete: "off" }),
      ),
      renderField(
        "Instructions",
        h("textarea", { name: "instructions", rows: 2, placeholder: "The same" }),
      ),
    ],
    submitLabel: "Fork",
    async onSubmit(values) {
      const providedFields = Object.fromEntries(
        Object.entries(values).filter(([, value]) => value.trim()),
      );
      const fork = await sendIdempotentCommand("fork", id, { step, ...providedFields });
      location.hash = buildPageLink(page, fork.id);
    },
  });

// The chat page: a new chat, or an existing run as a conversation.

import { cancelRun, RESUMABLE_STATUSES, resumeRun } from "../actions.js";
import { withErrorToast } from "../dialogs.js";
import {
  h,
  renderButton,
  renderIfChanged,
  renderLoadError,
  renderSkeleton,
  setChildren,
  throttleToFrame,
} from "../dom.js";
import { buildPageLink, formatUsage, getRunStatus, getRunTitle, getTotalTokens, isActive } from "../format.js";
import { renderHeader, setTitle } from "../header.js";
import { renderIcon } from "../icons.js";
import { waitForRendering } from "../rendering.js";
import { discardRequestId, sendIdempotentCommand } from "../request-ids.js";
import { sendCommand, watchRun } from "../socket.js";
import { renderUnservedNotice } from "../unserved.js";
import { AppControls } from "./app-controls.js";
import { Composer } from "./composer.js";
import { FilePanel } from "./files.js";
import { MessageList } from "./message-list.js";
import { createChatScroller } from "./scroller.js";
import { TaskList } from "./task-list.js";
import { renderWelcomePage } from "./welcome.js";

export function renderChatPage({ id, config, signal }) {
  if (!id) return renderWelcomePage(config, signal);
  const composer = new Composer(
    config,
    id,
    (message) => {
      scroller.scrollToEnd();
      return sendIdempotentCommand("send", id, message, ["message_id"]);
    },
    () => cancelRun(id),
  );
  const viewModel = watchRun(id, throttleToFrame(updatePage), signal);
  const messageList = new MessageList(viewModel, signal, { editable: true });
  const title = h("h1.cut");
  const tools = h(".bar-tools");
  const statusArea = h(".standing");
  const loading = h(".column.loading", renderSkeleton(4));
  const scroller = createChatScroller(messageList, statusArea, signal);
  const taskList = new TaskList(viewModel);
  const composerArea = h(".dock", scroller.button, taskList.element, composer.element);
  const body = h(".chat-body", loading, scroller.element, composerArea);
  const filePanel = new FilePanel(viewModel, signal);
  const appControls = new AppControls(viewModel, signal);
  const liveRegion = h(".unseen", { role: "status" });

  // The user has abandoned the message, so the same text typed later is a new one.
  composer.onClear = () => discardRequestId("send", id);
  // An idle chat gets the selected model with its next message.
  composer.onSelectionChange = withErrorToast(async () => {
    if (!isActive(viewModel.status) && viewModel.status !== "waiting") return;
    await sendCommand("set_model", id, { model: composer.models.value });
  });

  function updatePage() {
    if (signal.aborted) return;
    if (viewModel.error)
      return setChildren(body, renderLoadError("chat", viewModel.error, "#/", "New chat"));
    if (viewModel.info?.is_workflow) return location.replace(buildPageLink("runs", id));
    if (!viewModel.isLoaded) return;
    // Restore the chat if an error state has replaced it.
    if (!composerArea.isConnected) setChildren(body, scroller.element, composerArea);
    const { info } = viewModel;
    messageList.update();
    appControls.update();
    taskList.update();
    composer.update({
      ...info,
      agent: viewModel.setup?.agent ?? info.agent,
      model: viewModel.nextModel ?? info.model,
    });
    setTitle(getRunTitle(info));
    renderIfChanged(title, getRunTitle(info), () => getRunTitle(info));
    const hasFiles = Boolean(viewModel.notes.workspace && !viewModel.notes.workspace.unmade);
    renderIfChanged(tools, [formatUsage(info), hasFiles], () => [
      getTotalTokens(info) > 0 && h("span.faint.spent", formatUsage(info)),
      appControls.element,
      hasFiles &&
        renderButton("Files", () => filePanel.toggle(), { kind: "quiet", iconName: "folder" }),
      h(
        "a.button.quiet",
        { href: buildPageLink("runs", id), "aria-label": "Inspect" },
        renderIcon("graph"),
        h("span", "Inspect"),
      ),
    ]);
    const isUnread = info.status === "waiting" && viewModel.items.at(-1).kind === "user";
    const needsDecision = viewModel.openCalls.some((call) => call.pending.length);
    const { isIdle } = viewModel;
    const statusKey = [info.status, info.resume_command, isIdle, isUnread, needsDecision];
    renderIfChanged(statusArea, statusKey, () => [
      isUnread &&
        `Your message is read once ${needsDecision ? "you decide on the call above" : "the call above has finished"}.`,
      isIdle && renderResumePrompt(info, () => resumeRun(id, composer.model)),
      isIdle && renderUnservedNotice(info),
    ]);
    renderIfChanged(liveRegion, getRunStatus(info), () =>
      info.status === "completed"
        ? `Answer: ${viewModel.lastReply?.text}`
        : `The run is ${getRunStatus(info)}.`,
    );
    if (loading.isConnected) waitForRendering().then(showMessages);
  }

  function showMessages() {
    loading.remove();
    scroller.restorePosition();
  }

  return h(".split", h(".page", renderHeader(title, tools), body, liveRegion), filePanel.element);
}

function renderResumePrompt({ status, served }, onResume) {
  if (!served || (!RESUMABLE_STATUSES.includes(status) && status !== "queued")) return null;
  const explanation = {
    interrupted: "The process that drove this run has ended. ",
    queued: "No process is driving this run. ",
  }[status];
  const label = status === "failed" ? "Try again" : "Resume";
  return [explanation, renderButton(label, onResume, { iconName: "play" })];
}

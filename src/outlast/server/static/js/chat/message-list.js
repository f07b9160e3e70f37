// A run's message list. Elements are only added or updated, so expanded ones stay expanded.

import { showForkDialog } from "../actions.js";
import { withErrorToast } from "../dialogs.js";
import {
  createSubmitHandler,
  h,
  renderButton,
  renderIconButton,
  renderIfChanged,
  renderFile,
  renderInlineCode,
  renderProgress,
  setChildren,
} from "../dom.js";
import { preserveText, readStoredValue, storeValue } from "../drafts.js";
import { buildPageLink, formatDuration, formatUsage, isActive } from "../format.js";
import { renderIcon } from "../icons.js";
import { renderCopyButton } from "../rendering.js";
import { sendIdempotentCommand } from "../request-ids.js";
import { StreamingMarkdown } from "../streaming-markdown.js";
import { AttachmentEditor } from "./attachments.js";
import { ToolCallCard } from "./card.js";
import { buildImportedItems, renderImportedMessage } from "./imported-history.js";

const INITIAL_ITEM_COUNT = 60;

export class MessageList {
  #importedItems = null;
  #items = [];
  #firstIndex = null;
  #includedIndex = Infinity;
  #elements = new Map(); // by item
  #pendingCards = new Set();

  constructor(viewModel, signal, { editable = false } = {}) {
    Object.assign(this, { viewModel, signal, editable });
    this.showEarlierButton = renderButton("Show earlier messages", () => this.#showEarlier(), {
      kind: "quiet",
    });
    this.list = h(".turns");
    this.draft = new ReplyView();
    this.activity = h(".activity");
    this.element = h(".thread", this.showEarlierButton, this.list, this.activity);
  }

  update() {
    const { viewModel } = this;
    this.#importedItems ??= buildImportedItems(viewModel.importedMessages);
    this.#items = [...this.#importedItems, ...viewModel.items];
    const defaultFirstIndex = Math.max(this.#items.length - INITIAL_ITEM_COUNT, 0);
    this.#firstIndex ??= Math.min(defaultFirstIndex, this.#includedIndex);
    this.showEarlierButton.hidden = !this.#firstIndex;
    this.#insertNewItems();
    this.#positionDraft();
    for (const card of this.#pendingCards) if (card.update()) this.#pendingCards.delete(card);
    this.draft.setContent(
      viewModel.getLiveText("text_delta"),
      viewModel.getLiveText("reasoning_delta"),
      false,
    );
    const lastEvent = viewModel.liveEvents.at(-1);
    const isWorking = isActive(viewModel.status) && !viewModel.isIdle;
    const isThinking = isWorking && !viewModel.openCalls.length && lastEvent?.type !== "text_delta";
    const progressEvent =
      isWorking && ["notice", "retrying"].includes(lastEvent?.type) && lastEvent;
    renderIfChanged(
      this.activity,
      [isThinking, progressEvent],
      () => isThinking && renderActivity(progressEvent),
    );
  }

  /** Make the first update render the item at `index`, however many follow it. */
  includeItem(index) {
    this.#includedIndex = index;
  }

  getItemElement(index) {
    return this.#elements.get(this.#items[index]);
  }

  /** Return the index of the first item that extends below the viewport coordinate `y`, or -1. */
  findItemIndexAt(y) {
    return this.#items.findIndex(
      (item) => this.#elements.get(item)?.getBoundingClientRect().bottom > y,
    );
  }

  /** Render the items that have no element. A reply may precede messages that have one. */
  #insertNewItems() {
    const items = this.#items;
    let nextElement = null;
    for (let index = items.length - 1; this.#elements.size < items.length - this.#firstIndex; ) {
      const item = items[index--];
      if (!this.#elements.has(item)) {
        const element = this.#renderItem(item, item === this.viewModel.lastReply);
        this.#elements.set(item, element);
        if (element) this.list.insertBefore(element, nextElement);
      }
      nextElement = this.#elements.get(item) ?? nextElement;
    }
  }

  /** Put the streaming reply above the messages that its request does not include. */
  #positionDraft() {
    const { items, requestSeq } = this.viewModel;
    const unreadItems = items.slice(items.findLastIndex(({ seq }) => seq <= requestSeq) + 1);
    const nextElement = unreadItems.map((item) => this.#elements.get(item)).find(Boolean) ?? null;
    const { element } = this.draft;
    if (!element.parentNode || element.nextSibling !== nextElement)
      this.list.insertBefore(element, nextElement);
  }

  #showEarlier() {
    const firstElement = this.list.firstElementChild;
    this.#firstIndex = Math.max(this.#firstIndex - INITIAL_ITEM_COUNT * 2, 0);
    this.update();
    firstElement.scrollIntoView({ block: "center" });
  }

  #renderItem(item, isNewest) {
    if (item.kind === "user") return renderMessage(item, this.editable && this.viewModel);
    if (item.kind === "imported") return renderImportedMessage(item);
    if (item.kind === "note") return item.quiet ? null : renderNotice(item);
    // Reuse the draft's element for the finished reply, to avoid flicker.
    const reply = isNewest ? this.draft : new ReplyView();
    if (isNewest) this.draft = new ReplyView();
    const text = item.is_withheld ? "" : item.text;
    reply.setContent(text, item.is_withheld ? "" : (item.reasoning ?? ""), true);
    const createMessageList = (viewModel) => new MessageList(viewModel, this.signal);
    const cards = item.calls.map(
      (call) => new ToolCallCard(call, this.viewModel, this.signal, createMessageList),
    );
    for (const card of cards) this.#pendingCards.add(card);
    reply.element.append(...cards.map((card) => card.element));
    if (item.finish === "cancelled" && text)
      reply.element.append(h("p.stopped-marker", "Stopped before the end of the reply"));
    if (!cards.length && text && this.editable) reply.element.append(renderFooter(item));
    return reply.element;
  }
}

class ReplyView {
  markdown = new StreamingMarkdown();
  reasoningText = h("p.plain");
  reasoningDetails = h(
    "details.thinking",
    { hidden: true },
    h("summary", "Reasoning", renderIcon("right")),
    this.reasoningText,
  );
  element = h("article.reply", this.reasoningDetails, this.markdown.element);

  setContent(text, reasoning, isComplete) {
    this.markdown.setMarkdown(text, isComplete);
    this.reasoningDetails.hidden = !reasoning;
    if (this.reasoningText.textContent !== reasoning) this.reasoningText.textContent = reasoning;
  }
}

function renderActivity(progressEvent) {
  if (progressEvent.done < progressEvent.total) return renderProgress(progressEvent);
  if (progressEvent.total) return h("p.working", "Thinking");
  if (progressEvent.type === "retrying")
    return h(
      "p.note.warn",
      h("i.spinner"),
      h("span", h("b", `Trying again (${progressEvent.attempt})`), progressEvent.reason),
    );
  return h("p.working", progressEvent.text ?? "Thinking");
}

function renderFooter(item) {
  const usage = `${item.finish === "cancelled" ? "about " : ""}${formatUsage(item.usage)}`;
  const metadata = [item.model, usage, formatDuration(item.seconds)]
    .filter(Boolean)
    .join(" · ");
  const forkButton = renderIconButton("fork", "Fork from here", () =>
    showForkDialog(item.run, item.step, "chat"),
  );
  return h(
    ".turn-tools",
    renderCopyButton(() => item.text, "Copy the answer"),
    forkButton,
    h("span.cut", metadata),
  );
}

function renderNotice({ iconName, title, text, severity, href, event }) {
  const content = h("span", h("b", title), href ? h("a", { href }, text) : renderInlineCode(text));
  return h(
    `p.note.${severity}.${event.status === "failed" ? "boxed" : ""}`,
    renderIcon(iconName),
    content,
  );
}

/** Render a user message. It is editable if `viewModel` is provided. */
function renderMessage(item, viewModel) {
  const element = h("article.message");
  const names = (item.attachments?.names ?? []).filter(
    (name) => !item.images.some((file) => file.name === name),
  );
  const text = item.attachments ? (item.attachments.user_text ?? "") : item.text;
  const draftKey = `edit ${item.key}`;
  const showMessage = () =>
    setChildren(
      element,
      h(
        ".chips",
        item.images.map((file) => renderFile(file)),
        names.map((name) => h(".chip", renderIcon("file"), name)),
      ),
      text && h(".bubble.plain", text),
      viewModel &&
        h(
          ".turn-tools",
          renderCopyButton(() => text, "Copy the message"),
          renderIconButton("edit", "Edit the message", () => showEditor().focus()),
        ),
    );

  function closeEditor() {
    storeValue(draftKey, null);
    showMessage();
  }

  function showEditor() {
    const attachments = new AttachmentEditor(item, () => {
      input.required = attachments.isEmpty;
      input.focus();
    });
    const input = h("textarea", {
      value: text,
      "aria-label": "Edited message",
      required: attachments.isEmpty,
      onkeydown: ({ key }) => key === "Escape" && closeEditor(),
    });
    preserveText(input, draftKey);
    const sendEdit = withErrorToast(async () => {
      // A fork copies complete steps only, so resend the earlier messages of this step.
      const earlierMessages = viewModel.items
        .slice(0, viewModel.items.indexOf(item))
        .filter(({ kind, step }) => kind === "user" && step === item.step);
      const texts = [
        ...earlierMessages.map((other) => other.text),
        attachments.buildText(input.value),
      ];
      const files = [...earlierMessages.flatMap(({ images }) => images), ...attachments.files].map(
        ({ data, name }) => ({ data, name }),
      );
      const fields = { step: item.step, message: texts.join("\n\n"), files };
      const fork = await sendIdempotentCommand("fork", item.run, fields);
      if (element.isConnected) location.hash = buildPageLink("chat", fork.id);
      closeEditor();
    });
    const hint = h(
      "span.faint.grow",
      "This starts a new chat from here, with the files as they were.",
    );
    setChildren(
      element,
      h(
        "form.editing",
        { onsubmit: createSubmitHandler(sendEdit) },
        attachments.element,
        input,
        h(
          ".buttons",
          hint,
          renderButton("Cancel", closeEditor),
          h("button.button.primary", "Send"),
        ),
      ),
    );
    return input;
  }

  if (viewModel && readStoredValue(draftKey)) showEditor();
  else showMessage();
  return element;
}

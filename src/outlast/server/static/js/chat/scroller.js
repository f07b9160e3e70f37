// The chat's scroll container. It follows new content, unless the user has scrolled up.

import { h, renderIconButton } from "../dom.js";
import { readStoredValue, storeValue } from "../drafts.js";

/** `element` holds `messageList` and `footer`. Its position is stored until `signal` aborts. */
export function createChatScroller(messageList, footer, signal) {
  const storageKey = `scroll ${messageList.viewModel.id}`;
  let isRestored = false;
  let isPinned = true;
  let lastScrollTop = 0;
  // An anchor, unlike an offset, is independent of the messages that are rendered above it.
  const storedAnchor = readStoredValue(storageKey);
  if (storedAnchor) messageList.includeItem(storedAnchor.index);

  const scrollToEnd = () => {
    isPinned = button.hidden = true;
    element.scrollTop = element.scrollHeight;
  };
  const onscroll = () => {
    const distanceToEnd = element.scrollHeight - element.scrollTop - element.clientHeight;
    isPinned = distanceToEnd < 8 || (isPinned && element.scrollTop >= lastScrollTop);
    lastScrollTop = element.scrollTop;
    button.hidden = isPinned || distanceToEnd < 120;
  };
  // Stop auto-scrolling when the user expands an element, so that it stays in view.
  const onclick = ({ target }) => {
    if (!target.closest("summary")) return;
    isPinned = false;
    setTimeout(onscroll, 200);
  };

  /** Call this once the messages have their final heights. */
  function restorePosition() {
    if (isRestored) return;
    isRestored = true;
    const anchorElement = storedAnchor && messageList.getItemElement(storedAnchor.index);
    if (!anchorElement) return;
    isPinned = false;
    element.scrollTop += getOffset(anchorElement) - storedAnchor.offset;
    onscroll();
  }

  function storePosition() {
    if (!isRestored || !element.isConnected) return;
    onscroll(); // the event of the latest scroll may not have fired yet
    const index = isPinned ? -1 : messageList.findItemIndexAt(element.getBoundingClientRect().top);
    const offset = index >= 0 && getOffset(messageList.getItemElement(index));
    storeValue(storageKey, index >= 0 && { index, offset });
  }

  const getOffset = (child) =>
    child.getBoundingClientRect().top - element.getBoundingClientRect().top;
  const content = h(".column", messageList.element, footer);
  const element = h(".scroller", { onscroll, onclick }, content);
  const button = Object.assign(renderIconButton("down", "Go to the end", scrollToEnd), {
    hidden: true,
  });
  const observer = new ResizeObserver(() => isPinned && scrollToEnd());
  for (const target of [element, content]) observer.observe(target);
  addEventListener("pagehide", storePosition, { signal });
  signal.addEventListener("abort", () => {
    storePosition();
    observer.disconnect();
  });
  return { element, button, scrollToEnd, restorePosition };
}

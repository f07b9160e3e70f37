// What a page shows besides its data: its options, such as filters, and its scroll position.
// The options are the query of the URL's hash, so Back, a reload and a copied link preserve them.

const USER_SCROLL_EVENTS = ["wheel", "touchstart", "pointerdown", "keydown"];
// Unlike `location.hash`, this is still the page's own while the page is being left.
let pageHash = "";

const getStorageKey = (kind, hash) => `outlast-${kind} ${location.pathname}${hash}`;

function storeValue(kind, hash, value) {
  if (value) sessionStorage.setItem(getStorageKey(kind, hash), value);
  else sessionStorage.removeItem(getStorageKey(kind, hash));
}

export const getRoutePath = (hash = location.hash) => hash.split("?")[0];
export const getViewOptions = () => new URLSearchParams(location.hash.match(/\?.*/)?.[0]);

/** Return the option `name` if it is a key of `choices`, and otherwise `defaultValue`. */
export function getViewChoice(name, choices, defaultValue) {
  const value = getViewOptions().get(name);
  return Object.hasOwn(choices, value) ? value : defaultValue;
}

/** Update the current page's options. An empty value removes its option. */
export function setViewOptions(changes) {
  const options = getViewOptions();
  for (const [name, value] of Object.entries(changes))
    value ? options.set(name, value) : options.delete(name);
  replaceQuery(options.toString());
}

/**
 * Call this on navigation. A plain link from another page leads to the options that were last
 * used there. A history entry that was already visited keeps its own.
 */
export function restoreViewOptions() {
  const query = getViewOptions().toString();
  const isPlainLink = !query && !history.state && getRoutePath() !== getRoutePath(pageHash);
  replaceQuery(isPlainLink ? sessionStorage.getItem(getStorageKey("options", getRoutePath())) : query);
}

function replaceQuery(query) {
  pageHash = getRoutePath() + (query ? `?${query}` : "");
  history.replaceState({ isVisited: true }, "", pageHash || location.href);
  storeValue("options", getRoutePath(), query);
}

/** Restore the scroll position of `element` once its content fits it, and store it on leaving. */
export function preserveScrollPosition(element, signal) {
  let pendingPosition = JSON.parse(sessionStorage.getItem(getStorageKey("scroll", pageHash)));
  const stopRestoring = () => {
    pendingPosition = null;
    observer.disconnect();
  };
  const observer = new ResizeObserver(() => {
    element.scrollTo(pendingPosition);
    if (element.scrollTop > pendingPosition.top - 1) stopRestoring();
  });
  const storePosition = () => {
    if (pendingPosition || !element.isConnected) return;
    const { scrollTop: top, scrollLeft: left } = element;
    storeValue("scroll", pageHash, (top || left) && JSON.stringify({ top, left }));
  };
  if (pendingPosition) observer.observe(element.firstElementChild);
  for (const type of USER_SCROLL_EVENTS)
    element.addEventListener(type, stopRestoring, { passive: true });
  addEventListener("pagehide", storePosition, { signal });
  signal.addEventListener("abort", () => {
    storePosition();
    stopRestoring();
  });
}

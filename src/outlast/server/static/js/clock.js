// The server's clock, and text that follows it. Journaled times are the server's.

import { h } from "./dom.js";

const TICK_MILLISECONDS = 1000;
// A Date header has whole seconds, and may be a second old.
const MIN_SKEW_SECONDS = 3;
let skewSeconds = 0;

export const getServerTime = () => Date.now() / 1000 + skewSeconds;

/** Correct the browser's clock by the Date header of `response`. */
export function synchronizeClock(response) {
  const difference = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  skewSeconds = Math.abs(difference) > MIN_SKEW_SECONDS ? difference : 0;
}

/** Call `listener` every second, until `signal` aborts. */
export function watchClock(listener, signal) {
  const timer = setInterval(listener, TICK_MILLISECONDS);
  signal?.addEventListener("abort", () => clearInterval(timer));
}

/** Render the result of `getText`, which is updated every second while it is in the page. */
export const renderTickingText = (getText) =>
  Object.assign(h("span.ticking", getText()), { getText });

/** Format a duration that is still growing, in whole seconds. */
export function formatRunningTime(seconds) {
  const wholeSeconds = Math.max(Math.floor(seconds), 0);
  if (wholeSeconds < 60) return `${wholeSeconds} s`;
  if (wholeSeconds < 3600) return `${Math.floor(wholeSeconds / 60)} min ${wholeSeconds % 60} s`;
  const hours = Math.floor(wholeSeconds / 3600);
  if (hours < 48) return `${hours} h ${Math.floor((wholeSeconds % 3600) / 60)} min`;
  return `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

export const renderElapsedTime = (startedAt) =>
  renderTickingText(() => formatRunningTime(getServerTime() - startedAt));

watchClock(() => {
  for (const element of document.querySelectorAll(".ticking")) {
    const text = element.getText();
    if (element.textContent !== text) element.textContent = text;
  }
});

// Polling, for state that changes without an event in the journal.

import { coalesceCalls } from "./dom.js";

// A slow request lengthens the interval, so that polling takes a bounded share of the server's time.
const IDLE_TIME_RATIO = 5;

/**
 * Return a function that calls `load` now, and then at intervals while `shouldRepeat()` holds.
 * Polling pauses while the tab is hidden, and ends when `signal` aborts.
 */
export function createPoller(load, { intervalMs, shouldRepeat, signal }) {
  let timer;
  const poll = coalesceCalls(async () => {
    clearTimeout(timer);
    if (signal.aborted) return;
    const startedAt = performance.now();
    await load();
    const durationMs = performance.now() - startedAt;
    timer = setTimeout(repeat, Math.max(intervalMs, durationMs * IDLE_TIME_RATIO));
  });
  const repeat = () => !document.hidden && shouldRepeat() && poll();
  document.addEventListener("visibilitychange", repeat, { signal });
  return poll;
}

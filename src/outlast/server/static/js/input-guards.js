// Listeners that drop unintended clicks and key presses before any control receives them.

const REPEAT_INTERVAL_MS = 500;
const MOUSE_RADIUS_PIXELS = 8;
const TOUCH_RADIUS_PIXELS = 24;
const CONTROL_SELECTOR = "a, button, summary, tr";
// Safari ends a composition before the key's event, which then has only this code.
const IME_KEY_CODE = 229;

let previousClick = null;
let previousActivationKey = null;
let disabledControl = null;
let frameRequest = 0;

export function installInputGuards() {
  const options = { capture: true };
  addEventListener("click", dropRepeatedClick, options);
  addEventListener("keydown", dropUnintendedKey, options);
  for (const type of ["input", "pointerdown"])
    addEventListener(type, () => (previousActivationKey = null), options);
}

function dropEvent(event) {
  event.preventDefault();
  event.stopImmediatePropagation();
}

const followsQuickly = (event, previous) =>
  event.timeStamp - previous.timeStamp < REPEAT_INTERVAL_MS;

/** `detail` is not sufficient: it stays 1 for some taps, and with a short double-click setting. */
function isRepeatedClick(event, previous) {
  if (event.detail > 1) return true;
  // Closing what was just opened is harmless.
  if (event.target.closest("summary")?.contains(previous.target)) return false;
  const radius = event.pointerType === "touch" ? TOUCH_RADIUS_PIXELS : MOUSE_RADIUS_PIXELS;
  const distance = Math.hypot(event.clientX - previous.clientX, event.clientY - previous.clientY);
  return distance <= radius && followsQuickly(event, previous);
}

/**
 * Drop every click of a double click but the first. It would repeat the action, or activate
 * whichever control has since appeared or moved under the pointer.
 */
function dropRepeatedClick(event) {
  if (!event.detail) return; // a key or a script has caused it
  const isRepeated = previousClick && isRepeatedClick(event, previousClick);
  if (isRepeated && event.target.closest(CONTROL_SELECTOR)) dropEvent(event);
  // A pager's buttons are meant to be clicked in quick succession.
  previousClick = !isRepeated && event.target.closest(".pager") ? null : event;
  cancelAnimationFrame(frameRequest);
  frameRequest = requestAnimationFrame(markDisabledControl);
}

/** Tell assistive technology and automation which control would ignore a click at present. */
function markDisabledControl(timeStamp) {
  const isGuarded = previousClick && followsQuickly({ timeStamp }, previousClick);
  const target = isGuarded && document.elementFromPoint(previousClick.clientX, previousClick.clientY);
  const control = target ? target.closest(CONTROL_SELECTOR) : null;
  if (control !== disabledControl) {
    disabledControl?.removeAttribute("aria-disabled");
    control?.setAttribute("aria-disabled", "true");
    disabledControl = control;
  }
  if (isGuarded) frameRequest = requestAnimationFrame(markDisabledControl);
}

/**
 * Leave a composition's keys to the input method. Drop a held or quickly repeated Enter or Space,
 * which would activate whichever element the first press has given the focus.
 */
function dropUnintendedKey(event) {
  if (event.isComposing || event.keyCode === IME_KEY_CODE) return event.stopImmediatePropagation();
  const previous = previousActivationKey;
  const isOnControl = event.target.matches?.(CONTROL_SELECTOR);
  const isActivation = event.key === "Enter" || (event.key === " " && isOnControl);
  previousActivationKey = isActivation ? { timeStamp: event.timeStamp, target: event.target } : null;
  if (!isActivation || !previous) return;
  const isRetryInField = !isOnControl && event.target === previous.target;
  if (event.repeat || (followsQuickly(event, previous) && !isRetryInField)) dropEvent(event);
}

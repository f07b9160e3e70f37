"""Chromium input with explicit timestamps, so that no interval depends on the machine's load."""

import time

from tests.support.environment import wait_until

# Records the page's commands. With `dropsResponse`, the next command's response is lost.
_OBSERVE_SOCKET = """
window.commands = [];
window.WebSocket = class extends WebSocket {
  constructor(...options) {
    super(...options);
    window.socket = this;
    this.addEventListener("message", (event) => {
      if (!window.dropsResponse || JSON.parse(event.data).type !== "done") return;
      window.dropsResponse = false;
      event.stopImmediatePropagation();
      this.close();
    });
  }
  send(text) {
    const { type, ref } = JSON.parse(text);
    if (ref) commands.push(type);
    super.send(text);
  }
};
addEventListener("click", () => (window.clickCount = (window.clickCount ?? 0) + 1), true);"""
_IS_AT_POINT = "(element, { x, y }) => element.contains(document.elementFromPoint(x, y))"


class TimedInput:
    """Create it before the page is opened. `kind` is "mouse", "double_click" or "touch"."""

    def __init__(self, page, kind="mouse", interval_seconds=0.3):
        self._page = page
        self._kind = kind
        self._interval_seconds = interval_seconds
        self._session = page.context.new_cdp_session(page)
        self._timestamp = 0
        self._point = None
        page.add_init_script(_OBSERVE_SOCKET)
        if kind == "touch":
            self._session.send("Emulation.setTouchEmulationEnabled", {"enabled": True})

    def get_commands(self):
        return self._page.evaluate("commands")

    def click(self, locator):
        """Click deliberately: more than the guard's interval after the previous input."""
        locator.hover()
        box = locator.bounding_box()
        self._point = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self._wait_for_interval()
        self._dispatch_click(click_count=1)

    def click_again(self, locator):
        """Complete a double click, which must land on `locator`."""
        # The locator is resolved on each attempt, since the page may replace its element.
        wait_until(lambda: locator.evaluate(_IS_AT_POINT, self._point), 60)
        self._timestamp += self._interval_seconds
        self._dispatch_click(click_count=2 if self._kind == "double_click" else 1)

    def press_enter(self):
        self._wait_for_interval()
        self._dispatch_enter(is_held=False)

    def press_enter_again(self):
        """Press Enter a second time, and then hold it for longer than the guard's interval."""
        self._timestamp += self._interval_seconds
        self._dispatch_enter(is_held=False)
        self._timestamp += 0.6
        self._dispatch_enter(is_held=True)

    def start_composition(self, text):
        selection = {"selectionStart": len(text), "selectionEnd": len(text)}
        self._session.send("Input.imeSetComposition", {"text": text, **selection})

    def _wait_for_interval(self):
        # A timestamp in the future would make the page drop Playwright's own later input.
        time.sleep(max(self._timestamp + 0.55 - time.time(), 0))
        self._timestamp = time.time()

    def _send_event(self, method, **fields):
        self._session.send(f"Input.{method}", {"timestamp": self._timestamp, **fields})

    def _dispatch_click(self, click_count):
        previous_count = self._page.evaluate("window.clickCount ?? 0")
        if self._kind == "touch":
            self._send_event("dispatchTouchEvent", type="touchStart", touchPoints=[self._point])
            self._send_event("dispatchTouchEvent", type="touchEnd", touchPoints=[])
        else:
            fields = {"button": "left", "clickCount": click_count, **self._point}
            for event_type in ("mousePressed", "mouseReleased"):
                self._send_event("dispatchMouseEvent", type=event_type, **fields)
        self._page.wait_for_function("count => window.clickCount > count", arg=previous_count)

    def _dispatch_enter(self, is_held):
        fields = {"key": "Enter", "windowsVirtualKeyCode": 13, "autoRepeat": is_held}
        self._send_event("dispatchKeyEvent", type="keyDown", text="\r", **fields)
        self._send_event("dispatchKeyEvent", type="keyUp", **fields)

// The token screen. It leaves the URL unchanged, so that signing in returns to the same page.

import { h, renderEmptyState, renderInlineCode, setChildren } from "./dom.js";
import { setTitle } from "./header.js";
import { requestTokenFromTabs, storeToken } from "./token.js";

const TAB_POLL_INTERVAL_MILLISECONDS = 1000;

const TOKEN_LOCATION =
  "The token follows `#token=` in the link that the server printed. It is `OUTLAST_TOKEN` if that is set, and otherwise in the file `token` in `OUTLAST_HOME`, such as `~/.local/share/outlast`.";

export async function showSignIn(wasRejected) {
  const input = h("input", {
    type: "password",
    autocomplete: "current-password",
    placeholder: "Token",
    "aria-label": "Token",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
  });
  const rememberCheckbox = h("input", { type: "checkbox" });
  const onsubmit = (event) => {
    event.preventDefault();
    const tokenInLink = input.value.match(/^\s*http.*token=(\S+)/)?.[1];
    storeToken(
      tokenInLink ? decodeURIComponent(tokenInLink) : input.value.trim(),
      rememberCheckbox.checked,
    );
    location.reload();
  };
  const form = h(
    "form.sign-in",
    { onsubmit },
    h(".buttons", input, h("button.button.primary", "Continue")),
    h("label.faint", rememberCheckbox, "Remember it in this browser"),
  );
  const text = "Open the link that Outlast printed in the terminal, or paste its token here.";
  setChildren(
    document.body,
    h(
      "main",
      renderEmptyState(
        "key",
        wasRejected ? "That token was refused" : "This server needs its token",
        text,
        form,
        h("p.token-location", renderInlineCode(TOKEN_LOCATION)),
      ),
    ),
  );
  setTitle("Sign in");
  input.focus();
  // A restarted server may open its new link in another tab.
  while (!(await requestTokenFromTabs(TAB_POLL_INTERVAL_MILLISECONDS)));
  location.reload();
}

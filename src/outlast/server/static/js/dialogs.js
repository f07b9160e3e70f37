// Toasts and modal dialogs.

import { h, renderButton } from "./dom.js";

const toasts = h(".toasts", { "aria-live": "polite" });

export function showToast(text, severity = "") {
  document.body.append(toasts);
  const element = toasts.appendChild(
    h(`.toast.${severity}`, { role: severity ? "alert" : "status" }, text),
  );
  setTimeout(() => element.remove(), severity ? 8000 : 3500);
}

/** Wrap `handler` so that an error is shown as a toast. */
export const withErrorToast =
  (handler) =>
  async (...args) => {
    try {
      return await handler(...args);
    } catch (error) {
      showToast(error.message, "bad");
    }
  };

export const renderField = (label, control) => h("label.field", h("span", label), control);

/** Show a modal form. If `onSubmit(values)` throws, the dialog stays open and shows the error. */
export function showDialog({ title, text, fields, submitLabel, danger, onSubmit }) {
  const errorMessage = h("p.problem", { role: "alert" });
  const submitButton = h(`button.button.${danger ? "danger" : "primary"}`, submitLabel);
  const onsubmit = async (event) => {
    event.preventDefault();
    submitButton.disabled = true;
    try {
      await onSubmit(Object.fromEntries(new FormData(event.target)));
      dialog.close();
    } catch (error) {
      errorMessage.textContent = error.message;
    }
    submitButton.disabled = false;
  };
  const buttons = h(
    ".buttons",
    renderButton("Cancel", () => dialog.close()),
    submitButton,
  );
  const form = h(
    "form",
    { onsubmit },
    h("h2", title),
    text && h("p.faint", text),
    fields,
    errorMessage,
    buttons,
  );
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.appendChild(dialog).showModal();
  dialog.querySelector("input:focus")?.select();
}

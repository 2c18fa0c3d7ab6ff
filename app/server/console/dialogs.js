// Modal questions.

import { byId, fill, singleClick } from "./dom.js";

// Resolves to the value of the button that closed the dialog, which is empty if it was cancelled.
export function ask(id) {
  const dialog = byId(id);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

export async function confirmAction(title, text, action) {
  fill("confirm-title", title);
  fill("confirm-text", text);
  fill("confirm", action);
  byId("confirm").onclick = singleClick(() => {});
  return Boolean(await ask("confirm-dialog"));
}

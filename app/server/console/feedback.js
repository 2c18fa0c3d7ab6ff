// Sends an image with its right label.

import { call } from "./api.js";
import { ask, confirmAction } from "./dialogs.js";
import { byId, fill } from "./dom.js";

const sender = () => sessionStorage.getItem("sender");

export const showSender = () => fill("sender", sender() ? `Labelling as ${sender()}` : "Give your name");

export async function askForSender() {
  byId("sender-name").value = sender() ?? "";
  const answered = await ask("sender-dialog");
  sessionStorage.setItem("sender", answered ? byId("sender-name").value.trim() : (sender() ?? ""));
  showSender();
}

// Resolves to the label as the server spells it, or to null if a new one was not confirmed.
export async function sendFeedback({ name, file, reply }, label) {
  if (sender() === null) await askForSender();
  const body = new FormData();
  body.set("file", file, name);
  body.set("label", label);
  body.set("sender", sender());
  body.set("version", reply.version);
  const send = async () => (await call("POST", `ensembles/${reply.ensemble}/feedback`, { body, needs: "feedback" })).label;
  try {
    return await send();
  } catch (error) {
    if (error.code !== "new_label") throw error;
  }
  const text = `${reply.ensemble} has no label “${label}”. Add it only if it is a new class, not another spelling of one.`;
  if (!(await confirmAction("Add a new label?", text, "Add the label"))) return null;
  body.set("new_label", true);
  return send();
}

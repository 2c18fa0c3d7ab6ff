// Status and error messages. They float over the page, so they are in view and move nothing.

import { byId, fill, withCode } from "./dom.js";

let expiry;

export function showStatus(text, seconds) {
  clearTimeout(expiry);
  fill("status", withCode(text));
  if (seconds) expiry = setTimeout(clearStatus, 1000 * seconds);
}

export const clearStatus = () => showStatus("");

export function clearProblem() {
  byId("problem").hidden = true;
}

export function showProblem(error) {
  if (error.name === "AbortError") return;
  byId("problem").hidden = false;
  byId("problem").firstElementChild.replaceChildren(...withCode(error.message));
}

// Runs what the user asked for, and shows what went wrong, if anything does.
export async function attempt(action) {
  clearProblem();
  try {
    await action();
  } catch (error) {
    showProblem(error);
  }
}

// The credential that this tab sends, and the dialog that asks for it.

import { ask } from "./dialogs.js";
import { byId, fill } from "./dom.js";

// Each may do all that the earlier ones may.
const ROLES = ["api_key", "feedback", "admin"];
export const CREDENTIALS = { api_key: "API key", feedback: "feedback token", admin: "admin token" };

let asking; // requests that are refused together share one dialog

export const storedKey = () => sessionStorage.getItem("key");

export const authorization = (key) => (key ? { Authorization: `Bearer ${key}` } : {});

export const suffices = (role, needed) => ROLES.indexOf(role) >= ROLES.indexOf(needed);

export function showRole(role) {
  fill("open-key", role ? `Key: ${CREDENTIALS[role]}` : "Key");
}

// Resolves to whether a good key was given. A wrong one never replaces the stored one.
export function askForKey(reason, needed = "api_key") {
  if (asking) return asking;
  const dialog = byId("key-dialog");
  fill("key-reason", reason);
  fill("key-problem");
  byId("key").value = "";
  dialog.onsubmit = async (event) => {
    if (!event.submitter.value) return;
    event.preventDefault();
    const key = byId("key").value.trim();
    try {
      showRole(await check(key, needed));
      sessionStorage.setItem("key", key);
      dialog.close("use");
    } catch (error) {
      fill("key-problem", error.message);
      byId("key").select();
    }
  };
  return (asking = ask("key-dialog").then(Boolean).finally(() => (asking = null)));
}

async function check(key, needed) {
  const response = await fetch("session", { headers: authorization(key) }).catch(() => null);
  if (!response || response.status >= 500) throw new Error("The server could not check it. Try again.");
  const { role } = response.ok ? await response.json() : {};
  if (!role) throw new Error("The server does not know that key.");
  if (!suffices(role, needed)) throw new Error(`That is the ${CREDENTIALS[role]}, not the ${CREDENTIALS[needed]}.`);
  return role;
}

// Talks to the server: asks for a key when one is needed, and waits when the server is busy.

import { byId } from "./dom.js";

export const CSV_PATH = "console/predictions.csv";
const MAX_RETRIES = 10;

export function askForKey(reason) {
  const dialog = byId("key-dialog");
  byId("key-reason").textContent = reason;
  byId("key").value = dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    const closed = () => {
      if (dialog.returnValue) sessionStorage.setItem("key", byId("key").value.trim());
      resolve(Boolean(dialog.returnValue));
    };
    dialog.addEventListener("close", closed, { once: true });
  });
}

export async function call(method, path, body) {
  const isJson = body && !(body instanceof FormData);
  const needed = method === "GET" || path.startsWith("predict") || path === CSV_PATH ? "API key" : "admin token";
  const earlierKey = sessionStorage.getItem("key") ?? "";
  for (let waits = 0, refusals = 0; ; ) {
    const key = sessionStorage.getItem("key");
    const headers = {
      ...(key && { Authorization: `Bearer ${key}` }),
      ...(isJson && { "Content-Type": "application/json" }),
    };
    const sent = fetch(path, { method, headers, body: isJson ? JSON.stringify(body) : body });
    const response = await sent.catch(() => {
      throw new Error("The server cannot be reached. Is it still running?");
    });
    if (response.ok) return path === CSV_PATH ? response.text() : response.json();
    if (response.status === 401) {
      sessionStorage.setItem("key", earlierKey); // a slip must not cost a key that served for reading
      if (await askForKey(refusals++ ? `That is not the ${needed}.` : `This needs the ${needed}.`)) continue;
      throw new Error(`This needs the ${needed}. Press Key to enter it.`);
    }
    if (response.status === 429 && waits++ < MAX_RETRIES) {
      await new Promise((resume) => setTimeout(resume, 1000 * response.headers.get("Retry-After")));
      continue;
    }
    const { error } = await response.json().catch(() => ({}));
    const message = error?.message ?? `The server answered ${response.status}.`;
    throw Object.assign(new Error(message), { code: error?.code, status: response.status });
  }
}

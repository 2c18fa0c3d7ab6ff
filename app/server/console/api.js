// Talks to the server: asks for a key when one is needed, and waits when the server is busy.

import { CREDENTIALS, askForKey, authorization, storedKey } from "./key.js";

const MAX_RETRIES = 10;

// `needs` is the role to ask for after a 401. `read` names the method that reads the reply.
export async function call(method, path, { body, needs = "api_key", read = "json", signal, onBusy } = {}) {
  const isJson = body?.constructor === Object;
  for (let retries = 0; ; ) {
    const key = storedKey();
    const headers = { ...authorization(key), ...(isJson && { "Content-Type": "application/json" }) };
    const response = await fetch(path, { method, headers, signal, body: isJson ? JSON.stringify(body) : body }).catch(() => {
      signal?.throwIfAborted();
      throw new Error("The server cannot be reached. Is it still running?");
    });
    if (response.ok) return response.status === 204 ? null : response[read]();
    if (response.status === 401) {
      const reason = `This needs the ${CREDENTIALS[needs]}${needs === "feedback" ? " or the admin token" : ""}.`;
      if (key !== storedKey() || (await askForKey(reason, needs))) continue;
      throw new Error(`${reason} Press Key to enter it.`);
    }
    if (response.status !== 429 || retries++ >= MAX_RETRIES) throw await refusal(response);
    onBusy?.();
    const seconds = parseFloat(response.headers.get("Retry-After"));
    await new Promise((resume) => setTimeout(resume, 1000 * (Number.isNaN(seconds) ? 1 : seconds)));
  }
}

async function refusal(response) {
  const { status } = response;
  const { error } = await response.json().catch(() => ({})); // a proxy's errors are not JSON
  const preface = status === 429 ? "The server is too busy: " : status >= 500 ? "The server failed: " : "";
  const message = error?.message ? preface + error.message : `The server answered ${status}.`;
  return Object.assign(new Error(message), { code: error?.code, status });
}

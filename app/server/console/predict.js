// Requests to /predict. An image is an object with a `name` and a `file`, and gains a `result`
// and the `reply` that held it.

import { call } from "./api.js";

const MAX_CLASSES = 50;

export const referenceOf = (reply) => `${reply.ensemble}@${reply.version}`;

export const lacksMap = ({ result }) => Boolean(result && !result.error && !result.explanation);

// An image counts for drift and the review queue only once. `request` goes to `call`.
export function classify(images, options, request) {
  const query = { ...options, preview: true, top_k: MAX_CLASSES, track: !images.some((image) => image.counted) };
  return send(images, query, request, (image, result, reply) => {
    Object.assign(image, { result, reply, counted: image.counted || !result.error });
  });
}

// The answers stay as they are, so the maps must come from the version and rule that gave them.
export function addMaps(images, request) {
  const { reply } = images[0];
  const query = { ensemble: referenceOf(reply), fusion: reply.fusion, mode: reply.mode, explain: true, top_k: 1, track: false };
  const results = new Map(images.map((image) => [image, image.result]));
  return send(images, query, request, (image, { explanation, error }) => {
    results.get(image).explanation = explanation ?? { map: null, problem: error?.message };
  });
}

async function send(images, query, request, keep) {
  const body = new FormData();
  const sent = [];
  for (const image of images) {
    if (await image.file.slice(0, 1).arrayBuffer().catch(() => null)) {
      body.append("files", image.file, "image");
      sent.push(image);
    } else keep(image, { error: { code: "unreadable", message: "The file has changed or gone since it was chosen." } });
  }
  if (!sent.length) return;
  try {
    const reply = await call("POST", `predict?${new URLSearchParams(query)}`, { body, ...request });
    request?.signal?.throwIfAborted();
    sent.forEach((image, index) => keep(image, reply.predictions[index], reply));
  } catch (error) {
    // A request that is too large, or has no good image, is refused as a whole.
    const ofAnImage = [413, 422].includes(error.status) || error.code === "inference_failed";
    if (!ofAnImage || error.code === "invalid_input") throw error;
    if (sent.length > 1) for (const image of sent) await send([image], query, request, keep);
    else keep(sent[0], { error: { code: error.code ?? "too_large", message: error.message.replace(/\bimage: /, "") } });
  }
}

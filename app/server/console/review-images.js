// Fetches what the Review page shows: the queue, and each image's answer, picture and map.

import { call } from "./api.js";
import { suffices } from "./key.js";
import { addMaps, classify, lacksMap, referenceOf } from "./predict.js";
import { findVersion, labelsOf, state } from "./state.js";

const MAX_PICTURES = 8; // each takes megabytes

const pictures = new Map(); // by image, oldest first
const pending = { answer: new WeakMap(), picture: new WeakMap(), map: new WeakMap() };

// An image that is fetched ahead may be asked for again before it has arrived.
function shared(kind, image, load) {
  const loads = pending[kind];
  if (!loads.has(image)) loads.set(image, load().finally(() => loads.delete(image)));
  return loads.get(image);
}

export async function queuedImages(ensemble) {
  // A queue that is off may hold images from when it was on, but that is no reason to ask for a token.
  if (!state.session.review_queue && !suffices(state.session.role, "feedback")) return [];
  const { feedback } = await call("GET", `ensembles/${ensemble}/review`, { needs: "feedback" });
  return feedback.map((entry) => ({ name: entry.filename, counted: true, queued: { ensemble, ...entry } }));
}

export const loadAnswer = (image) =>
  shared("answer", image, async () => {
    if (!image.reply) await answerQueued(image);
    image.labels ??= await labelsOf(image.reply.ensemble, image.reply.version);
  });

async function answerQueued(image) {
  const { ensemble, id, answer } = image.queued;
  image.file ??= await call("GET", `ensembles/${ensemble}/review/${id}`, { needs: "feedback", read: "blob" }).catch((error) => {
    throw error.status === 404 ? new Error("This image is no longer in the queue. Someone may have labelled it.") : error;
  });
  const asked = `${ensemble}@${answer.version}`;
  await classify([image], { ensemble: findVersion(asked) ? asked : ensemble });
  if (image.result.error) throw new Error(image.result.error.message);
}

export const pictureOf = (image) => pictures.get(image);

export const loadPicture = (image) =>
  shared("picture", image, async () => {
    if (pictures.has(image)) return;
    const path = `console/picture.png?${new URLSearchParams({ ensemble: referenceOf(image.reply) })}`;
    pictures.set(image, URL.createObjectURL(await call("POST", path, { body: image.file, read: "blob" })));
    if (pictures.size <= MAX_PICTURES) return;
    const [[oldest, url]] = pictures;
    URL.revokeObjectURL(url);
    pictures.delete(oldest);
  });

export const loadMap = (image) => shared("map", image, async () => lacksMap(image) && addMaps([image]));

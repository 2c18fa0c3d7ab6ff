// The page on which images are classified.

import { chosenOptions, setUpChoice } from "./choice.js";
import { downloadCsv } from "./csv.js";
import { byId, count, element, fill, percent, withCode } from "./dom.js";
import { chosenFiles, droppedFiles } from "./files.js";
import { attempt, clearProblem, showProblem } from "./notices.js";
import { addMaps, classify, lacksMap, referenceOf } from "./predict.js";
import { renderResult } from "./result.js";
import { findVersion, onRefresh, refresh, state } from "./state.js";

const FILES_PER_REQUEST = 8;
const ORDERS = {
  added: () => 0,
  uncertainty: (a, b) => (b.result.uncertainty?.entropy ?? 99) - (a.result.uncertainty?.entropy ?? 99),
  label: (a, b) => (a.result.label ?? "").localeCompare(b.result.label ?? ""),
};

let images = [];
let running = null; // the AbortController of the work in progress
let serverIsBusy = false;
const downloaded = new WeakSet(); // results

const finished = () => images.filter((image) => image.result).sort(ORDERS[byId("sort").value]);

export const answeredImages = () => finished().filter(({ result }) => !result.error);

export function setUpClassify() {
  setUpChoice(startAgain);
  onRefresh(() => {
    describeKeeping();
    show();
  });
  for (const kind of ["files", "folder"]) {
    byId(`choose-${kind}`).onclick = () => byId(kind).click();
    byId(kind).onchange = ({ target }) => {
      const found = chosenFiles(target.files);
      target.value = "";
      attempt(() => add(found));
    };
  }
  const dragging = (on) => (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", on);
  };
  document.ondragover = dragging(true);
  document.ondragleave = dragging(false);
  document.ondrop = (event) => {
    dragging(false)(event);
    if (!byId("classify-page").hidden) attempt(async () => add(await droppedFiles(event.dataTransfer)));
  };
  byId("explain").onchange = byId("resume").onclick = () => attempt(work);
  byId("sort").onchange = show;
  byId("download").onclick = () => attempt(download);
  byId("clear").onclick = () => {
    images = [];
    startAgain();
    byId("choose-files").focus();
  };
  window.onbeforeunload = (event) => {
    if (images.some(({ result }) => !downloaded.has(result))) event.preventDefault();
  };
}

function describeKeeping() {
  const size = state.session.review_queue;
  const kept = size
    ? `It keeps those that you label, and the latest ${size.toLocaleString()} that need review.`
    : "They are not kept, unless you label them.";
  fill("kept", `They are classified on this server. ${kept}`);
}

function add(found) {
  if (!found.length) throw new Error("There were no files in that.");
  images = images.concat(found);
  return work();
}

async function download() {
  const all = [...finished(), ...images.filter((image) => !image.result)].map((image) => ({ ...image }));
  await downloadCsv(chosenOptions().ensemble, all);
  for (const { result } of all) if (result) downloaded.add(result);
}

function startAgain() {
  running?.abort();
  running = null;
  images = images.map(({ name, file, counted }) => ({ name, file, counted }));
  clearProblem();
  work().catch(showProblem);
}

// The next images that can share a request: answers come first, and then missing maps.
function nextBatch() {
  const waiting = images.filter((image) => !image.result);
  if (waiting.length) return waiting.filter((image) => image.counted === waiting[0].counted).slice(0, FILES_PER_REQUEST);
  const unmapped = byId("explain").checked ? images.filter(lacksMap) : [];
  return unmapped.filter((image) => image.reply === unmapped[0].reply);
}

async function work() {
  if (running) return show();
  const { signal } = (running = new AbortController());
  const onBusy = () => {
    serverIsBusy = true;
    show();
  };
  try {
    for (let batch; !signal.aborted && (batch = nextBatch()).length; ) {
      serverIsBusy = false;
      show();
      if (batch[0].result) await addMaps(batch, { signal, onBusy });
      else await answer(batch, { signal, onBusy });
    }
  } finally {
    if (!signal.aborted) running = null;
    show();
  }
}

async function answer(batch, request) {
  const options = chosenOptions();
  await classify(batch, { ...options, explain: byId("explain").checked }, request);
  const reply = batch.find((image) => image.reply)?.reply;
  if (reply && reply.version !== findVersion(options.ensemble)?.version) await refresh(); // the alias has moved
}

function show() {
  const done = finished();
  const cards = done.map(renderResult);
  // Replacing cards that have not changed would take the keyboard's focus from them.
  const list = byId("results");
  const wanted = new Set(cards);
  for (const card of [...list.children]) if (!wanted.has(card)) card.remove();
  let next = list.firstChild;
  for (const card of cards) {
    if (card === next) next = next.nextSibling;
    else list.insertBefore(card, next);
  }
  list.classList.toggle("plain", !byId("explain").checked);
  byId("tools").hidden = !images.length;
  byId("resume").hidden = Boolean(running) || !nextBatch().length;
  const progress = `${done.length < images.length ? `${done.length} of ` : ""}${count(images.length, "image")}`;
  fill("summary", element("strong", {}, progress), facts(done).map((fact) => withCode(` · ${fact}`)));
}

function facts(done) {
  const replies = done.map((image) => image.reply).filter(Boolean);
  const reply = replies.at(-1);
  const failed = done.filter(({ result }) => result.error).length;
  const { coverage, note } = reply?.calibration ?? {};
  const activity = serverIsBusy ? "the server is busy, waiting…" : done.length < images.length ? "working…" : "adding maps…";
  return [
    reply && `${done.filter(({ result }) => result.needs_review).length} to review`,
    failed && `${failed} could not be read`,
    ...new Set(replies.map((each) => `${referenceOf(each)} by ${each.fusion}, in ${each.mode} mode`)),
    reply && `${reply.runtime.engine} ${reply.runtime.precision} on ${reply.runtime.device}`,
    coverage && `calibrated for ${percent(coverage, 0)} coverage`,
    note && `no guarantee: ${note}`,
    running && activity,
  ].filter(Boolean);
}

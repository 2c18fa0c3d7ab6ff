// The page on which images are classified.

import { call } from "./api.js";
import { renderResult } from "./result.js";
import { attempt, byId, count, element, percent } from "./dom.js";
import { chosenFiles, downloadCsv, droppedFiles } from "./files.js";

const FILES_PER_REQUEST = 8;
const MAX_CLASSES = 50;
const ORDERS = {
  added: () => 0,
  uncertainty: (a, b) => (b.result.uncertainty?.entropy ?? 99) - (a.result.uncertainty?.entropy ?? 99),
  label: (a, b) => (a.result.label ?? "").localeCompare(b.result.label ?? ""),
};

let images = []; // each has a name and a file; once classified, a result, a reply and a node
let round = 0; // results that were asked for in an earlier round are dropped
let busy = false;

const classified = () => images.filter((image) => image.result).sort(ORDERS[byId("sort").value]);

export function offerVersions(ensembles) {
  const select = byId("ensemble");
  const chosen = select.value;
  const options = ensembles.flatMap(({ name, versions }) =>
    versions.toReversed().map(({ version, aliases }) => {
      const value = `${name}@${version}`;
      const option = element("option", { value }, aliases.length ? `${value} (${aliases.join(", ")})` : value);
      return Object.assign(option, { live: aliases.includes("live") });
    }),
  );
  select.replaceChildren(...options);
  // Results on the page belong to the version that gave them. With none, the live one comes first.
  const kept = images.length && options.find((option) => option.value === chosen);
  const lives = options.filter((option) => option.live);
  const sameName = lives.find((option) => option.value.split("@")[0] === chosen.split("@")[0]);
  select.value = (kept || sameName || lives[0] || options[0])?.value ?? "";
  if (images.length && !kept) startAgain();
  else if (images.length) attempt(work);
}

export function setUpClassify() {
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
  byId("ensemble").onchange = startAgain;
  byId("explain").onchange = ({ target }) => {
    byId("results").classList.toggle("plain", !target.checked);
    if (target.checked && images.some(({ result }) => !result?.error && !result?.explanation)) startAgain();
  };
  byId("resume").onclick = () => attempt(work);
  byId("sort").onchange = show;
  byId("download").onclick = () => attempt(() => downloadCsv(byId("ensemble").value, classified()));
  byId("clear").onclick = () => {
    images = [];
    startAgain();
    byId("choose-files").focus();
  };
}

function add(found) {
  if (!found.length) throw new Error("There were no files in that.");
  images = images.concat(found);
  return work();
}

function startAgain() {
  round += 1;
  images = images.map(({ name, file }) => ({ name, file }));
  show();
  attempt(work);
}

async function work() {
  if (busy) return;
  busy = true;
  try {
    for (let next; (next = images.filter((image) => !image.result).slice(0, FILES_PER_REQUEST)).length; ) {
      const asked = round;
      show();
      await classify(next).catch((error) => {
        if (asked === round) throw error;
      });
    }
  } finally {
    busy = false;
    show();
  }
}

async function classify(batch) {
  const form = new FormData();
  for (const image of batch) {
    const readable = await image.file.slice(0, 1).arrayBuffer().catch(() => null);
    if (readable) form.append("files", image.file, "image");
    else image.result = { error: { code: "unreadable", message: "The file has changed or gone since it was chosen." } };
  }
  batch = batch.filter((image) => !image.result);
  if (!batch.length) return;
  const options = { ensemble: byId("ensemble").value, explain: byId("explain").checked, preview: true, top_k: MAX_CLASSES };
  let reply;
  try {
    reply = await call("POST", `predict?${new URLSearchParams(options)}`, form);
  } catch (error) {
    // A request that is too large, or has no good image, is refused as a whole.
    const ofAnImage = [413, 422].includes(error.status) || error.code === "inference_failed";
    if (!ofAnImage || error.code === "invalid_input") throw error;
    if (batch.length === 1) batch[0].result = { error: { code: error.code ?? "too_large", message: error.message.replace(/^image: /, "") } };
    else for (const image of batch) await classify([image]);
    return;
  }
  batch.forEach((image, index) => Object.assign(image, { reply, result: reply.predictions[index] }));
}

function show() {
  const done = classified();
  byId("results").replaceChildren(...done.map((image) => (image.node ??= renderResult(image))));
  byId("tools").hidden = !images.length;
  byId("resume").hidden = busy || done.length === images.length;
  const reply = done.find((image) => image.reply)?.reply;
  const failed = done.filter(({ result }) => result.error).length;
  const { coverage, note } = reply?.calibration ?? {};
  const progress = done.length < images.length ? `${done.length} of ${count(images.length, "image")}` : count(images.length, "image");
  const facts = [
    reply && `${done.filter(({ result }) => result.needs_review).length} to review`,
    failed && `${failed} could not be read`,
    reply && `${reply.runtime.engine} ${reply.runtime.precision} on ${reply.runtime.device}`,
    coverage && `calibrated for ${percent(coverage, 0)} coverage`,
    note && `no guarantee: ${note.replaceAll("`", "")}`,
    busy && done.length < images.length && "working…",
  ];
  const words = facts.filter(Boolean).map((fact) => ` · ${fact}`);
  byId("summary").replaceChildren(...(images.length ? [element("strong", {}, progress), ...words] : []));
}

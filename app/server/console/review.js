// The page on which images are looked at one by one, and given their right labels.

import { answeredImages } from "./classify.js";
import { byId, count, element, fill, offer, option, singleClick } from "./dom.js";
import { askForSender, sendFeedback, showSender } from "./feedback.js";
import { setUpSearch } from "./label-search.js";
import { attempt, showProblem } from "./notices.js";
import { loadAnswer, loadMap, loadPicture, queuedImages } from "./review-images.js";
import { drawAnswer, drawPicture, drawWaiting, labelKeys } from "./review-view.js";
import { defaultName, onRefresh, state } from "./state.js";

const CLASSIFIED = "(classified)"; // any other source is the name of an ensemble, for its queue

let chosenSource; // by the user
let source;
let images = [];
let position = 0; // past the last image when all have been seen
let opened; // a result on the Classify page that is about to be shown
let shown; // the image on screen, once it can be labelled
let saving = false;
let clearSearch;
const sentLabels = new Map(); // by ensemble; the search offers new ones from then on

export function setUpReview() {
  onRefresh(enter);
  showSender();
  document.addEventListener("review", ({ detail: image }) => {
    [opened, chosenSource] = [image, CLASSIFIED];
    location.hash = "#review";
  });
  document.addEventListener("keydown", onKey);
  clearSearch = setUpSearch({
    labels: () => [...new Set([...shown.labels, ...(sentLabels.get(shown.reply.ensemble) ?? [])])],
    onChoose: choose,
    onLeave: leaveSearch,
  });
  byId("source").onchange = ({ target }) => attempt(() => open((chosenSource = target.value)));
  byId("reload-source").onclick = () => attempt(() => open(source));
  byId("previous").onclick = () => go(position - 1);
  byId("next").onclick = () => go(position + 1);
  byId("show-map").onchange = () => go(position);
  byId("sender").onclick = () => askForSender().then(takeFocus);
}

function enter() {
  if (byId("review-page").hidden) return;
  const classified = answeredImages();
  const options = [
    option(CLASSIFIED, `On the Classify page (${classified.length})`),
    state.ensembles.map(({ name }) => option(name, `Review queue of ${name}`)),
  ];
  offer("source", options, chosenSource, classified.length && !state.session.review_queue ? CLASSIFIED : defaultName());
  const wanted = byId("source").value;
  // Coming back to a queue keeps the place in it, and the labels that can still be changed.
  if (wanted === source && source !== CLASSIFIED && images.length) takeFocus();
  else open(wanted).catch(showProblem);
}

async function open(wanted) {
  const current = opened ?? images[position];
  [source, opened, shown] = [wanted, null, null];
  const list = (images = source === CLASSIFIED ? answeredImages() : []);
  byId("queue-off").hidden = source === CLASSIFIED || state.session.review_queue > 0;
  if (!list.includes(current)) fill("last-label");
  if (source !== CLASSIFIED) {
    for (const id of ["reviewer", "steps", "nothing-to-review"]) byId(id).hidden = true;
    const queued = await queuedImages(source);
    if (images !== list) return; // another source has been opened meanwhile
    images = queued;
  }
  go(Math.max(0, images.indexOf(current)));
}

function go(index) {
  position = Math.max(0, Math.min(index, images.length));
  const image = images[position];
  const labelled = images.filter(({ given }) => given).length;
  shown = null;
  fill("position", `${image ? `${position + 1} of ${images.length}` : "End"} · ${labelled} labelled`);
  byId("steps").hidden = !images.length;
  byId("previous").disabled = position === 0;
  byId("next").disabled = byId("reviewer").hidden = !image;
  byId("nothing-to-review").hidden = Boolean(image);
  leaveSearch();
  if (image) attempt(() => show(image));
  else drawEnd(labelled);
}

function drawEnd(labelled) {
  const [title, text] = images.length
    ? ["That was the last image", `${labelled} of ${count(images.length, "image")} got a label. Go back to change one, or to see those that you skipped.`]
    : source !== CLASSIFIED && state.session.review_queue
      ? ["The queue is empty", "Images that need review will appear here as the server classifies them."]
      : ["There is nothing to review", "Classify some images, and press a picture there to open it here."];
  fill("nothing-to-review", element("h2", {}, title), element("p", {}, text));
}

async function show(image) {
  const isCurrent = () => images[position] === image;
  const extras = (each) => [loadPicture(each), ...(byId("show-map").checked ? [loadMap(each)] : [])];
  try {
    if (!image.labels) {
      drawWaiting(image, "Loading…");
      await loadAnswer(image);
      if (!isCurrent()) return;
    }
    shown = image;
    drawAnswer(image, choose);
    drawPicture(image);
    await Promise.all(extras(image).map((load) => load.then(() => isCurrent() && drawPicture(image))));
  } catch (error) {
    if (!isCurrent()) return;
    if (shown !== image) return drawWaiting(image, [error.message, " ", retryButton()]);
    if (!image.result.explanation) fill("legend", retryButton());
    throw error;
  }
  const next = isCurrent() && images[position + 1];
  // If fetching ahead fails, it is tried again and reported when the image's turn comes.
  if (next) loadAnswer(next).then(() => Promise.all(extras(next))).catch(() => {});
}

const retryButton = () => element("button", { onclick: () => go(position) }, "Try again");

function choose(label) {
  const image = shown;
  if (!image || saving) return;
  attempt(async () => {
    saving = true;
    byId("reviewer").ariaBusy = true;
    const given = await sendFeedback(image, label).finally(() => {
      saving = false;
      byId("reviewer").ariaBusy = false;
    });
    if (!given) return;
    image.given = given;
    const { ensemble } = image.reply;
    sentLabels.set(ensemble, new Set(sentLabels.get(ensemble)).add(given));
    const change = element("button.link", { onclick: singleClick(() => go(images.indexOf(image))) }, "Change");
    if (images.includes(image)) fill("last-label", `Kept ${image.name} as `, element("b", {}, given), ". ", change);
    go(images[position] === image ? position + 1 : position);
  });
}

const takeFocus = () => byId("reviewer").focus({ preventScroll: true });

function leaveSearch() {
  clearSearch();
  takeFocus();
}

function onKey(event) {
  const { key, target } = event;
  const isElsewhere = byId("review-page").hidden || document.querySelector("dialog[open]") || target.matches("select, [type=text]");
  if (isElsewhere || event.ctrlKey || event.metaKey || event.altKey) return;
  if (["Enter", " "].includes(key) && target.matches("button, a, input")) return; // they press it
  const label = shown && (key === "Enter" ? shown.result.label : labelKeys(shown).get(key));
  if (key === "ArrowLeft") go(position - 1);
  else if (key === "ArrowRight") go(position + 1);
  else if (key === " " && shown) byId("show-map").click();
  else if (label) {
    if (!event.repeat) choose(label); // a held key would label images that nobody has seen
  } else if (shown && /^\p{L}$/u.test(key)) return byId("other-label").focus(); // the letter lands in it
  else return;
  event.preventDefault();
}

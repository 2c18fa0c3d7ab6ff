// Draws one image on the Review page.

import { breakable, byId, element, fill, percent, singleClick } from "./dom.js";
import { hasMap, heatMap, legend, whyNoMap } from "./map.js";
import { referenceOf } from "./predict.js";
import { likeliest, tags, votes } from "./result.js";
import { pictureOf } from "./review-images.js";

const MAX_CHOICES = 5;

// By key. Where the labels are digits, any key but a label's own would invite mistakes.
export function labelKeys({ result, labels }) {
  if (labels.length && labels.every((label) => /^\d$/.test(label))) return new Map(labels.map((label) => [label, label]));
  return new Map(likeliest(result, MAX_CHOICES).map(([label], index) => [`${index + 1}`, label]));
}

export function drawWaiting(image, text) {
  fill("stage", element("p", {}, text));
  fill("answer", element("small", {}, image.name));
  for (const id of ["legend", "choices", "details"]) fill(id);
  byId("search").hidden = true;
}

export function drawAnswer(image, onChoose) {
  const { name, result, reply, given, queued } = image;
  const reasons = new Set([...result.review_reasons, ...(queued?.answer.review_reasons ?? [])]);
  fill(
    "answer",
    element("small", {}, `${name}, answered by ${referenceOf(reply)}`),
    element("div.row", {}, element("h2", {}, breakable(result.label)), tags(image)),
    reasons.size > 0 && element("ul.reasons", {}, [...reasons].map((reason) => element("li", {}, reason))),
  );
  const keys = new Map([...labelKeys(image)].map(([key, label]) => [label, key]));
  const choices = likeliest(result, MAX_CHOICES).map(([label, share]) =>
    element(
      "button.bar",
      { share, ariaPressed: label === given, onclick: singleClick(() => onChoose(label)) },
      element("kbd", {}, keys.get(label)),
      element("span", {}, breakable(label)),
      element("span", {}, percent(share)),
    ),
  );
  fill("choices", element("h3", {}, "Which label is right?"), choices);
  fill("details", votes(result));
  byId("search").hidden = false;
}

// The small preview stands in until the large picture has come. Both show the area of the map.
export function drawPicture(image) {
  const { preview, explanation } = image.result;
  const src = pictureOf(image) ?? preview;
  let picture = byId("stage").querySelector("img");
  if (picture?.src !== src) {
    picture = element("img", { src });
    const figure = element("figure", {}, picture);
    picture.onload = () => figure.style.setProperty("--ratio", picture.naturalWidth / picture.naturalHeight);
    fill("stage", figure);
  }
  picture.alt = image.name;
  picture.nextElementSibling?.remove();
  if (!byId("show-map").checked) return fill("legend");
  if (hasMap(explanation)) picture.after(heatMap(explanation.map));
  fill("legend", explanation ? [hasMap(explanation) && legend(), element("small", {}, whyNoMap(explanation))] : "Making the map…");
}

// Shows one image's result: as a card, and in the parts that the Review page shares.

import { breakable, element, percent } from "./dom.js";
import { hasMap, heatMap, whyNoMap } from "./map.js";
import { referenceOf } from "./predict.js";

const MAX_CLASSES = 4;
const cards = new WeakMap(); // by image

// The card is made again only when the image has gained a map or a label.
export function renderResult(image) {
  const { explanation } = image.result;
  const made = cards.get(image);
  if (made && made.explanation === explanation && made.given === image.given) return made.card;
  const card = image.result.error ? failure(image) : prediction(image);
  cards.set(image, { card, explanation, given: image.given });
  return card;
}

// As [label, probability]. The answer leads, even where a vote chose it over a likelier label.
export function likeliest(result, most) {
  const isAnswer = ([label]) => label === result.label;
  return Object.entries(result.probabilities)
    .sort((a, b) => isAnswer(b) - isAnswer(a) || b[1] - a[1])
    .slice(0, most);
}

export const tags = ({ result, given }) => [
  result.needs_review && element("span.tag.warn", { title: result.review_reasons.join(" ") }, result.unfamiliar ? "Unfamiliar" : "Needs review"),
  given && element("span.tag.good", {}, `Labelled ${given}`),
];

export function votes(result) {
  const groups = [...Map.groupBy(result.votes, (vote) => vote.label)].sort((a, b) => b[1].length - a[1].length);
  const lines = groups.map(([label, cast]) =>
    element(
      label === result.label ? "li" : "li.against",
      {},
      element("span.tally", {}, `${cast.length} of ${result.votes.length} for `, element("b", {}, breakable(label))),
      cast.map(({ member, confidence }) => element("span.vote", {}, `${member} ${percent(confidence, 0)}`)),
    ),
  );
  return element("ul.votes.whole", { ariaLabel: "Votes" }, lines);
}

const failure = ({ name, result: { error } }) =>
  element(
    "li.panel.result",
    {},
    element("div.prediction.whole", {}, element("span.tag.bad", {}, error.code.replaceAll("_", " ")), element("h3", {}, name), element("p", {}, error.message)),
  );

function prediction(image) {
  const { name, result, reply } = image;
  const open = () => document.dispatchEvent(new CustomEvent("review", { detail: image }));
  const bars = likeliest(result, MAX_CLASSES).map(([label, share]) =>
    element("div.bar", { share }, element("span", {}, breakable(label)), element("span", {}, percent(share))),
  );
  return element(
    "li.panel.result",
    {},
    element(
      "button.picture",
      { onclick: open, ariaLabel: `Enlarge and review ${name}`, title: "Enlarge and review" },
      element("img", { src: result.preview, alt: "" }),
      hasMap(result.explanation) && heatMap(result.explanation.map),
    ),
    element("div.prediction", {}, element("small", {}, name), element("h3", {}, breakable(result.label)), tags(image)),
    element("div.bars.whole", {}, bars),
    votes(result),
    element("div.whole", {}, footnotes(result, reply)),
  );
}

function footnotes(result, reply) {
  const { entropy, disagreement } = result.uncertainty;
  const set = result.prediction_set;
  const { total, inference } = reply.timing_ms;
  const each = (ms) => (ms / reply.predictions.length).toFixed(ms < 10 * reply.predictions.length ? 1 : 0);
  return [
    `Entropy ${entropy.toFixed(2)} (0 is certain), ${disagreement.toFixed(2)} from disagreement`,
    `${referenceOf(reply)}: ${each(total)} ms an image, ${each(inference)} in the members`,
    set?.length > 1 && `Could be ${[...set.slice(0, 4), ...(set.length > 4 ? [`${set.length - 4} more`] : [])].join(" or ")}`,
    set?.length === 0 && "Less sure than on most check images",
    result.stopped_early && "Stopped early",
    result.explanation && whyNoMap(result.explanation),
  ]
    .filter(Boolean)
    .map((line) => element("small", {}, line));
}

// Shows one image's result.

import { element, percent, table } from "./dom.js";

const MAX_CLASSES = 4;

export function renderResult({ name, result, reply }) {
  if (result.error) {
    return element(
      "li.panel.result",
      {},
      element(
        "div.prediction.whole",
        {},
        element("span.tag.bad", {}, result.error.code.replaceAll("_", " ")),
        element("h3", {}, name),
        element("p", {}, result.error.message),
      ),
    );
  }
  const isWinner = ([label]) => label === result.label;
  const likeliest = Object.entries(result.probabilities)
    .sort((a, b) => b[1] - a[1] || isWinner(b) - isWinner(a))
    .slice(0, MAX_CLASSES);
  const bars = likeliest.flatMap(([label, share]) => [
    element("span.bar", { share, title: label }, label),
    element("span", {}, percent(share)),
  ]);
  return element(
    "li.panel.result",
    {},
    element(
      "figure",
      {},
      element("img", { src: result.preview, alt: `${name}, as the members saw it` }),
      result.explanation?.map && heatMap(result.explanation.map),
      result.needs_review && element("figcaption.tag.warn", { title: result.review_reasons.join(" ") }, result.unfamiliar ? "Unfamiliar" : "Needs review"),
    ),
    element(
      "div.prediction",
      {},
      element("small", {}, name),
      element("h3", {}, result.label),
      element("div.bars", {}, bars),
    ),
    votes(result, likeliest.map(([label]) => label)),
    element("div.whole", {}, footnotes(result, reply)),
  );
}

function votes(result, likeliest) {
  const labels = [...new Set([...likeliest, ...result.votes.map((vote) => vote.label)])];
  const rows = result.votes.map(({ member, label, confidence }) => {
    const side = label === result.label ? "td.for" : "td.against";
    const cells = labels.map((column) =>
      column === label ? element(side, { share: confidence }, percent(confidence, 0)) : element("td"),
    );
    return element("tr", {}, element("th", { scope: "row", title: member }, member), cells);
  });
  return table("table.votes", ["Votes", ...labels], rows);
}

function footnotes(result, reply) {
  const { entropy, disagreement } = result.uncertainty;
  const set = result.prediction_set;
  const { total, inference } = reply.timing_ms;
  const each = (ms) => (ms / reply.predictions.length).toFixed(ms < 10 * reply.predictions.length ? 1 : 0);
  return [
    `Entropy ${entropy.toFixed(2)}, of which ${disagreement.toFixed(2)} is disagreement`,
    `${each(total)} ms an image, ${each(inference)} of them in the members`,
    set?.length > 1 && `Could be ${[...set.slice(0, 4), ...(set.length > 4 ? [`${set.length - 4} more`] : [])].join(" or ")}`,
    set?.length === 0 && "Less sure than on most check images",
    result.stopped_early && "Stopped early",
    result.explanation?.note && `No map from ${result.explanation.note}`,
  ]
    .filter(Boolean)
    .map((line) => element("small", {}, line));
}

// A pixel for each cell, which the browser stretches smoothly. What counted stays bright.
function heatMap(rows) {
  const canvas = element("canvas", { width: rows[0].length, height: rows.length, role: "img", ariaLabel: "Where the members saw the label" });
  const levels = rows.flat().flatMap((level) => (level > 0.5 ? [255, 190, 40, 170 * (level - 0.5)] : [12, 14, 48, 380 * (0.5 - level)]));
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(levels), canvas.width), 0, 0);
  return canvas;
}

// One image's answer.

import { element, percent, table } from "./dom.js";

const MOST_CLASSES = 4;

export function card({ name, answer, reply }) {
  if (answer.error) {
    return element(
      "li.panel.result",
      {},
      element(
        "div.verdict.whole",
        {},
        element("span.tag.bad", {}, answer.error.code.replaceAll("_", " ")),
        element("h3", {}, name),
        element("p", {}, answer.error.message),
      ),
    );
  }
  const isWinner = ([label]) => label === answer.label;
  const likeliest = Object.entries(answer.probabilities)
    .sort((a, b) => b[1] - a[1] || isWinner(b) - isWinner(a))
    .slice(0, MOST_CLASSES);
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
      element("img", { src: answer.preview, alt: `${name}, as the members saw it` }),
      answer.explanation?.map && heatMap(answer.explanation.map),
      answer.needs_review && element("figcaption.tag.warn", {}, "Needs review"),
    ),
    element(
      "div.verdict",
      {},
      element("small", {}, name),
      element("h3", {}, answer.label),
      element("div.bars", {}, bars),
    ),
    votes(answer, likeliest.map(([label]) => label)),
    element("div.whole", {}, footnotes(answer, reply)),
  );
}

function votes(answer, likeliest) {
  const labels = [...new Set([...likeliest, ...answer.votes.map((vote) => vote.label)])];
  const rows = answer.votes.map(({ member, label, confidence }) => {
    const side = label === answer.label ? "td.for" : "td.against";
    const cells = labels.map((column) =>
      column === label ? element(side, { share: confidence }, percent(confidence, 0)) : element("td"),
    );
    return element("tr", {}, element("th", { scope: "row", title: member }, member), cells);
  });
  return table("table.votes", ["Votes", ...labels], rows);
}

function footnotes(answer, reply) {
  const { entropy, disagreement } = answer.uncertainty;
  const set = answer.prediction_set;
  const { total, inference } = reply.timing_ms;
  const each = (ms) => (ms / reply.predictions.length).toFixed(ms < 10 * reply.predictions.length ? 1 : 0);
  return [
    `Entropy ${entropy.toFixed(2)}, of which ${disagreement.toFixed(2)} is disagreement`,
    `${each(total)} ms an image, ${each(inference)} of them in the members`,
    set?.length > 1 && `Could be ${[...set.slice(0, 4), ...(set.length > 4 ? [`${set.length - 4} more`] : [])].join(" or ")}`,
    set?.length === 0 && "Less sure than on most check images",
    answer.stopped_early && "Stopped early",
    answer.explanation?.note && `No map from ${answer.explanation.note}`,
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

// Says whether a version's recent images are still like those that it was measured on.

import { breakable, count, element, percent, row, table, withCode } from "./dom.js";

const MAX_LABELS = 12;
const share = (value) => percent(value, 0);
const digits = (number) => (value) => value.toFixed(number);
const SIGNALS = {
  unfamiliar_rate: ["Unfamiliar images", "Unlike any of the training images.", share],
  feature_shift: ["Change in content", "Of all the images together. 0 is none.", digits(2)],
  brightness: ["Brightness", "From 0 for black to 255 for white.", digits(0)],
  colour: ["Strength of colour", "0 for grey images.", digits(0)],
  sharpness: ["Sharpness", "Blurred images have less.", digits(1)],
  review_rate: ["Unsure answers", "With a confidence below 95%.", share],
  confidence: ["Mean confidence", "The probability of the answer.", share],
  label_shift: ["Change in the label mix", "It raises no alarm by itself.", share],
};

export function renderDrift({ ensemble, version, drifted, reasons, images, signals, labels }) {
  const [tag, verdict] = drifted === null ? ["span.tag", "Cannot tell yet"] : drifted ? ["span.tag.bad", "The images have changed"] : ["span.tag.good", "No change seen"];
  return [
    element("div.row.spread", {}, element("h2", {}, "Drift"), element(tag, {}, verdict)),
    element("p", {}, `Are the images that ${ensemble}@${version} gets now like those that it was measured on? `, images ? `This goes by the latest ${count(images, "image")}.` : "It has had none since it was loaded."),
    reasons.length > 0 && element("ul.reasons", {}, reasons.map((reason) => element("li", {}, withCode(reason)))),
    drifted && element("p", {}, "Its answers may be less accurate than was measured. Check the camera or the source; if the change is here to stay, label some recent images and train again."),
    images > 0 && [table("table.figures", ["Signal", "Now", "Expected", "Alarm"], Object.entries(signals).map(signalRow)), labelMix(labels)],
  ];
}

function signalRow([name, { recent, expected, limit, drifted }]) {
  const [title, meaning, format] = SIGNALS[name] ?? [name, "", digits(2)];
  const cells = [recent, expected, limit].map((value) => (value === null ? "–" : format(value)));
  if (limit !== null) cells[2] = `${limit < expected ? "<" : ">"} ${cells[2]}`;
  return row(drifted ? "tr.drifted" : "tr", [title, element("small", {}, meaning)], cells);
}

function labelMix(labels) {
  const size = ([, { recent, expected }]) => Math.max(recent, expected ?? 0);
  const all = Object.entries(labels).sort((a, b) => size(b) - size(a));
  const rows = all.slice(0, MAX_LABELS).map(([label, { recent, expected }]) =>
    row("tr", element("div.bar", { share: recent }, element("span", {}, breakable(label))), [share(recent), expected === null ? "–" : share(expected)]),
  );
  return [
    table("table.figures.mix", ["Share of the answers", "Now", "Expected"], rows),
    all.length > MAX_LABELS && element("small", {}, `And ${count(all.length - MAX_LABELS, "rarer label")}.`),
  ];
}

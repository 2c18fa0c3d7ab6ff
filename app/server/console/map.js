// The activation map that is drawn over a picture, and its legend.

import { element } from "./dom.js";

// What counted for the answer is tinted amber, and what did not is darkened.
const colour = (level) => (level > 0.5 ? [255, 190, 40, 170 * (level - 0.5)] : [12, 14, 48, 380 * (0.5 - level)]);

// A pixel for each cell, which the browser stretches smoothly.
export function heatMap(rows, ariaLabel = "Where the members saw the label") {
  const canvas = element("canvas", { width: rows[0].length, height: rows.length, role: "img", ariaLabel });
  const pixels = Uint8ClampedArray.from(rows.flat().flatMap(colour));
  canvas.getContext("2d").putImageData(new ImageData(pixels, canvas.width), 0, 0);
  return canvas;
}

export function legend() {
  const levels = Array.from({ length: 21 }, (_, step) => step / 20);
  return ["Counted least", heatMap([levels], "From dark to amber"), "most"];
}

// An even map, such as a small network's single cell, would only darken the whole picture.
export const hasMap = (explanation) => new Set(explanation?.map?.flat()).size > 1;

export function whyNoMap(explanation) {
  const { map, note, problem } = explanation;
  if (map && !hasMap(explanation)) return "No map: no part counted more than another";
  return note ? `No map from ${note}` : problem && `No map: ${problem}`;
}

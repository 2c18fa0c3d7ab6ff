// The server writes the CSV. It keeps no results, so they are sent back to it, a part at a time.

import { call } from "./api.js";
import { element } from "./dom.js";
import { referenceOf } from "./predict.js";
import { findVersion, labelsOf, nameOf } from "./state.js";

const PART_ROWS = 100;
const PART_CHARACTERS = 500_000;
const UNANSWERED = { error: { code: "not_answered", message: "It had not been classified when this file was saved." } };

export async function downloadCsv(chosen, images) {
  const labels = await columnLabels(chosen, images);
  // An alias can move between two requests, so each row names the version that gave it.
  const rows = images.map(({ name, reply, result = UNANSWERED }) => ({
    ensemble: reply ? referenceOf(reply) : chosen,
    precision: reply?.runtime.precision ?? "",
    result: { ...result, filename: name, preview: null, explanation: null },
  }));
  const parts = ["\ufeff"]; // this mark tells Excel that the file is UTF-8
  while (rows.length) {
    const { ensemble, precision } = rows[0];
    const predictions = [];
    const isSame = () => rows[0]?.ensemble === ensemble && rows[0].precision === precision;
    for (let size = 0; isSame() && predictions.length < PART_ROWS && size < PART_CHARACTERS; ) {
      size += JSON.stringify(rows[0].result).length;
      predictions.push(rows.shift().result);
    }
    const body = { ensemble, precision, labels, predictions, header: parts.length === 1 };
    parts.push(await call("POST", "console/predictions.csv", { body, read: "text" }));
  }
  const href = URL.createObjectURL(new Blob(parts, { type: "text/csv" }));
  element("a", { href, download: "predictions.csv" }).click();
  URL.revokeObjectURL(href);
}

// In the versions' own order, as `polyvote predict --csv` has them, whatever the order of the rows.
async function columnLabels(chosen, images) {
  const numbers = new Set([findVersion(chosen)?.version, ...images.map(({ reply }) => reply?.version)].filter(Boolean));
  const own = await Promise.all([...numbers].sort((a, b) => a - b).map((number) => labelsOf(nameOf(chosen), number)));
  const seen = new Set(images.flatMap(({ result }) => Object.keys(result?.probabilities ?? {})));
  return [...new Set([...own.flat(), ...[...seen].sort()])];
}

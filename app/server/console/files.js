// Files that come in by a drop, and the CSV that goes out.

import { CSV_PATH, call } from "./api.js";
import { element } from "./dom.js";

const CSV_PART_ROWS = 100;
const CSV_PART_CHARACTERS = 500_000;

const isHidden = (path) => path.split("/").some((part) => /^(\.|__MACOSX$|Thumbs\.db$|desktop\.ini$)/i.test(part));

const tidy = (found) =>
  found
    .filter(({ name }) => !isHidden(name))
    .sort((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }));

export const chosenFiles = (files) =>
  tidy([...files].map((file) => ({ name: file.webkitRelativePath || file.name, file })));

export async function droppedFiles(transfer) {
  // The items are gone once the event has been handled, so they are all read first.
  const entries = [...transfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (!entries.length) return chosenFiles(transfer.files);
  return tidy((await Promise.all(entries.map(walk))).flat());
}

async function walk(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [{ name: entry.fullPath.slice(1), file }];
  }
  const reader = entry.createReader();
  const found = [];
  for (;;) {
    const some = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!some.length) return found.flat();
    found.push(...(await Promise.all(some.map(walk))));
  }
}

// The server writes the CSV. It keeps no results, so they are sent back to it, a part at a time.
export async function downloadCsv(chosen, images) {
  // An alias can move between two requests, so each row names the version that gave it.
  const sources = images.map(({ reply }) => ({
    ensemble: reply ? `${reply.ensemble}@${reply.version}` : chosen,
    precision: reply?.runtime.precision ?? "",
  }));
  const results = images.map(({ name, result }) => ({ ...result, filename: name, preview: null, explanation: null }));
  const labels = [...new Set(results.flatMap((result) => Object.keys(result.probabilities ?? {})))];
  const parts = ["\ufeff"]; // this mark tells Excel that the file is UTF-8
  do {
    const predictions = [];
    const source = sources[0] ?? { ensemble: chosen, precision: "" };
    const isSame = () => JSON.stringify(sources[0]) === JSON.stringify(source);
    for (let size = 0; isSame() && predictions.length < CSV_PART_ROWS && size < CSV_PART_CHARACTERS; ) {
      size += JSON.stringify(results[0]).length;
      predictions.push(results.shift());
      sources.shift();
    }
    parts.push(await call("POST", CSV_PATH, { ...source, labels, predictions, header: parts.length === 1 }));
  } while (results.length);
  const href = URL.createObjectURL(new Blob(parts, { type: "text/csv" }));
  element("a", { href, download: "predictions.csv" }).click();
  URL.revokeObjectURL(href);
}

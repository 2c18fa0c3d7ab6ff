// Files that come in by a drop, and the CSV that goes out.

import { element } from "./dom.js";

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

function cell(value) {
  if (typeof value !== "string") return value ?? "";
  // A leading apostrophe keeps a spreadsheet from running the cell as a formula.
  const safe = /^(\s*[=+\-@]|[\t\r\n])/.test(value) ? `'${value}` : value;
  return `"${safe.replaceAll('"', '""')}"`;
}

export function downloadCsv(results) {
  const labels = [...new Set(results.flatMap(({ answer }) => Object.keys(answer.probabilities ?? {})))];
  const header = ["filename", "ensemble", "label", "confidence", "agreement", "entropy", "needs_review", "prediction_set", "error"];
  const rows = results.map(({ name, answer, reply }) => [
    name,
    reply && `${reply.ensemble}@${reply.version}`,
    answer.label,
    answer.confidence,
    answer.agreement,
    answer.uncertainty?.entropy,
    answer.error ? null : answer.needs_review ? "yes" : "no",
    answer.prediction_set?.join(" | "),
    answer.error && `${answer.error.code}: ${answer.error.message}`,
    ...labels.map((label) => (Object.hasOwn(answer.probabilities ?? {}, label) ? answer.probabilities[label] : null)),
  ]);
  const lines = [[...header, ...labels.map((label) => `p(${label})`)], ...rows].map((row) => `${row.map(cell).join(",")}\r\n`);
  // The mark at the start tells Excel that this is UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  element("a", { href, download: "predictions.csv" }).click();
  URL.revokeObjectURL(href);
}

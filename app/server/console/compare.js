// Two versions side by side, and the paired comparisons that `evaluate --against` has recorded.

import { ask } from "./dialogs.js";
import { count, element, fill, percent, row, table } from "./dom.js";
import { describeVersion, findEnsemble } from "./state.js";

const MAX_LABELS = 12;
export const VERDICTS = { better: "Clearly better than", worse: "Clearly worse than", unclear: "Not clearly different from" };

export const describePair = (name, { version, against, images, gained, lost, p_value, verdict }) =>
  `${name}@${version} is ${VERDICTS[verdict].toLowerCase()} ${against}. On the same ${count(images, "image")}, it alone got ${gained} right, ` +
  `and ${against} alone got ${lost} (p = ${Number(p_value.toPrecision(2))}).`;

export const accuracy = (found) =>
  found
    ? [percent(found.accuracy), " ", element("small", {}, found.accuracy_interval.map((end) => percent(end)).join(" to "))]
    : element("small", {}, "not measured");

// Names such as m1 recur in every version, so members are told apart by all else that describes them.
const identity = ({ name, ...member }) => JSON.stringify(member);

function members(version, other) {
  const theirs = new Set(other.members.map(identity));
  const [shared, own] = [true, false].map((wanted) => version.members.filter((member) => theirs.has(identity(member)) === wanted));
  const names = (some) => some.map(({ name }) => name).join(", ");
  return [
    shared.length > 0 && element("div", {}, element("small", {}, "In both: "), names(shared)),
    own.length > 0 && element("div", {}, element("span.tag", {}, "Only here"), " ", names(own)),
  ];
}

function labels(version, other) {
  if (version.labels.length <= MAX_LABELS) return version.labels.join(", ");
  const own = [...new Set(version.labels).difference(new Set(other.labels))];
  const listed = `${own.slice(0, MAX_LABELS).join(", ")}${own.length > MAX_LABELS ? " and more" : ""}`;
  return `${count(version.labels.length, "label")}${own.length ? `; only here: ${listed}` : ""}`;
}

const FACTS = {
  "Cross-validated accuracy": (version) => accuracy(version.metrics.cross_validation),
  "With look-alikes apart": (version) => accuracy(version.metrics.look_alikes_apart),
  "Check accuracy": (version) => accuracy(version.metrics.check),
  "Check log loss": (version) => version.metrics.check?.log_loss.toFixed(3),
  "Check images": (version) => version.metrics.check?.images,
  "Test accuracy": (version) => accuracy(version.metrics.test),
  "Members alone": (version) => version.metrics.check?.members.map((member) => percent(member.accuracy)).join(", "),
  Members: members,
  Networks: (version) =>
    [...new Set(version.members.map((m) => `${m.architecture ?? "imported"} at ${m.preprocessing.width} px`))].join(", "),
  Labels: labels,
  Fusion: (version) => `${version.fusion.rule}, in ${version.mode} mode`,
  "Operating point": ({ operating_point: point }) => point && `for ${point.label}`,
  Recipe: ({ training }) => training && `${training.recipe}, ${Math.round(training.seconds)} s`,
  int8: ({ variants: { int8 } }) => (int8 ? (int8.probes ? "matches float32" : "failed its check against float32") : "not built"),
};

// Takes two NAME@VERSION, and resolves when the dialog has been closed.
export async function compare(references) {
  const [one, other] = await Promise.all(references.map((reference) => describeVersion(...reference.split("@"))));
  const rows = Object.entries(FACTS).map(([fact, describe]) => {
    const line = row("tr", fact, [describe(one, other), describe(other, one)]);
    const [left, right] = [...line.querySelectorAll("td")].map((cell) => cell.textContent);
    line.classList.toggle("differs", left !== right || line.querySelector(".tag") !== null);
    return [left, right].some((text) => text && text !== "not measured") && line;
  });
  const pair = findEnsemble(other.name).comparisons.find(({ version, against }) => version === other.version && against === references[0]);
  const sameData = one.training && one.training.data_fingerprint === other.training?.data_fingerprint;
  const command = element("code", {}, `polyvote evaluate ${references[1]} DATA --against ${references[0]}`);
  fill(
    "comparison",
    element("p.note", {}, pair ? describePair(other.name, pair) : ["To compare them on the same images, run ", command, "."]),
    !sameData && element("p", {}, "The figures below may have been measured on different images."),
    table("table.compared", ["", ...references], rows),
  );
  await ask("compare-dialog");
}

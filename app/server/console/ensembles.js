// The page on which an ensemble's versions are browsed, compared, promoted and watched.

import { call } from "./api.js";
import { VERDICTS, accuracy, compare, describePair } from "./compare.js";
import { byId, count, dateTime, element, fill, offer, option, singleClick } from "./dom.js";
import { renderDrift } from "./drift.js";
import { promote, rollBack, setUpMoves, startShadow, stopShadow } from "./moves.js";
import { attempt } from "./notices.js";
import { renderShadow } from "./shadow.js";
import { defaultName, findEnsemble, findVersion, onRefresh, pinnedReference, state } from "./state.js";

const MAX_MOVES = 8; // older ones are folded away

let ticked; // the first of two versions to compare, which may belong to another ensemble
let drawn; // the ensemble on the page; reports that were fetched for another are dropped

export function setUpEnsembles() {
  setUpMoves();
  onRefresh(draw);
  byId("shown-ensemble").onchange = draw;
  byId("drift-alarm").onclick = () => byId("drift").scrollIntoView();
}

function draw() {
  if (byId("ensembles-page").hidden) return;
  offer("shown-ensemble", state.ensembles.map(({ name }) => option(name)), byId("shown-ensemble").value, defaultName());
  if (ticked && !findVersion(ticked)) ticked = null;
  const ensemble = findEnsemble(byId("shown-ensemble").value);
  if (drawn?.name !== ensemble.name) {
    for (const [id, title] of [["drift", "Drift"], ["shadow", "Shadow"]]) fill(id, element("h2", {}, title));
    byId("drift-alarm").hidden = true;
  }
  drawn = ensemble;
  drawVersions(ensemble);
  drawHistory(ensemble);
  drawDrift(ensemble);
  drawShadow(ensemble);
}

function moveButton(words, ariaLabel, move) {
  const run = async () => {
    await move();
    byId("versions-title").focus({ preventScroll: true }); // the button has gone with the old state
  };
  return element("button", { ariaLabel, onclick: singleClick(() => attempt(run)) }, words);
}

function drawVersions(ensemble) {
  const { name, versions, rollback_version: earlier } = ensemble;
  const pinned = pinnedReference(name);
  fill(
    "versions",
    element(
      "div.row.spread.heading",
      {},
      element("h2", { id: "versions-title", tabIndex: -1 }, `Versions of ${name}`),
      earlier && moveButton(`Roll back to @${earlier}`, null, () => rollBack(ensemble)),
    ),
    pinned &&
      element("p.note", {}, "This server was started with ", element("code", {}, `--ensemble ${pinned}`), ", so requests that name no ensemble use that, whichever version is live."),
    element("p", {}, "Promote makes a version live. Tick two to compare them."),
    element("ul.versions", {}, versions.toReversed().map((version) => versionRow(ensemble, version))),
  );
}

function versionRow(ensemble, { version, aliases, metrics: { check }, members, classes, fusion, mode, load, created_at }) {
  const { name, comparisons } = ensemble;
  const reference = `${name}@${version}`;
  const box = element("input", { type: "checkbox", checked: ticked === reference, ariaLabel: `Compare ${reference}` });
  box.onchange = () => attempt(() => tick(box.checked && reference));
  const isLive = aliases.includes("live");
  const facts = [
    count(members, "member"),
    `${classes.toLocaleString()} classes`,
    `${fusion}, ${mode} mode`,
    check && `log loss ${check.log_loss.toFixed(3)}`,
    load.runtime ? `${load.runtime.precision} on ${load.runtime.device}` : load.state,
    dateTime(created_at),
  ];
  const pairs = comparisons
    .filter((pair) => pair.version === version)
    .map((pair) =>
      element(`small.${pair.verdict}`, { title: describePair(name, pair) }, `${VERDICTS[pair.verdict]} ${pair.against}: gained ${pair.gained} and lost ${pair.lost} of ${count(pair.images, "image")}`),
    );
  return element(
    "li",
    {},
    element(
      "div.row",
      {},
      element("label", {}, box, element("b", {}, `@${version}`)),
      aliases.map((alias) => element(alias === "live" ? "span.tag.good" : "span.tag", {}, alias)),
      check && element("span", {}, element("small", {}, "Check accuracy "), accuracy(check)),
    ),
    element(
      "div.row.actions",
      {},
      !isLive && !aliases.includes("shadow") && moveButton("Shadow", `Shadow with ${reference}`, () => startShadow(ensemble, version)),
      !isLive && moveButton("Promote", `Promote ${reference}`, () => promote(ensemble, version)),
    ),
    element(
      "div.facts",
      {},
      element("small", {}, facts.filter(Boolean).join(" · ")),
      load.error && element("small.error", {}, `It failed to load: ${load.error.message}`),
      pairs,
    ),
  );
}

async function tick(reference) {
  const first = ticked;
  ticked = first ? null : reference;
  if (!first || !reference) return;
  try {
    await compare([first, reference]);
  } finally {
    for (const box of byId("versions").querySelectorAll("input")) box.checked = false;
  }
}

function drawHistory({ history }) {
  const moves = history.toReversed().map(({ alias, version, rollback, moved_at }) =>
    element("li.row.spread", {}, element("span", {}, `${alias} ${rollback ? "rolled back" : "moved"} to @${version}`), element("small", {}, dateTime(moved_at))),
  );
  const older = moves.splice(MAX_MOVES);
  fill(
    "history",
    element("h2", {}, "History"),
    element("ul", {}, moves),
    older.length > 0 && element("details", {}, element("summary", {}, count(older.length, "earlier move")), element("ul", {}, older)),
  );
}

// A report that cannot be fetched says so in its own panel, and harms no other.
const fetchReport = (path, render) =>
  call("GET", path).then(
    (report) => ({ report, nodes: render(report) }),
    (error) => ({ nodes: element("p.error", {}, error.message) }),
  );

async function drawDrift(ensemble) {
  // A pinned server's traffic goes to the version that it is pinned to.
  const pinned = pinnedReference(ensemble.name);
  const version = pinned && findVersion(pinned)?.version;
  const { report, nodes } = await fetchReport(`ensembles/${ensemble.name}/drift${version ? `?version=${version}` : ""}`, renderDrift);
  if (drawn !== ensemble) return;
  fill("drift", !report && element("h2", {}, "Drift"), nodes);
  byId("drift-alarm").hidden = !report?.drifted;
}

async function drawShadow(ensemble) {
  const { live, shadow } = ensemble.aliases;
  const idle = shadow
    ? "The shadow is the live version itself, so there is nothing to compare."
    : "Press Shadow beside a version to try it on a share of the live traffic. Callers never see its answers.";
  const { nodes } = shadow && shadow !== live ? await fetchReport(`ensembles/${ensemble.name}/shadow`, renderShadow) : { nodes: element("p", {}, idle) };
  if (drawn !== ensemble) return;
  const stop = shadow && moveButton("Stop the shadow", null, () => stopShadow(ensemble));
  fill("shadow", element("div.row.spread", {}, element("h2", {}, "Shadow"), stop), nodes);
}

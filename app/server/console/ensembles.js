// The page on which versions are browsed, compared, promoted and rolled back.

import { call } from "./api.js";
import { attempt, byId, count, element, percent, table } from "./dom.js";

let picked = []; // at most two paths of versions, to compare
let moving = false;

const accuracy = (found) =>
  found
    ? [percent(found.accuracy), " ", element("small", {}, found.accuracy_interval.map((end) => percent(end)).join(" to "))]
    : element("small", {}, "not measured");

const day = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

function state({ state, runtime, error }) {
  if (error) return element("span.tag.bad", { title: error.message }, `failed: ${error.code}`);
  return runtime ? `${runtime.precision} on ${runtime.device}` : element("small", {}, state);
}

export async function showEnsembles(ensembles, reload) {
  const known = ensembles.flatMap(({ name, versions }) => versions.map(({ version }) => pathOf(name, version)));
  picked = picked.filter((path) => known.includes(path));
  byId("listing").replaceChildren(...ensembles.map((ensemble) => panel(ensemble, reload)));
  await compare();
}

const pathOf = (name, version) => `ensembles/${name}/versions/${version}`;

function panel({ name, aliases, versions, history }, reload) {
  const title = `title-${name}`;
  const seen = { expected_version: aliases.live ?? 0 }; // someone else may move it while this page is open
  const mover = (words, ariaLabel, ...request) => {
    const move = async () => {
      moving = true;
      byId("moved").textContent = "Loading the version; the old one answers meanwhile…";
      try {
        const moved = await call(...request);
        await reload();
        byId("moved").textContent = `${name}@${moved.version} is now live.`;
        byId(title).focus();
      } catch (error) {
        byId("moved").textContent = "";
        if (error.status === 409) await reload();
        throw error;
      } finally {
        moving = false;
      }
    };
    const onclick = ({ detail: clicks }) => {
      if (clicks > 1) return; // by a double click's second, another button may be under the pointer
      attempt(() => {
        if (moving) throw new Error("Another version is still loading. Wait for it, and then try again.");
        return move();
      });
    };
    return element("button", { onclick, ariaLabel }, words);
  };
  const rows = versions.toReversed().map((each) => {
    const path = pathOf(name, each.version);
    const box = element("input", { type: "checkbox", value: path, ariaLabel: `Compare ${name}@${each.version}` });
    box.onchange = () => {
      picked = box.checked ? [...picked.slice(-1), path] : picked.filter((other) => other !== path);
      attempt(compare);
    };
    const cells = [
      each.aliases.map((alias) => element("span.tag", {}, alias)),
      accuracy(each.metrics.check),
      each.metrics.check?.log_loss.toFixed(3),
      each.members,
      each.classes,
      state(each.load),
      day(each.created_at),
      each.version !== aliases.live &&
        mover("Promote", `Promote ${name}@${each.version}`, "PUT", `ensembles/${name}/aliases/live`, { version: each.version, ...seen }),
    ];
    const head = element("th", { scope: "row" }, element("label", {}, box, `@${each.version}`));
    return element("tr", {}, head, cells.map((cell) => element("td", {}, cell)));
  });
  const hasMoved = history.filter((move) => move.alias === "live").length > 1;
  return element(
    "section.panel",
    {},
    element(
      "div.row.spread",
      {},
      element("h2", { id: title, tabIndex: -1 }, name),
      hasMoved && mover("Roll back", `Roll back ${name}`, "POST", `ensembles/${name}/rollback`, seen),
    ),
    table("table", ["Version", "Aliases", "Check accuracy", "Log loss", "Members", "Classes", "State", "Made", ""], rows),
  );
}

const FACTS = {
  "Cross-validated accuracy": (version) => accuracy(version.metrics.cross_validation),
  "With look-alikes apart": (version) => accuracy(version.metrics.look_alikes_apart),
  "Check accuracy": (version) => accuracy(version.metrics.check),
  "Check log loss": (version) => version.metrics.check?.log_loss.toFixed(3),
  "Check images": (version) => version.metrics.check?.images,
  "Test accuracy": (version) => accuracy(version.metrics.test),
  "Members alone": (version) => version.metrics.check?.members.map((member) => percent(member.accuracy)).join(", "),
  Members: (version) => count(version.members.length, "member"),
  Networks: ({ members }) =>
    [...new Set(members.map((m) => `${m.architecture ?? "imported"} at ${m.preprocessing.width} px`))].join(", "),
  Labels: ({ labels }) => (labels.length > 12 ? count(labels.length, "label") : labels.join(", ")),
  Fusion: (version) => `${version.fusion.rule}, in ${version.mode} mode`,
  Recipe: ({ training }) => training && `${training.recipe}, ${Math.round(training.seconds)} s`,
  int8: ({ variants: { int8 } }) => (int8 ? (int8.probes ? "matches float32" : "failed its check against float32") : "not built"),
};

async function compare() {
  for (const box of byId("listing").querySelectorAll("input")) box.checked = picked.includes(box.value);
  const asked = picked;
  if (asked.length < 2) {
    byId("comparison").replaceChildren(element("p", {}, "Tick two versions to compare them."));
    return;
  }
  const versions = await Promise.all(asked.map((path) => call("GET", path)));
  if (asked !== picked) return;
  const rows = Object.entries(FACTS).map(([fact, describe]) => {
    const cells = versions.map((version) => element("td", {}, describe(version)));
    const differs = cells[0].textContent !== cells[1].textContent;
    return element(differs ? "tr.differs" : "tr", {}, element("th", { scope: "row" }, fact), cells);
  });
  const [one, other] = versions.map((version) => version.training?.data_fingerprint);
  byId("comparison").replaceChildren(
    element(
      "section.panel",
      {},
      element("h2", {}, "Side by side"),
      (!one || one !== other) && element("p", {}, "These may have been measured on different images."),
      table("table.compared", ["", ...versions.map(({ name, version }) => `${name}@${version}`)], rows),
    ),
  );
}

// The choice of ensemble, fusion rule and mode on the Classify page.

import { byId, element, offer, option } from "./dom.js";
import { findVersion, onRefresh, state } from "./state.js";

// What the user chose. Until then each follows the server's default, or the version's own.
const chosen = {};

export function setUpChoice(onChange) {
  onRefresh(draw);
  for (const id of ["ensemble", "rule", "mode"]) {
    byId(id).onchange = () => {
      if (id === "ensemble") chosen.rule = chosen.mode = undefined;
      chosen[id] = byId(id).value;
      draw();
      onChange();
    };
  }
}

// The version's own rule and mode are left out: a shadow version skips requests that name either.
export function chosenOptions() {
  const [ensemble, fusion, mode] = ["ensemble", "rule", "mode"].map((id) => byId(id).value);
  const own = findVersion(ensemble);
  return fusion === own?.fusion && mode === own.mode ? { ensemble } : { ensemble, fusion, mode };
}

function draw() {
  // An alias is sent as it is, so that the server follows it wherever it is moved.
  const groups = state.ensembles.map(({ name, aliases, versions }) =>
    element(
      "optgroup",
      { label: name },
      Object.entries(aliases).map(([alias, version]) => option(`${name}@${alias}`, `${name}@${alias} (version ${version})`)),
      versions.toReversed().map(({ version }) => option(`${name}@${version}`)),
    ),
  );
  offer("ensemble", groups, chosen.ensemble, state.session.default_ensemble, `${state.ensembles[0]?.name}@live`);
  const version = findVersion(byId("ensemble").value);
  if (!version) return;
  const options = (values, own) => values.map((value) => option(value, value === own ? `${value} (default)` : value));
  offer("rule", options(Object.keys(version.rules), version.fusion), chosen.rule, version.fusion);
  offer("mode", options(version.rules[byId("rule").value], version.mode), chosen.mode, version.mode);
}

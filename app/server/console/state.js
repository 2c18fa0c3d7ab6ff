// What the server last said about its ensembles and about this session. Every page draws from it.

import { call } from "./api.js";
import { showRole } from "./key.js";

export const state = { ensembles: [], session: null };

const listeners = [];
const labels = new Map();
let latest;

export const onRefresh = (listener) => listeners.push(listener);

export async function refresh() {
  const asked = Promise.all([call("GET", "ensembles"), call("GET", "session")]).then(([{ ensembles }, session]) => {
    if (latest !== asked) return latest; // replies may overtake each other
    Object.assign(state, { ensembles, session });
    labels.clear();
    showRole(session.role);
    for (const listener of listeners) listener();
  });
  await (latest = asked);
}

export const findEnsemble = (name) => state.ensembles.find((ensemble) => ensemble.name === name);

export const nameOf = (reference) => reference?.split("@")[0];

// The summary of the version that NAME@VERSION or NAME@ALIAS stands for, if there is one.
export function findVersion(reference) {
  const [name, target] = reference.split("@");
  return findEnsemble(name)?.versions.find(({ version, aliases }) => `${version}` === target || aliases.includes(target));
}

export const defaultName = () => findEnsemble(nameOf(state.session.default_ensemble))?.name ?? state.ensembles[0]?.name;

// The server's default, if that is a version of this ensemble that does not follow `live`.
export function pinnedReference(name) {
  const reference = state.session.default_ensemble;
  return nameOf(reference) === name && reference !== `${name}@live` ? reference : null;
}

export const describeVersion = (name, version) => call("GET", `ensembles/${name}/versions/${version}`);

// In the version's own order. A version that has been deleted has none.
export async function labelsOf(name, version) {
  const reference = `${name}@${version}`;
  if (!labels.has(reference)) {
    const found = await describeVersion(name, version).catch((error) => {
      if (error.status !== 404) throw error;
    });
    labels.set(reference, found?.labels ?? []);
  }
  return labels.get(reference);
}

// Moves an alias. Each request says what the page showed, so the server makes that move or none.

import { call } from "./api.js";
import { confirmAction } from "./dialogs.js";
import { clearStatus, showStatus } from "./notices.js";
import { describePair } from "./compare.js";
import { findEnsemble, findVersion, onRefresh, pinnedReference, refresh } from "./state.js";

const STATUS_SECONDS = 12;

let moving = false;
let announced; // the move that the status line speaks of

export function setUpMoves() {
  onRefresh(() => {
    if (!announced || findEnsemble(announced.name)?.aliases[announced.alias] === announced.version) return;
    announced = null;
    clearStatus();
  });
}

export async function promote({ name, aliases }, version) {
  const expected = aliases.live ?? 0;
  const send = (force) =>
    move({ name, alias: "live", version }, "PUT", "aliases/live", { version, expected_version: expected, force });
  try {
    await send(false);
  } catch (error) {
    const now = findEnsemble(name);
    const pair = now?.comparisons.find((each) => each.version === version && each.against === `${name}@${expected}`);
    if (error.code !== "conflict" || now?.aliases.live !== expected || pair?.verdict !== "worse") throw error;
    if (await confirmAction(`${name}@${version} was not promoted`, describePair(name, pair), "Promote anyway")) await send(true);
  }
}

export const rollBack = ({ name, aliases, rollback_version: version }) =>
  move({ name, alias: "live", version }, "POST", "rollback", { version, expected_version: aliases.live });

// No caller sees a shadow's answers, so it may be worse than the shadow before it.
export const startShadow = ({ name, aliases }, version) =>
  move({ name, alias: "shadow", version }, "PUT", "aliases/shadow", { version, expected_version: aliases.shadow ?? 0, force: true });

export const stopShadow = ({ name, aliases }) =>
  move({ name, alias: "shadow" }, "DELETE", `aliases/shadow?expected_version=${aliases.shadow}`);

async function move(wanted, method, path, body) {
  if (moving) throw new Error("Another version is still loading. Wait for it, and then try again.");
  [moving, announced] = [true, null];
  if (wanted.version) showStatus(`Loading ${wanted.name}@${wanted.version}. Nothing changes until it is ready…`);
  try {
    await call(method, `ensembles/${wanted.name}/${path}`, { body, needs: "admin" });
    announced = wanted;
    showStatus(describeMove(wanted), STATUS_SECONDS);
  } catch (error) {
    clearStatus();
    if (error.status) await refresh().catch(() => {}); // the refusal is the more useful message
    throw error;
  } finally {
    moving = false;
  }
  await refresh();
}

function describeMove({ name, alias, version }) {
  if (alias === "shadow") return version ? `${name}@${version} is now the shadow.` : `${name} no longer has a shadow.`;
  const pinned = pinnedReference(name);
  return pinned && findVersion(pinned)?.version !== version
    ? `${name}@${version} has the alias live, but this server goes on using ${pinned} by default, since it was started with \`--ensemble ${pinned}\`.`
    : `${name}@${version} is now live.`;
}

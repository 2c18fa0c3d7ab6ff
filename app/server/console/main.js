// Shows the page that the address names.

import { askForKey, call } from "./api.js";
import { offerVersions, setUpClassify } from "./classify.js";
import { attempt, byId } from "./dom.js";
import { showEnsembles } from "./ensembles.js";

let latest;

async function load() {
  const asked = (latest = call("GET", "ensembles"));
  const { ensembles } = await asked;
  if (asked !== latest) return; // drawing the page twice would take the keyboard's focus away
  const page = location.hash === "#ensembles" ? "ensembles" : "classify";
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${page}` ? "page" : null;
  byId("empty").hidden = ensembles.length > 0;
  for (const name of ["classify", "ensembles"]) byId(`${name}-page`).hidden = name !== page || !ensembles.length;
  offerVersions(ensembles);
  await showEnsembles(ensembles, load);
}

setUpClassify();
window.onhashchange = byId("look-again").onclick = () => attempt(load);
byId("open-key").onclick = async () => {
  if (await askForKey("Promoting needs the admin token. A shared server also needs a key for reading.")) attempt(load);
};
attempt(load);

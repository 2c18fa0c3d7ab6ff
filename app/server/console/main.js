// Starts the pages, and shows the one that the address names.

import { setUpClassify } from "./classify.js";
import { byId } from "./dom.js";
import { setUpEnsembles } from "./ensembles.js";
import { askForKey } from "./key.js";
import { attempt, clearProblem, showProblem } from "./notices.js";
import { setUpReview } from "./review.js";
import { onRefresh, refresh, state } from "./state.js";

const PAGES = ["classify", "review", "ensembles"];

function showPage() {
  const page = PAGES.find((name) => location.hash === `#${name}`) ?? PAGES[0];
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${page}` ? "page" : null;
  byId("empty").hidden = state.ensembles.length > 0;
  for (const name of PAGES) byId(`${name}-page`).hidden = name !== page || !state.ensembles.length;
}

onRefresh(showPage); // first, since the pages draw themselves only when they are shown
setUpClassify();
setUpReview();
setUpEnsembles();

window.onhashchange = () =>
  attempt(() =>
    refresh().catch((error) => {
      if (state.session) showPage(); // answers that are already here can be read with no server
      throw error;
    }),
  );
byId("look-again").onclick = byId("refresh").onclick = () => attempt(refresh);
document.onvisibilitychange = () => {
  if (!document.hidden && state.session) refresh().catch(showProblem);
};
byId("dismiss").onclick = clearProblem;
byId("open-key").onclick = async () => {
  const reason = "Labelling needs the feedback token, and promoting the admin token. A shared server needs a key for reading too.";
  if (await askForKey(reason)) attempt(refresh);
};
attempt(refresh);

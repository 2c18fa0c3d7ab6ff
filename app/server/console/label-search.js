// The type-ahead for any label.

import { byId, element, fill, singleClick } from "./dom.js";

const MAX_MATCHES = 8;

// `labels` gives those to search. `onChoose` is called with one, and `onLeave` on Escape.
export function setUpSearch({ labels, onChoose, onLeave }) {
  const input = byId("other-label");
  let matches = [];
  let active = 0;
  const draw = () => {
    const options = matches.map(({ label, isNew }, index) =>
      element(
        "li",
        { id: `match-${index}`, role: "option", ariaSelected: index === active, onclick: singleClick(() => onChoose(label)) },
        isNew ? `New label “${label}”` : label,
      ),
    );
    fill("matches", options);
    input.ariaExpanded = matches.length > 0;
    input.ariaActiveDescendantElement = options[active] ?? null;
  };
  const search = () => {
    matches = input.value.trim() ? findMatches(input.value.trim(), labels()) : [];
    active = 0;
    draw();
  };
  input.oninput = search;
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing) return;
    if (step && matches.length) active = (active + step + matches.length) % matches.length;
    else if (event.key === "Enter" && matches.length && !event.repeat) onChoose(matches[active].label);
    else if (event.key === "Escape") onLeave();
    else return;
    event.preventDefault();
    draw();
  };
  return function clear() {
    input.value = "";
    search();
  };
}

// The same label comes first, then those that start with the text, then those that contain it.
function findMatches(text, labels) {
  const wanted = text.toLowerCase();
  const rank = (label) => (label.toLowerCase() === wanted ? 0 : label.toLowerCase().startsWith(wanted) ? 1 : 2);
  const found = labels.filter((label) => label.toLowerCase().includes(wanted)).sort((a, b) => rank(a) - rank(b));
  const matches = found.slice(0, MAX_MATCHES).map((label) => ({ label }));
  return found.length && !rank(found[0]) ? matches : [...matches, { label: text, isNew: true }];
}

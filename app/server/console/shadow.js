// Says where the shadow version has disagreed with the live one.

import { count, element, percent, row, table, withCode } from "./dom.js";

const MAX_PAIRS = 10;

export function renderShadow({ ensemble, live_version, shadow_version, images, agreement, skipped, problem, disagreements }) {
  const rows = disagreements
    .slice(0, MAX_PAIRS)
    .map((each) => row("tr", each.live, [each.shadow ?? element("small", {}, "no answer"), each.images.toLocaleString()]));
  return [
    element(
      "p",
      {},
      images
        ? [`${ensemble}@${shadow_version} agreed with the live version on `, element("b", {}, percent(agreement)), ` of ${count(images, "image")}.`]
        : `${ensemble}@${shadow_version} has answered nothing yet. It gets a share of the live version's images when the server has time to spare.`,
      skipped > 0 && ` ${count(skipped, "image")} had to be skipped.`,
    ),
    problem && element("p.error", {}, withCode(`It cannot run: ${problem}`)),
    rows.length > 0 && [
      table("table.pairs", [`Live (@${live_version}) said`, `Shadow (@${shadow_version}) said`, "Images"], rows),
      element("small", {}, "The commonest disagreements. They do not tell which version is right."),
    ],
  ];
}

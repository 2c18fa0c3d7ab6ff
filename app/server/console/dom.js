// Everything on the page is built here. Strings become text nodes, so they never turn into markup.

export const byId = (id) => document.getElementById(id);

export function element(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const { share, ...rest } = properties;
  const node = Object.assign(document.createElement(tag), rest);
  node.classList.add(...classes);
  if (share !== undefined) node.style.setProperty("--share", `${100 * share}%`);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export function table(name, columns, rows) {
  const heads = columns.map((text) => element("th", { scope: "col", title: text }, text));
  const whole = element(
    name,
    {},
    element("thead", {}, element("tr", {}, heads)),
    element("tbody", {}, rows),
  );
  return element("div.scroll.whole", {}, whole);
}

export const percent = (share, digits = 1) => `${(100 * share).toFixed(digits)}%`;

export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

// Runs what the user asked for, and shows what went wrong, if anything does.
export async function attempt(action) {
  const problem = byId("problem");
  problem.hidden = true;
  try {
    await action();
  } catch (error) {
    problem.textContent = error.message;
    problem.hidden = false;
    problem.scrollIntoView({ block: "nearest" });
  }
}

// Everything on the page is built here. Strings become text nodes, so they never turn into markup.

export const byId = (id) => document.getElementById(id);

// Leaves out what a failed condition gives, so that callers can write `condition && node`.
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export function element(name, properties = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const { share, ...rest } = properties;
  const node = Object.assign(document.createElement(tag), rest);
  node.classList.add(...classes);
  if (share !== undefined) node.style.setProperty("--share", `${100 * share}%`);
  node.append(...present(children));
  return node;
}

export const fill = (id, ...children) => byId(id).replaceChildren(...present(children));

export const table = (name, columns, rows) =>
  element(
    name,
    {},
    element("thead", {}, element("tr", {}, columns.map((text) => element("th", { scope: "col" }, text)))),
    element("tbody", {}, rows),
  );

export const row = (name, head, cells) =>
  element(name, {}, element("th", { scope: "row" }, head), cells.map((cell) => element("td", {}, cell)));

export const option = (value, text = value) => element("option", { value }, text);

// Chooses the first of the `preferred` values that is among the options.
export function offer(id, options, ...preferred) {
  fill(id, options);
  const select = byId(id);
  const values = [...select.options].map(({ value }) => value);
  select.value = preferred.find((value) => values.includes(value)) ?? values[0] ?? "";
}

// By a double click's second click, another button or another image may be under the pointer.
export const singleClick = (action) => (event) => (event.detail > 1 ? event.preventDefault() : void action());

// Labels are often folder names, with underscores for spaces. A line may break after those.
export const breakable = (text) => text.split(/(?<=_)(?!_)/).map((part, index) => [index > 0 && element("wbr"), part]);

export const percent = (share, digits = 1) => `${(100 * share).toFixed(digits)}%`;

export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

export const dateTime = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

// The server's messages mark commands with backticks.
export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));

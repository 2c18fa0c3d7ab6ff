// Files that are chosen or dropped, with their paths as names.

const isHidden = (path) => path.split("/").some((part) => /^(\.|__MACOSX$|Thumbs\.db$|desktop\.ini$)/i.test(part));

const tidy = (found) =>
  found
    .filter(({ name }) => !isHidden(name))
    .sort((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true }));

export const chosenFiles = (files) =>
  tidy([...files].map((file) => ({ name: file.webkitRelativePath || file.name, file })));

export async function droppedFiles(transfer) {
  // The items are gone once the event has been handled, so they are all read first.
  const entries = [...transfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (!entries.length) return chosenFiles(transfer.files);
  return tidy((await Promise.all(entries.map(walk))).flat());
}

async function walk(entry) {
  if (entry.isFile) {
    const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
    return [{ name: entry.fullPath.slice(1), file }];
  }
  const reader = entry.createReader();
  const found = [];
  for (;;) {
    const some = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!some.length) return found.flat();
    found.push(...(await Promise.all(some.map(walk))));
  }
}

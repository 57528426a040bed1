// A checkpoint's tree. It is one stop for Tab, and the arrow keys move within it.

import { complain, fetchMarkup, fill, isPlain, on } from "./fetching.js";

const [tree, matches, panel, search] = ["tree", "matches", "leaf", "search"].map((id) =>
  document.getElementById(id),
);

function rowsOf(list) {
  return [...list.querySelectorAll(".row")].filter((row) => row.checkVisibility());
}

async function show(url) {
  for (const row of document.querySelectorAll(".row[data-leaf]")) {
    row.ariaCurrent = row.dataset.leaf === url ? "true" : null;
  }
  await fill(panel, url);
  const slow = panel.querySelector("[data-slow]");
  if (slow) fill(slow, slow.dataset.slow);
}

async function choose(row) {
  history.replaceState(null, "", row.href);
  await show(row.dataset.leaf);
  panel.scrollIntoView({ block: "nearest" });
}

async function find() {
  const words = search.value.trim();
  if (words) await fill(matches, `${search.dataset.search}&q=${encodeURIComponent(words)}`);
  tree.hidden = Boolean(search.value.trim());
  matches.hidden = !tree.hidden;
  matches.scrollTop = 0;
}

function move(from, key) {
  const rows = rowsOf(tree.hidden ? matches : tree);
  const at = rows.indexOf(from);
  const node = from.matches("summary") ? from.parentElement : null;
  if (key === "ArrowRight" && node && !node.open) node.open = true;
  else if (key === "ArrowLeft" && node?.open) node.open = false;
  else {
    const to = {
      ArrowDown: rows[at + 1],
      ArrowUp: rows[at - 1] ?? search,
      ArrowRight: node && rows[at + 1],
      ArrowLeft: from.closest("ul")?.closest("details")?.firstElementChild,
      Home: rows[0],
      End: rows.at(-1),
    };
    if (!(key in to)) return false;
    to[key]?.focus();
  }
  return true;
}

on("click", "a[data-leaf]", (row, event) => {
  if (!isPlain(event)) return;
  event.preventDefault();
  choose(row);
});

// A node opens or closes as well, so the window stays where it is.
on("click", "summary[data-leaf]", ({ dataset }) => {
  history.replaceState(null, "", dataset.link);
  show(dataset.leaf);
});

on("click", "[data-more]", async (button) => {
  if (button.ariaBusy) return;
  button.ariaBusy = "true";
  try {
    const { markup } = await fetchMarkup(button.dataset.more);
    const first = markup.querySelector(".row");
    button.parentElement.replaceWith(markup);
    first?.focus();
  } catch (error) {
    complain(button.parentElement, error);
    button.ariaBusy = null;
  }
});

async function openNode(node, { target }) {
  if (target !== node || !node.open) return;
  if (await fill(node.lastElementChild, node.dataset.children)) delete node.dataset.children;
}
on("toggle", "[data-children]", openNode, { capture: true }); // The event does not bubble.

on("submit", "[data-slice]", (form, event) => {
  event.preventDefault();
  const slice = encodeURIComponent(form.elements.slice.value);
  fill(document.getElementById("values"), `${form.dataset.slice}&slice=${slice}`);
});

let pause;
on("input", "[data-search]", () => {
  clearTimeout(pause);
  pause = setTimeout(find, 120);
});

on("keydown", "[data-search]", async (_, event) => {
  if (event.key === "ArrowDown" && move(search, event.key)) event.preventDefault();
  if (event.key !== "Enter" || !search.value.trim()) return;
  clearTimeout(pause);
  await find();
  const first = matches.querySelector("a.row");
  first?.focus();
  first?.click();
});

on("keydown", ".tree .row", (row, event) => {
  if (isPlain(event) && move(row, event.key)) event.preventDefault();
});

// The list hands the focus on to a row, and is no stop of its own until the focus has left it.
on("focusin", ".tree", (list, { target }) => {
  list.tabIndex = -1;
  if (target !== list || !list.matches(":focus-visible")) return;
  const rows = rowsOf(list);
  (rows.find((row) => row.ariaCurrent) ?? rows[0])?.focus();
});
on("focusout", ".tree", (list) => (list.tabIndex = 0));

if (panel?.dataset.leaf) {
  show(panel.dataset.leaf);
  const row = tree.querySelector("[aria-current]");
  if (row) tree.scrollTop = row.offsetTop - tree.clientHeight / 2;
}

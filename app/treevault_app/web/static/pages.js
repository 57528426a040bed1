// The server renders all markup. This fetches fragments of it, and adds keys and copying.

const tree = document.querySelector("#tree");
const matches = document.querySelector("#matches");
const panel = document.querySelector("#leaf");
const search = document.querySelector("#search");
const loading = new WeakMap();

// Replaces the children of `target`, unless a later call for it overtakes this one.
async function fill(target, url) {
  loading.get(target)?.abort();
  const request = new AbortController();
  loading.set(target, request);
  target.setAttribute("aria-busy", "true");
  try {
    target.replaceChildren(await fetchFragment(url, request.signal));
    return true;
  } catch (error) {
    if (!request.signal.aborted) target.replaceChildren(alertOf(error));
    return false;
  } finally {
    if (!request.signal.aborted) target.removeAttribute("aria-busy");
  }
}

async function fetchFragment(url, signal) {
  const reply = await fetch(url, { signal });
  if (reply.status === 401 || reply.redirected) throw new Error("Reload the page to sign in again.");
  const template = document.createElement("template");
  if (reply.headers.get("Content-Type")?.startsWith("text/html")) {
    template.innerHTML = await reply.text();
  }
  if (reply.ok) return template.content;
  throw new Error(template.content.querySelector(".error")?.textContent ?? reply.statusText);
}

function alertOf(error) {
  return Object.assign(document.createElement("p"), {
    className: "error",
    role: "alert",
    textContent: error.message,
  });
}

function markChosen(url) {
  for (const row of document.querySelectorAll(".row[data-leaf]")) {
    row.ariaCurrent = row.dataset.leaf === url ? "true" : null;
  }
}

async function showMore(button) {
  if (button.ariaBusy) return;
  button.ariaBusy = "true";
  const rows = await fetchFragment(button.dataset.more).catch(alertOf);
  const first = rows.querySelector(".row");
  button.parentElement.replaceWith(rows);
  first?.focus();
}

async function copy(button) {
  const code = button.parentElement.querySelector("code");
  getSelection().selectAllChildren(code);
  // Browsers give the clipboard only to HTTPS and to localhost.
  if (navigator.clipboard) await navigator.clipboard.writeText(code.textContent);
  else document.execCommand("copy");
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("a[data-leaf], [data-more], [data-copy]");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (target.dataset.more) showMore(target);
  else if (target.dataset.leaf) {
    history.replaceState(null, "", target.href);
    markChosen(target.dataset.leaf);
    fill(panel, target.dataset.leaf);
    panel.scrollIntoView({ block: "nearest" });
  } else copy(target);
});

tree?.addEventListener(
  "toggle",
  async ({ target }) => {
    if (!target.open || !target.dataset.children) return;
    if (await fill(target.lastElementChild, target.dataset.children)) delete target.dataset.children;
  },
  true, // The event does not bubble.
);

panel?.addEventListener("submit", async (event) => {
  event.preventDefault();
  const slice = encodeURIComponent(event.target.elements.slice.value);
  await fill(panel, `${event.target.dataset.slice}&slice=${slice}`);
  panel.querySelector("#slice")?.focus();
});

if (tree) {
  let pause;
  search.addEventListener("input", () => {
    clearTimeout(pause);
    const words = search.value.trim();
    pause = setTimeout(async () => {
      if (words) await fill(matches, `${search.dataset.search}&q=${encodeURIComponent(words)}`);
      tree.hidden = Boolean(search.value.trim());
      matches.hidden = !tree.hidden;
    }, 120);
  });
}

function step(from, key) {
  const list = tree.hidden ? matches : tree;
  const rows = [...list.querySelectorAll(".row")].filter((row) => row.checkVisibility());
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

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "/" && search && !target.matches("input")) {
    event.preventDefault();
    search.focus();
  } else if (tree && (target.matches(".row") || (target === search && key === "ArrowDown"))) {
    if (step(target, key)) event.preventDefault();
  }
});

if (panel?.dataset.leaf) {
  markChosen(panel.dataset.leaf);
  const row = tree.querySelector("[aria-current]");
  if (row) tree.scrollTop = row.offsetTop - tree.clientHeight / 2;
  fill(panel, panel.dataset.leaf);
}

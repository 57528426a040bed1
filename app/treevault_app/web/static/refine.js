// Sorting, paging and filtering redraw the page in place, keeping focus, ticks and scrolling.

import { complain, fetchFor, fill, isPlain, on } from "./fetching.js";

const main = document.querySelector("main");
const FOCUSABLE = "a[href], button, input:not([type=hidden]), select, summary, [tabindex]";
export const result = document.getElementById("result"); // It stays in view as the page scrolls.

// The rows that were ticked, also on other pages of the table. The history keeps them for Back.
const picks = new Map(history.state?.picks);
const state = () => ({ picks: [...picks] });

export function redraw(markup) {
  const refocus = rememberFocus();
  const scrolled = main.querySelector("#table")?.scrollLeft;
  const slow = main.querySelector("[data-slow]");
  main.replaceChildren(...markup.querySelector("main").childNodes);
  result.querySelector(":scope > .error")?.remove();
  showSlowPart(slow);
  showPicks();
  main.querySelector("#table")?.scrollTo({ left: scrolled });
  refocus();
}

// Returns a function that focuses the same control in a redrawn page, or else the one in its place.
function rememberFocus() {
  const controls = () => [...main.querySelectorAll(FOCUSABLE)].filter((e) => e.checkVisibility());
  const nameOf = (each) => each.id || each.tagName + (each.ariaLabel ?? each.textContent);
  const focused = document.activeElement;
  const place = controls().indexOf(focused);
  const { value, selectionStart, selectionEnd } = focused;
  return () => {
    if (place < 0) return;
    const all = controls();
    const again = all.find((each) => nameOf(each) === nameOf(focused)) ?? all[place];
    again?.focus({ preventScroll: true });
    if (again?.type !== "search") return;
    again.value = value;
    again.setSelectionRange(selectionStart, selectionEnd);
  };
}

function showPicks() {
  for (const { name, value, form, type } of picks.values()) {
    const inputs = [...main.querySelectorAll(`input[form="${form}"]`)];
    const input = inputs.find((each) => each.name === name && each.value === value);
    if (input) input.checked = true;
    else keepUnseen(document.getElementById(form), inputs, { name, value, type });
  }
}
showPicks();

// The slow part of a page is fetched after the rest, and stays through a redraw.
function showSlowPart(earlier) {
  const part = main.querySelector("[data-slow]");
  if (part && part.dataset.slow === earlier?.dataset.slow) part.replaceWith(earlier);
  else if (part) fill(part, part.dataset.slow);
}
showSlowPart();

function keepUnseen(form, inputs, { name, value, type }) {
  for (const input of inputs) if (input.name === name && type === "radio") input.checked = false;
  form?.append(Object.assign(document.createElement("input"), { type: "hidden", name, value }));
}

async function refine(url, place, method = "pushState") {
  main.ariaBusy = "true";
  try {
    const found = await fetchFor(main, url, { headers: { "Treevault-Refine": "1" } });
    if (!found) return;
    main.ariaBusy = null;
    redraw(found.markup);
  } catch (error) {
    main.ariaBusy = null;
    return complain(result, error);
  }
  history[method](state(), "", url);
  const isPaging = place.closest(".pager");
  const shown = isPaging ? main.querySelector("#table") : document.getElementById(url.hash.slice(1));
  const top = shown?.getBoundingClientRect().top;
  if (top < 0 || top > innerHeight / 2) shown.closest(".card").scrollIntoView();
}

function submit(form, method) {
  refine(new URL(`?${new URLSearchParams(new FormData(form))}`, location), form, method);
}

on("click", "a[data-refine]", (link, event) => {
  if (!isPlain(event)) return;
  event.preventDefault();
  refine(new URL(link.href), link);
});

on("submit", "form[data-refine]", (form, event) => {
  event.preventDefault();
  submit(form);
});

let pause;
on("input", "form[data-refine] :is([type=search], select)", (input, event) => {
  clearTimeout(pause);
  if (!event.isComposing) pause = setTimeout(submit, 200, input.form, "replaceState");
});

on("click", "input[form]", ({ name, value, type, checked, form }) => {
  const key = type === "radio" ? name : `${name}=${value}`;
  if (type === "radio") form?.querySelector(`[type=hidden][name="${name}"]`)?.remove();
  if (checked) picks.set(key, { name, value, type, form: form?.id });
  else picks.delete(key);
  history.replaceState(state(), "");
});

// A jump within the page, such as the skip link's, needs no reload.
addEventListener("popstate", () => location.hash === "#main" || location.reload());

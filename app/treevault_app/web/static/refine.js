// Sorting, paging and filtering redraw the page in place, keeping focus, ticks and scrolling.

import { complain, fetchFor, fill, isPlain, on } from "./fetching.js";

const main = document.querySelector("main");
const picks = new Map(); // The rows that were ticked, also on other pages of the table.

export function redraw(markup) {
  const focused = document.activeElement;
  const scrolled = main.querySelector("#table")?.scrollLeft;
  const typed = focused.matches("input[type=search]") && [focused.value, focused.selectionStart];
  const slow = main.querySelector("[data-slow]");
  main.replaceChildren(...markup.querySelector("main").childNodes);
  showSlowPart(slow);
  for (const { name, value, form, type } of picks.values()) {
    const inputs = [...main.querySelectorAll(`input[form="${form}"]`)];
    const input = inputs.find((each) => each.name === name && each.value === value);
    if (input) input.checked = true;
    else keepUnseen(document.getElementById(form), inputs, { name, value, type });
  }
  main.querySelector("#table")?.scrollTo({ left: scrolled });
  const again = focused.id && document.getElementById(focused.id);
  if (again) again.focus({ preventScroll: true });
  if (again && typed) {
    again.value = typed[0];
    again.setSelectionRange(typed[1], typed[1]);
  }
}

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
    return complain(place.closest(".card, .heading") ?? main, error);
  }
  history[method](null, "", url);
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
});

// A jump within the page, such as the skip link's, needs no reload.
addEventListener("popstate", () => location.hash === "#main" || location.reload());

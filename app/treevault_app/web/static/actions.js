// A form that changes something is sent from here, so that a refusal shows beside what was typed.

import { complain, fetchMarkup, on } from "./fetching.js";
import { redraw } from "./refine.js";

on("click", "[data-opens]", (button) => button.nextElementSibling.showModal());
on("click", "[data-closes]", (button) => button.closest("dialog").close());

on("submit", "form[data-action]", async (form, event) => {
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  try {
    const body = new URLSearchParams(new FormData(form, event.submitter));
    const { reply, markup } = await fetchMarkup(form.action, { method: "POST", body });
    if (reply.redirected) location.assign(reply.url);
    else redraw(markup);
  } catch (error) {
    complain(form.querySelector(".fault") ?? form, error);
  } finally {
    form.ariaBusy = null;
  }
});

// What a preview offers to apply would no longer be what the fields show.
on("input", "[data-previewed]", () => document.getElementById("preview")?.remove());

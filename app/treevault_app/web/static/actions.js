// Sends the forms that change something. A refusal shows in the form, and a result on the next page.

import { complain, fetchMarkup, fill, on } from "./fetching.js";
import { redraw, result } from "./refine.js";

// A dialog that removes checkpoints asks which ones as it opens, and again after a refusal.
// Resolves to false if that failed, in which case the dialog already shows the cause.
async function preview(form) {
  const place = form.querySelector("[data-preview]");
  if (!place) return true;
  const confirm = form.querySelector(".primary");
  confirm.disabled = true;
  confirm.disabled = !(await fill(place, place.dataset.preview));
  return !confirm.disabled;
}

function leaveWith(notice) {
  sessionStorage.result = notice.outerHTML;
  location.assign(notice.dataset.next);
}

result.innerHTML = sessionStorage.result ?? "";
delete sessionStorage.result;

on("click", "[data-opens]", ({ nextElementSibling: dialog }) => {
  dialog.querySelector(".fault").replaceChildren();
  dialog.showModal();
  preview(dialog);
});
on("click", "[data-closes]", (button) => button.closest("dialog").close());
on("click", "[data-dismisses]", () => result.replaceChildren());

on("submit", "form[data-action]", async (form, event) => {
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  try {
    const body = new URLSearchParams(new FormData(form, event.submitter));
    const { markup } = await fetchMarkup(form.action, { method: "POST", body });
    const notice = markup.querySelector("[data-next]");
    // The form stays busy while the next page loads, so a second click sends nothing.
    if (notice) return leaveWith(notice);
    redraw(markup);
  } catch (error) {
    if (await preview(form)) complain(form.querySelector(".fault") ?? form, error);
  }
  form.ariaBusy = null;
});

// After an edit, the preview would apply other rules than the fields show.
on("input", "[data-previewed]", () => document.getElementById("preview")?.remove());

// What every page has: copying, menus and the key for the search.

import "./actions.js";
import "./charts.js";
import { on } from "./fetching.js";
import "./live.js";
import "./refine.js";
import "./tree.js";

on("click", "[data-copy]", async (button) => {
  const code = button.parentElement.querySelector("code");
  getSelection().selectAllChildren(code);
  // Browsers give the clipboard only to HTTPS and to localhost.
  if (navigator.clipboard) await navigator.clipboard.writeText(code.textContent);
  else document.execCommand("copy");
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
});

function closeMenus(but) {
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu === but;
}

on("click", "html", (_, { target }) => closeMenus(target.closest(".menu")));

on("keydown", "html", (_, event) => {
  const search = document.getElementById("search");
  const isTyping = event.target.matches("input, textarea") || event.ctrlKey || event.metaKey;
  if (event.key === "Escape") closeMenus();
  if (event.key !== "/" || !search || isTyping) return;
  event.preventDefault();
  search.focus();
});

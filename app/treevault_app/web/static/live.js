// A run's page listens to the run's events, and redraws itself when something has happened.

import { complain, fetchFor } from "./fetching.js";
import { redraw, result } from "./refine.js";

const main = document.querySelector("main");
const IN_USE = "[aria-busy], dialog[open], .menu[open], main :active";
let source;
let stale = false;
let timer;

async function update() {
  const began = performance.now();
  if (!document.querySelector(IN_USE)) {
    stale = false;
    try {
      const found = await fetchFor(main, location.href);
      if (found && !document.querySelector(IN_USE)) redraw(found.markup);
      else stale = true;
    } catch (error) {
      complain(result, error);
    }
  }
  // A long run that saves all the time must not keep the server drawing it.
  const rest = Math.max(1000, 3 * (performance.now() - began));
  timer = setTimeout(() => (stale ? update() : (timer = null)), rest);
}

// A browser has few connections to one server, so a tab that is out of sight gives its own up.
function listen() {
  source?.close();
  document.body.classList.remove("listening");
  if (document.hidden) return;
  source = new EventSource(main.querySelector("[data-events]").dataset.events);
  source.onopen = source.onerror = ({ target }) => {
    document.body.classList.toggle("listening", target.readyState === EventSource.OPEN);
    if (target.readyState === EventSource.CLOSED) setTimeout(listen, 10_000);
  };
  source.onmessage = () => {
    stale = true;
    timer ??= setTimeout(update, 200);
  };
}

if (main.querySelector("[data-events]")) {
  document.addEventListener("visibilitychange", listen);
  listen();
}

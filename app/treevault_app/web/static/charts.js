// A chart shows the exact value under the pointer or the arrow keys, and opens its step or run.

import { isPlain, on } from "./fetching.js";

const parsed = new WeakMap();
const pointed = new WeakMap();

function pointsOf(plot) {
  if (!parsed.has(plot)) {
    const points = [...plot.querySelectorAll(".curve")].flatMap(({ dataset }) =>
      JSON.parse(dataset.points).map(([x, y, name, value]) => ({ x, y, name, value, dataset })),
    );
    parsed.set(plot, points.sort((a, b) => a.x - b.x));
  }
  return parsed.get(plot);
}

function nearest(plot, { clientX, clientY }) {
  const box = plot.querySelector(".reach").getBoundingClientRect();
  const distance = ({ x, y }) => {
    const across = box.left + (x * box.width) / 100 - clientX;
    return Math.hypot(across, (box.top + (y * box.height) / 100 - clientY) / 5);
  };
  return pointsOf(plot).reduce((a, b) => (distance(b) < distance(a) ? b : a));
}

function point(plot, at) {
  const dot = plot.querySelector(".pointed");
  const tip = plot.closest("figure").querySelector(".tip");
  pointed.set(plot, at);
  dot.setAttribute("visibility", at ? "visible" : "hidden");
  tip.hidden = !at;
  if (!at) return;
  dot.setAttribute("cx", `${at.x}%`);
  dot.setAttribute("cy", `${at.y}%`);
  tip.textContent = `${at.dataset.prefix}${at.name}: ${at.value}`;
  const [mark, card] = [dot, tip.offsetParent].map((each) => each.getBoundingClientRect());
  const left = mark.left - card.left - tip.offsetWidth / 2;
  tip.style.left = `${Math.max(4, Math.min(left, card.width - tip.offsetWidth - 4))}px`;
  tip.style.top = `${mark.top - card.top - tip.offsetHeight - 8}px`;
}

function open(at, inNewTab) {
  window.open(`${at.dataset.link}/${encodeURIComponent(at.name)}`, inNewTab ? "_blank" : "_self");
}

on("pointermove", ".plot", (plot, event) => {
  if (event.pointerType !== "touch") point(plot, nearest(plot, event));
});
on("pointerout", ".plot", (plot, event) => event.pointerType === "touch" || point(plot, null));
on("focusout", ".plot", (plot) => point(plot, null));

// A finger cannot hover, so its first tap shows the value and its second opens the checkpoint.
on("click", ".plot", (plot, event) => {
  const at = nearest(plot, event);
  if (event.pointerType === "touch" && at !== pointed.get(plot)) point(plot, at);
  else open(at, !isPlain(event));
});

on("keydown", ".plot", (plot, event) => {
  const points = pointsOf(plot);
  const now = points.indexOf(pointed.get(plot));
  if (event.key === "Enter" && now >= 0) return open(points[now], !isPlain(event));
  const last = points.length - 1;
  const next = { ArrowLeft: now < 0 ? last : now - 1, ArrowRight: now + 1, Home: 0, End: last };
  if (!isPlain(event) || !points[next[event.key]]) return;
  event.preventDefault();
  point(plot, points[next[event.key]]);
});

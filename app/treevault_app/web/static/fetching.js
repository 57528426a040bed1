// The server renders all markup. This fetches it, and turns a failure into a message.

const loading = new WeakMap();

// Resolves to the reply and its markup, or rejects with the cause that the server gave.
export async function fetchMarkup(url, options) {
  const reply = await fetch(url, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (reply.status === 401) throw new Error("Reload the page to sign in again.");
  const template = document.createElement("template");
  if (reply.headers.get("Content-Type")?.startsWith("text/html")) {
    template.innerHTML = await reply.text();
  }
  // A refusal that leads to another page, such as a new preview, is a result like any other.
  const isResult = reply.ok || template.content.querySelector("[data-next]");
  if (isResult) return { reply, markup: template.content };
  const cause = template.content.querySelector("[role=alert]")?.textContent;
  throw new Error(cause ?? `The server answered with the status ${reply.status}.`);
}

// Fetches for `target`. Resolves to null if a later call for it overtakes this one.
export async function fetchFor(target, url, options) {
  loading.get(target)?.abort();
  const request = new AbortController();
  loading.set(target, request);
  try {
    return await fetchMarkup(url, { ...options, signal: request.signal });
  } catch (error) {
    if (request.signal.aborted) return null;
    throw error;
  }
}

// Replaces the children of `target`, and says whether that went well.
export async function fill(target, url) {
  target.ariaBusy = "true";
  const found = await fetchFor(target, url).catch((error) => ({ markup: alertOf(error) }));
  if (!found) return false;
  target.replaceChildren(found.markup);
  target.ariaBusy = null;
  return Boolean(found.reply);
}

// Shows a failure at the end of `place`, instead of an earlier one.
export function complain(place, error) {
  place.querySelector(":scope > .error")?.remove();
  place.append(alertOf(error));
}

function alertOf(error) {
  const alert = document.createElement("p");
  return Object.assign(alert, { className: "error", role: "alert", textContent: error.message });
}

export function on(type, selector, handle, options) {
  const listen = (event) => {
    const target = event.target.closest?.(selector);
    if (target) handle(target, event);
  };
  document.addEventListener(type, listen, options);
}

export function isPlain(event) {
  return !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
}

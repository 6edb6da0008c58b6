"use strict";
// The server renders everything. This script refreshes the page, highlights new entries and sends API requests.

const REFRESH_INTERVAL_MS = 10_000;
const FILTER_DELAY_MS = 150;
const findElement = (selector) => document.querySelector(selector);
const findElements = (selector) => [...document.querySelectorAll(selector)];
const dialog = findElement("dialog");

class LoginError extends Error {}

// Reads `name` from the storage `kind`, or writes it if `value` is given. Returns null if storage is blocked.
function accessStorage(kind, name, value) {
  try {
    return value === undefined ? window[kind].getItem(name) : window[kind].setItem(name, value);
  } catch {
    return null;
  }
}

const lastVisitAt = Number(accessStorage("localStorage", "stackproof-seen") ?? Infinity);
const openedAt = Number(findElement("main").dataset.now);
let token = accessStorage("sessionStorage", "stackproof-token");

function highlightNewEntries() {
  for (const element of findElements("[data-onset]")) element.classList.toggle("new", element.dataset.onset > Math.min(lastVisitAt, openedAt));
  if (!document.hidden) accessStorage("localStorage", "stackproof-seen", findElement("main").dataset.now);
}

// Fetches `path`, relative to the page. A proxy's redirect to its login page must not count as a success.
async function sendRequest(path, options) {
  const response = await fetch(new URL(path, location.origin + location.pathname), { redirect: "manual", ...options });
  if (response.type === "opaqueredirect" || response.status === 401) throw new LoginError("The login has expired. Reload the page to log in again.");
  return response;
}

// Returns a function that focuses the same control after `main` is replaced.
function saveFocus() {
  const focused = document.activeElement.closest("main :is(a, button, summary)");
  if (!focused) return () => {};
  const describe = (element) => [element.tagName, element.getAttribute("href"), element.dataset.action, element.parentElement.dataset.id, element.closest("[id]")?.id].join();
  const description = describe(focused);
  return () => findElements("main :is(a, button, summary)").find((element) => describe(element) === description)?.focus({ preventScroll: true });
}

// Replaces `main` with the server's current one. Expanded sections stay so unless the filter has changed.
async function refresh(hasFilterChanged = false) {
  const { search } = location;
  try {
    const response = await sendRequest(search, { signal: AbortSignal.timeout(REFRESH_INTERVAL_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const main = page.querySelector("main[data-now]");
    if (!main) throw new Error("the response is not a stackproof page");
    findElement("#gone").hidden = true;
    document.title = page.title;
    if (search !== location.search) return;
    if (!hasFilterChanged) {
      // Postpone the update for up to 60 seconds while text is selected, so that a command can be copied.
      if (!getSelection().isCollapsed && !document.hidden && main.dataset.now - findElement("main").dataset.now < 60) return;
      for (const { id, open } of findElements("details[id]")) page.getElementById(id)?.toggleAttribute("open", open);
    }
    const restoreFocus = saveFocus();
    findElement("main").replaceWith(main);
    restoreFocus();
    highlightNewEntries();
  } catch (error) {
    findElement("#gone strong").textContent = error instanceof LoginError ? error.message : "stackproof is not responding.";
    findElement("#gone").hidden = false;
    document.title = "? No response · stackproof";
  }
}

// Sends the API request for `action`. Throws the server's error message on failure.
async function sendAction(action, { scope = "{}", id, plan }, fields) {
  const selector = JSON.parse(scope);
  const [method, path, body] = {
    run: ["POST", "checks", selector],
    repair: ["POST", "repairs", { finding_id: id, plan_id: plan }],
    suppress: ["POST", "suppressions", { ...selector, reason: fields.reason, for: fields.for || null }],
    unsuppress: ["DELETE", `suppressions/${id}`],
    acknowledge: ["POST", "acknowledgements", { finding_id: id, comment: fields.comment }],
    maintain: ["POST", "maintenance", { ...selector, for: fields.duration, at: fields.start ? new Date(fields.start) : null, reason: fields.notice }],
    "end-maintenance": ["DELETE", `maintenance/${id}`],
  }[action];
  const response = await sendRequest(`api/v1/${path}`, { method, body: JSON.stringify(body), headers: { "X-Stackproof-Token": token } });
  // An error from a reverse proxy is not JSON.
  const { error } = response.ok ? {} : await response.json().catch(() => ({}));
  const isTokenRejected = response.status === 403 && error !== undefined;
  if (isTokenRejected) token = "";
  accessStorage("sessionStorage", "stackproof-token", token);
  if (isTokenRejected) throw new Error("The API token is invalid.");
  if (!response.ok) throw new Error(error ?? `The request failed with status ${response.status}, probably at a reverse proxy.`);
  getSelection().removeAllRanges();
  const [repair] = action === "repair" && response.status === 200 ? await response.json() : [];
  await refresh();
  if (repair && repair.outcome !== "fixed") throw new Error(repair.message);
  if (action === "repair" && response.status === 202) throw new Error("The repair is still running. Its outcome will appear in the timeline.");
}

function showDialog(heading, action, target, errorMessage = "") {
  const form = findElement("dialog form");
  findElement("#asking").textContent = heading;
  findElement(".refusal").textContent = errorMessage;
  findElement("#effect").hidden = action !== "repair";
  findElement("#effect").textContent = `${target.effect}.`;
  const submitButton = findElement("dialog [type=submit]");
  submitButton.disabled = false;
  for (const label of findElements("dialog label")) {
    label.hidden = label.dataset.for === "token" ? !!token : label.dataset.for !== action;
    label.control.disabled = label.hidden;
  }
  form.onsubmit = (event) => {
    event.preventDefault();
    const fields = Object.fromEntries(new FormData(form));
    token ||= fields.token.trim();
    submitButton.disabled = true;
    sendAction(action, target, fields).then(() => dialog.close(), (error) => showDialog(heading, action, target, error.message));
  };
  if (!dialog.open) {
    form.reset();
    dialog.showModal();
  }
}

document.addEventListener("click", ({ target: button }) => {
  const { action } = button.dataset;
  if (action === "cancel") return dialog.close();
  if (!action) return;
  const target = button.parentElement.dataset;
  const heading = `${button.textContent}: ${target.title ?? button.closest("article, .row, .pattern, .line").querySelector(".title").textContent}`;
  if (!token || findElement(`dialog [data-for="${action}"]`)) return showDialog(heading, action, target);
  button.disabled = true;
  sendAction(action, target, {}).catch((error) => showDialog(heading, action, target, error.message)).finally(() => (button.disabled = false));
});

let filterTimer;
findElement("#filter")?.addEventListener("input", ({ target: { value } }) => {
  const parameters = new URLSearchParams(location.search);
  parameters.set("q", value);
  history.replaceState(null, "", `?${parameters}`);
  clearTimeout(filterTimer);
  filterTimer = setTimeout(refresh, FILTER_DELAY_MS, true);
});

document.addEventListener("visibilitychange", () => document.hidden || refresh());
setInterval(refresh, REFRESH_INTERVAL_MS);
highlightNewEntries();

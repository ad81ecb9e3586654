// Showing the page that the address names, and keeping it up to date.

import { request, signIn } from "./connection.js";
import { $, $$, element, parsed, update, withCode } from "./dom.js";
import { fillForms, recall, remember } from "./drafts.js";
import { inFull, sentence } from "./messages.js";

const PLACES_KEPT = 30;
const main = $("main");
export const address = () => (/^#\/\w/.test(location.hash) ? location.hash.slice(1) : "/board");
let loads = 0;
let timer;
// The address of what is on the page. It is null while another page is on its way.
let shown = null;
export const isLoading = () => shown !== address();

async function load({ live = false } = {}) {
  const number = ++loads;
  const began = performance.now();
  clearTimeout(timer);
  if (!live) shown = null;
  const wanted = address();
  try {
    const path = wanted + (live ? `${wanted.includes("?") ? "&" : "?"}live` : "");
    const fresh = parsed(await (await request(path)).text()).firstElementChild;
    if (number !== loads) return;
    $("#offline").hidden = true;
    // If nothing was there to be read, a diff that has come since is shown at once.
    if (live && $("[data-read]", fresh) && !$("[data-read]")) return load();
    live ? refresh(fresh) : replace(fresh);
  } catch (error) {
    if (number !== loads) return;
    if (live) {
      $("#offline").replaceChildren(element("span", {}, ...withCode(inFull(error))));
      $("#offline").hidden = false;
    } else showError(error);
  }
  shown = wanted;
  // A slow server is asked less often, so that it is idle most of the time.
  const every = Number($(".page").dataset.every) * 1000;
  if (every) timer = setTimeout(poll, Math.max(every, live ? 5 * (performance.now() - began) : 0));
}

export function poll() {
  if (document.hidden || isLoading() || !$(".page").dataset.every) return;
  load({ live: !$(".page.error") });
}

function replace(fresh) {
  main.replaceChildren(fresh);
  announce();
}

function refresh(fresh) {
  const isOutdated = $("[data-read]")?.dataset.read !== $("[data-read]", fresh)?.dataset.read;
  update($(".page"), fresh, isOutdated ? "[data-keep], [data-read]" : "[data-keep]");
  announce();
}

function announce() {
  document.title = `${$(".page").dataset.title} · cyberine`;
  fillForms();
  document.dispatchEvent(new Event("shown"));
}

function showError(error) {
  const words = element("p", {}, ...withCode(error.hint ?? ""));
  const heading = element("h2", {}, ...withCode(sentence(error.message)));
  const page = element("div", { className: "page error" }, element("div", { className: "empty" }, heading, words));
  Object.assign(page.dataset, { title: "Error" }, error.isOffline && { every: 3 });
  replace(page);
}

export async function navigate() {
  rememberPlace();
  const link = location.hash.match(/^#link=(\w+)$/)?.[1];
  if (link) history.replaceState(null, "", "#/board");
  try {
    if (link || !$(".page")) await signIn(link);
  } catch (error) {
    return showError(error);
  }
  const tab = document.activeElement.closest(".tabs a")?.id;
  await load();
  const place = recall("places")?.[address()];
  const isSame = place && place.version === $(".page").dataset.version;
  const stops = new Map($$("[data-stop]").map((one) => [nameOf(one), one]));
  const stop = isSame && stops.get(place.stops.find((one) => stops.has(one)));
  scrollTo(0, isSame ? place.top : 0);
  (stop || $("[data-first]") || document.getElementById(tab) || main).focus({ preventScroll: !stop });
}

// A row that no longer needs the user counts as another, so that the place moves to the next.
const nameOf = (stop) => `${stop.getAttribute("href") ?? stop.id} ${"needsYou" in stop.dataset}`;

function rememberPlace() {
  if (!shown) return;
  const stops = $$("a[data-stop], [id][data-stop]");
  const at = stops.indexOf(document.activeElement);
  const onwards = at < 0 ? [] : [...stops.slice(at, at + 50), ...stops.slice(0, 1)];
  const place = { top: scrollY, version: $(".page").dataset.version, stops: onwards.map(nameOf) };
  const others = Object.entries(recall("places") ?? {}).filter(([path]) => path !== shown);
  remember("places", Object.fromEntries([...others.slice(-PLACES_KEPT), [shown, place]]));
}

export function go(path) {
  document.activeElement.closest("input, textarea")?.blur(); // or it would take the next keys
  if (address() === path) return load();
  loads++; // an update that is on its way is for the page that is being left
  location.hash = path;
}

history.scrollRestoration = "manual";
addEventListener("pagehide", rememberPlace);
document.addEventListener("visibilitychange", poll);
$("#search").onsubmit = (event) => {
  event.preventDefault();
  go(`/search?${new URLSearchParams(new FormData(event.target))}`);
};

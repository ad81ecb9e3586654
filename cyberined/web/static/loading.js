// What a run's page fetches later: the parts of long diffs, images, and artifacts to save.

import { request } from "./connection.js";
import { $, $$, element, parsed } from "./dom.js";
import { attempt, pause } from "./messages.js";

const fetched = (path) => request($("[data-run]").dataset.run + path);
const nearby = new IntersectionObserver(
  (entries) => entries.filter((one) => one.isIntersecting).forEach((one) => load(one.target)),
  { rootMargin: "1500px", scrollMargin: "1500px" },
);
const watched = new Set();

async function load(holder) {
  nearby.unobserve(holder);
  const { part, picture, name } = holder.dataset;
  try {
    const reply = await fetched(part ?? picture);
    holder.replaceChildren(part ? parsed(await reply.text()) : await drawn(await reply.blob(), name));
    holder.dispatchEvent(new Event("loaded", { bubbles: true }));
  } catch (error) {
    const retry = element("button", { onclick: () => load(holder) }, "Try again");
    const words = `This cannot be shown: ${error.message.replace(/\.$/, "")}. `;
    holder.replaceChildren(element("p", { className: "notice red" }, words, retry));
  }
  holder.style.minHeight = "";
}

// An image is an agent's file, so the browser is only ever given its pixels.
async function drawn(file, name) {
  const image = await createImageBitmap(file);
  const canvas = element("canvas", { width: image.width, height: image.height, role: "img", ariaLabel: name });
  canvas.getContext("2d").drawImage(image, 0, 0);
  return canvas;
}

async function save({ save: path, name }) {
  const href = URL.createObjectURL(await (await fetched(path)).blob());
  element("a", { href, download: name.split("/").pop() }).click();
  pause(60).then(() => URL.revokeObjectURL(href));
}

document.addEventListener("shown", () => {
  for (const holder of watched) {
    if (!holder.isConnected && watched.delete(holder)) nearby.unobserve(holder);
  }
  for (const holder of $$("[data-part], [data-picture]").filter((one) => !watched.has(one))) {
    holder.style.minHeight = `calc(${holder.dataset.lines ?? 1} * var(--line))`;
    watched.add(holder);
    nearby.observe(holder);
  }
});

addEventListener("click", ({ target }) => {
  if (target.matches("[data-save]")) attempt(target, () => save(target.dataset));
  const jump = target.closest("[data-jump]");
  const file = jump && $(`[data-file="${jump.dataset.jump}"]`, jump.closest(".diff"));
  if (file) {
    file.open = true;
    file.scrollIntoView();
    $("summary", file).focus({ preventScroll: true });
  }
});

// Diffs: loading their parts as they come near, and comments on their lines.

import { request } from "./connection.js";
import { $, $$, element, parsed } from "./dom.js";
import { fillForms, recall, remember } from "./drafts.js";

const currentRun = () => $("[data-run]")?.dataset.run;
export const commentsOn = (run) => recall(`comments ${run}`) ?? [];
export const setComments = (run, comments) => remember(`comments ${run}`, comments);

// A comment is for the candidate whose diff it is on. The form says which one is being told.
export function commentsToSend() {
  const chosen = $("#tell select");
  const isCandidate = (name) => [...chosen.options].some((option) => option.value === name);
  const isDue = ({ name }) => !chosen || (isCandidate(name) ? name : "") === chosen.value;
  return commentsOn(currentRun()).filter((one) => one.text.trim() && isDue(one));
}

const nearby = new IntersectionObserver(
  (entries) => entries.filter((one) => one.isIntersecting).forEach((one) => load(one.target)),
  { rootMargin: "1500px", scrollMargin: "1500px" },
);

async function load(part) {
  nearby.unobserve(part);
  const { name, digest } = part.closest(".diff").dataset;
  const { file } = part.closest(".file").dataset;
  const query = new URLSearchParams({ name, digest, file, start: part.dataset.start });
  try {
    const reply = await request(`${currentRun()}/part?${query}`);
    part.replaceChildren(parsed(await reply.text()));
    part.style.minHeight = "";
    placeComments(part.closest(".diff"));
  } catch (error) {
    const retry = element("button", { onclick: () => load(part) }, "Try again");
    const words = `These lines could not be loaded: ${error.message}. `;
    part.replaceChildren(element("p", { className: "notice red" }, words, retry));
  }
}

export function prepareDiffs() {
  nearby.disconnect();
  for (const part of $$(".part[data-start]:empty")) {
    part.style.minHeight = `calc(${part.dataset.lines} * var(--line))`;
    nearby.observe(part);
  }
  $$(".diff").forEach(placeComments);
}

function placeComments(diff) {
  for (const one of commentsOn(currentRun())) {
    if (one.digest !== diff.dataset.digest || one.name !== diff.dataset.name) continue;
    const side = one.removed ? "old" : "new";
    const line = $(`[data-file="${one.file}"] [data-${side}="${one.line}"]`, diff)?.parentElement;
    if (line && !line.nextElementSibling?.matches(".comment")) line.after(editorFor(one));
  }
}

function editorFor(comment) {
  const run = currentRun();
  const text = element("textarea", {
    value: comment.text,
    rows: 2,
    placeholder: "What should change here?",
    ariaLabel: `Your comment on line ${comment.line}`,
    oninput() {
      comment.text = text.value;
      setComments(run, commentsOn(run));
      address(run, comment.name);
      listComments();
    },
    onkeydown(event) {
      if (event.key !== "Escape" && !(event.key === "Enter" && (event.ctrlKey || event.metaKey))) return;
      $("button", editor.previousElementSibling).focus();
      if (!text.value.trim()) discard(comment);
    },
  });
  const remove = element("button", { className: "plain", onclick: () => discard(comment) }, "Remove");
  const editor = element("div", { className: "comment", comment }, text, remove);
  return editor;
}

function address(run, name) {
  remember(run, { ...recall(run), name });
  fillForms();
}

function discard(comment) {
  setComments(currentRun(), commentsOn(currentRun()).filter((one) => one !== comment));
  $$(".comment").find((editor) => editor.comment === comment)?.remove();
  listComments();
}

function commentOn(line) {
  if (!line.nextElementSibling?.matches(".comment")) {
    const removed = line.matches(".removed");
    const comment = {
      ...line.closest(".file").dataset,
      name: line.closest(".diff").dataset.name,
      digest: line.closest(".diff").dataset.digest,
      line: Number($("button", line).dataset[removed ? "old" : "new"]),
      removed,
      code: $("code", line).textContent.slice(0, 300),
      text: "",
    };
    setComments(currentRun(), [...commentsOn(currentRun()), comment]);
    line.after(editorFor(comment));
  }
  $("textarea", line.nextElementSibling).focus();
}

export function listComments() {
  const written = commentsOn(currentRun()).filter((one) => one.text.trim());
  const list = $("#comments");
  $("#unsent").hidden = !written.length || !$("[data-read]");
  const later = list ? "" : ". Send once the run is at rest.";
  $("#unsent span").textContent = `${written.length} unsent comment${written.length > 1 ? "s" : ""}${later}`;
  $("#unsent button").hidden = !list;
  const due = commentsToSend();
  const shown = JSON.stringify([written, due]);
  if (!list || list.shown === shown) return;
  list.shown = shown;
  list.replaceChildren(
    ...written.map((one) => {
      const place = `${one.path}:${one.line}`;
      const note = due.includes(one) ? "" : ` (stays here: it is for ${one.name || "the result"})`;
      const onclick = () => discard(one);
      return element(
        "li",
        { className: note ? "quiet" : "" },
        element("span", { className: "grow prose" }, element("code", {}, place), ` ${one.text}${note}`),
        element("button", { type: "button", className: "plain", onclick }, "Remove"),
      );
    }),
  );
}

addEventListener("change", listComments);
addEventListener("click", ({ target }) => {
  if (target.matches(".line > button")) commentOn(target.parentElement);
  if (target.matches("#unsent button")) $("#tell textarea").focus();
  const jump = target.closest("[data-jump]");
  const file = jump && $(`[data-file="${jump.dataset.jump}"]`, jump.closest(".diff"));
  if (file) {
    file.open = true;
    file.scrollIntoView();
    $("summary", file).focus({ preventScroll: true });
  }
});

// Showing the page that the address names, keeping it up to date, and acting on its buttons.

import "./start.js";
import { attempt, confirmed, inFull, pause, say } from "./messages.js";
import { address, go, navigate, poll } from "./navigation.js";
import { Refusal, request } from "./connection.js";
import { followConversation } from "./conversation.js";
import { commentsOn, commentsToSend, listComments, prepareDiffs, setComments } from "./diff.js";
import { $, $$, element, parsed, update, withCode } from "./dom.js";
import { fieldsOf, fillForms, recall, remember } from "./drafts.js";

// By run, the version that the user has looked at. Buttons act on that one, until the user asks
// for a later one or gives a command.
const seen = new Map();
// By id, the commands that have not ended, each with what was typed for it.
const pending = recall("pending") ?? {};
const isPending = (run) => Object.values(pending).some((one) => one.run === run);
document.addEventListener("shown", () => {
  const { run, version, active } = $(".page").dataset;
  const isLookedAt = $("[data-read]") || (active === undefined && !isPending(run));
  if (run && isLookedAt && !seen.has(run)) seen.set(run, version);
  $("#changed").hidden = !seen.has(run) || seen.get(run) === version;
  prepareDiffs();
  listComments();
  followConversation();
});

async function command(verb, fields, question) {
  const { run, version: latest } = $(".page").dataset;
  const version = seen.get(run) ?? latest;
  if (verb !== "tell" && Object.values(pending).some((one) => one.run === run && one.verb === verb)) {
    throw new Refusal(`\`${verb}\` is under way already`, "Wait for it to end.");
  }
  question ||= warningFor(verb, fields, run);
  if (question && !(await confirmed(question))) return;
  const comments = verb === "tell" ? commentsToSend() : [];
  if (verb === "tell" && !fields.text.trim() && !comments.length) {
    throw new Refusal("there is nothing to send", "Write something, or comment on a line of a diff.");
  }
  const sent = comments.map(({ path, line, removed, code, text }) => ({ path, line, removed, code, text }));
  const reply = await request(run, { body: { ...fields, verb, version, comments: sent } });
  const { command: id } = await reply.json();
  pending[id] = { run, verb, version, comments, text: fields.text, recipient: fields.name };
  remember("pending", pending);
  if (verb === "tell") {
    remember(run, { ...recall(run), text: "", name: "" });
    setComments(run, commentsOn(run).filter((one) => !comments.includes(one)));
  }
  seen.delete(run);
  go(run);
  follow(id);
}

function warningFor(verb, { name }, run) {
  const { winner } = $(".page").dataset;
  if (verb === "tell" && name && winner && name !== winner) {
    return { confirm: `This goes to ${name}, whose work may then replace the result by ${winner}.`, label: "Send" };
  }
  if (["land", "pick"].includes(verb) && commentsOn(run).some((one) => one.text.trim())) {
    return { confirm: "You have comments that are not sent. The work lands without them.", label: "Go on" };
  }
  return null;
}

// Waits for a command's end. If it is refused, what was typed for it comes back.
async function follow(id) {
  const { run, verb, version, comments, text, recipient } = pending[id];
  const name = decodeURIComponent(run.split("/").pop());
  const message = say(`Sent \`${verb}\` to ${name}.`, "cyan");
  pause(6).then(() => message.remove());
  let outcome;
  while (!outcome?.ended) {
    try {
      outcome = await (await request(`/commands/${id}`)).json();
      if (!outcome.ended) await pause(0.5);
    } catch (error) {
      if (error.isOffline) await pause(3);
      else outcome = { ended: true, error };
    }
  }
  delete pending[id];
  remember("pending", pending);
  message.remove();
  const isHere = $(".page")?.dataset.run === run;
  const linkTo = (path, words) => element("a", { href: `#${path}` }, words);
  if (outcome.error) {
    const both = [text, recall(run)?.text].filter(Boolean).join("\n\n");
    remember(run, { ...recall(run), text: both, ...(verb === "tell" && { name: recipient }) });
    setComments(run, [...comments, ...commentsOn(run)]);
    seen.set(run, version);
    say(`${inFull(outcome.error)} `, "red", isHere ? "" : linkTo(run, name));
  } else if (outcome.path !== run) {
    say("Your request became a new run. ", "cyan", linkTo(outcome.path, "Open it"));
  }
  if (isHere) poll();
}

addEventListener("click", ({ target }) => {
  if (!target.matches("button[data-verb]")) return;
  const { verb, name, confirm } = target.dataset;
  attempt(target, () => command(verb, { name }, confirm && { confirm, label: target.textContent }));
});

// An artifact is an agent's file. It is only ever drawn as pixels, or saved.
async function useArtifact(button) {
  const row = button.closest("[data-artifact]");
  const name = row.dataset.artifact;
  const reply = await request(`${$(".page").dataset.run}/artifact?${new URLSearchParams({ name })}`);
  const file = await reply.blob();
  if (button.dataset.use === "save") {
    const href = URL.createObjectURL(file);
    element("a", { href, download: name.split("/").pop() }).click();
    pause(60).then(() => URL.revokeObjectURL(href));
    return;
  }
  const image = await createImageBitmap(file);
  const canvas = element("canvas", { width: image.width, height: image.height, role: "img", ariaLabel: name });
  canvas.getContext("2d").drawImage(image, 0, 0);
  row.append(element("div", { className: "picture" }, canvas));
  button.remove();
}

addEventListener("click", ({ target }) => {
  if (target.matches("button[data-use]")) attempt(target, () => useArtifact(target));
});

addEventListener("submit", (event) => {
  const form = event.target;
  const action = {
    command: () => command(form.dataset.verb, fieldsOf(form)),
    find: () => go(`${form.dataset.path}/${encodeURIComponent(fieldsOf(form).id.trim())}`),
  }[form.dataset.form];
  if (!action) return;
  event.preventDefault();
  attempt(form, action);
});

$("#changed button").onclick = () => {
  const { run } = $(".page").dataset;
  seen.delete(run);
  $$("#messages .red").forEach((old) => old.remove());
  const isOfDiff = $("[data-read]") || !$("#tab-changes") || !$("#do-land");
  go(isOfDiff ? address() : `${run}?tab=changes`);
};

// Keys

function step(by) {
  const from = document.activeElement;
  const stops = $$("[data-stop]").filter((one) => !one.closest("details:not([open])"));
  const next = (one) => from.compareDocumentPosition(one) & Node.DOCUMENT_POSITION_FOLLOWING;
  const stop = by > 0 ? stops.find(next) : stops.findLast((one) => one !== from && !next(one));
  stop?.focus();
}

const showKeys = () => $("#keys").showModal();
$("#show-keys").onclick = showKeys;

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Enter" && (event.ctrlKey || event.metaKey)) return target.form?.requestSubmit();
  if (target.closest("input, textarea, select")) return key === "Escape" && target.blur();
  if (event.ctrlKey || event.metaKey || event.altKey || $("dialog[open]")) return;
  const action = {
    j: () => step(1),
    k: () => step(-1),
    b: () => go("/board"),
    n: () => go("/new"),
    r: () => $("#tell textarea")?.focus(),
    "?": showKeys,
    ...Object.fromEntries($$(".tabs a").map((tab, at) => [at + 1, () => tab.click()])),
    ...(target.closest(".lines") && { ArrowDown: () => step(1), ArrowUp: () => step(-1) }),
  }[key];
  if (!action) return;
  event.preventDefault();
  action();
});

addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", poll);
await navigate();
Object.keys(pending).forEach(follow);

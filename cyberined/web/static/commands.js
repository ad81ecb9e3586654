// Giving a run a command, following that to its end, and going on to the next run in the inbox.

import { draftsOn, draftsToSend, setDrafts, unsentOn } from "./comments.js";
import { Refusal, request } from "./connection.js";
import { $, $$, element } from "./dom.js";
import { fieldsOf, recall, remember } from "./drafts.js";
import { attempt, confirmed, inFull, pause, say } from "./messages.js";
import { address, go, poll } from "./navigation.js";
import { expectChangesWhile, forgetVersion, markOutdated, restoreVersion, versionSeen } from "./versions.js";

// By key, the commands that have not ended, each with what was typed for it.
const pending = recall("pending") ?? {};
const pendingOn = (run) => Object.values(pending).find((one) => one.run === run);
const linkTo = (path, words) => element("a", { href: `#${path}` }, words);
let isFollowing = false;
let lastSent = null;

async function command({ verb, label, question }, fields) {
  const { run, title, needsYou } = $(".page").dataset;
  const drafts = verb === "tell" ? draftsToSend() : [];
  if (verb === "tell" && !fields.text.trim() && !drafts.length) {
    throw new Refusal("there is nothing to send", "Write something, or comment on a line of a diff.");
  }
  const confirm = [question, warningFor(verb, fields, run)].filter(Boolean).join(" ");
  if (confirm && !(await confirmed({ confirm, label }))) return;

  // Until a command is known to have arrived, sending it again cannot make it count twice.
  const nonce = recall(`nonce ${run}`) ?? crypto.randomUUID();
  remember(`nonce ${run}`, nonce);
  const version = versionSeen(run);
  const comments = drafts.map((one) => one.comment);
  const edits_shown = $$("[data-edits]").map((diff) => diff.dataset.edits);
  const body = { ...fields, verb, version, nonce, comments, edits_shown };
  const reply = await request(run, { body }).catch((error) => {
    if (error.isOutdated) markOutdated(run);
    throw error;
  });
  pending[(await reply.json()).key] = { run, title, verb, version, nonce, drafts, fields };
  remember("pending", pending);
  remember(`nonce ${run}`, undefined);
  if (verb === "tell") {
    remember(run, undefined);
    setDrafts(run, draftsOn(run).filter((one) => !drafts.includes(one)));
  }
  markPending();
  followCommands();

  const from = address();
  const next = needsYou === undefined ? null : await neighbourInInbox(run, 1).catch(() => null);
  const isCleared = needsYou !== undefined && !next;
  lastSent?.remove();
  const sent = (lastSent = say(`Sent \`${verb}\` to `, "cyan", linkTo(run, title), isCleared ? ". Nothing else needs you." : "."));
  pause(6).then(() => sent.remove());
  forgetVersion(run); // only now, as each update of the page that is being left would note it again
  if (address() === from) go(next ?? `${run}?tab=${$("#conversation") ? "conversation" : "overview"}`);
}

function warningFor(verb, { name }, run) {
  const { winner } = $(".page").dataset;
  if (verb === "tell") {
    const isToRival = name && winner && name !== winner;
    return isToRival && `This goes to ${name}, whose work may then replace the result by ${winner}.`;
  }
  return verb !== "undo" && unsentOn(run).length && "You have comments that are not sent, and this goes on without them.";
}

// Finds the next or the previous run that needs the user and has been given no command.
export async function neighbourInInbox(run, by) {
  const runs = await (await request("/inbox")).json();
  if (by < 0) runs.reverse();
  const at = runs.indexOf(run) + 1;
  return [...runs.slice(at), ...runs.slice(0, at)].find((one) => one !== run && !pendingOn(one));
}

// One loop asks about all of them, as a browser has only six connections to the server.
export async function followCommands() {
  if (isFollowing) return;
  isFollowing = true;
  while (Object.keys(pending).length) {
    await pause(0.5);
    for (const [key, given] of Object.entries(pending)) {
      const outcome = await request(`${given.run}/commands/${key}`)
        .then((reply) => reply.json())
        .catch((error) => ({ ended: !error.isOffline, error }));
      if (!outcome.ended) continue;
      delete pending[key];
      remember("pending", pending);
      report(given, outcome);
    }
  }
  isFollowing = false;
}

// Says how a command has ended. If it was refused, what was typed for it comes back.
function report({ run, title, verb, version, nonce, drafts, fields }, { error, path, needs_you }) {
  const isHere = $(".page")?.dataset.run === run;
  if (isHere) for (const button of $$(`button[data-verb="${verb}"]`)) button.disabled = false;
  if (error && verb === "tell") {
    const text = [fields.text, recall(run)?.text].filter(Boolean).join("\n\n");
    remember(run, { ...fields, text });
    remember(`nonce ${run}`, nonce);
    setDrafts(run, [...drafts, ...draftsOn(run)]);
  }
  if (error) {
    restoreVersion(run, version);
    say(`${inFull(error)} `, "red", isHere ? "" : linkTo(run, title));
  } else if (path !== run) say("Your request became a new run. ", "cyan", linkTo(path, "Open it"));
  else if (needs_you && !isHere) say("", "yellow", linkTo(run, title), " needs you again.");
  poll();
}

expectChangesWhile(pendingOn);

// A reminder ends once its run is opened.
document.addEventListener("shown", () => {
  for (const link of $$("#messages .yellow a")) {
    if (link.hash.slice(1) === $(".page").dataset.run) link.closest(".notice").remove();
  }
  markPending();
});

// A run reads as handled as soon as it is given a command, and takes no second one of that kind.
function markPending() {
  for (const { run, verb } of Object.values(pending)) {
    if (run !== $(".page").dataset.run) continue;
    for (const button of $$(`button[data-verb="${verb}"]`)) button.disabled = true;
    $("#tell [data-first]")?.removeAttribute("data-first"); // or an answered question takes the keys
  }
  for (const row of $$("a[data-needs-you]").filter((one) => pendingOn(one.hash.slice(1)))) {
    row.classList.add("handled");
    delete row.dataset.needsYou;
    Object.assign($(".state", row), { className: "state cyan", textContent: "under way" });
  }
}

addEventListener("click", ({ target }) => {
  const button = target.closest("button[data-verb]");
  if (!button) return;
  const fields = { name: button.dataset.name, force: "force" in button.dataset };
  attempt(button, () => command(button.dataset, fields));
});

addEventListener("submit", (event) => {
  const form = event.target;
  if (form.dataset.form !== "command") return;
  event.preventDefault();
  attempt(form, () => command(form.dataset, fieldsOf(form)));
});

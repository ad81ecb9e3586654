// The form that starts a run or a backlog. The server says which settings are in force.

import { request } from "./connection.js";
import { $, $$, element, parsed, withCode } from "./dom.js";
import { fieldsOf, recall, remember } from "./drafts.js";
import { attempt, inFull, pause, say } from "./messages.js";
import { go } from "./navigation.js";

// As `StartForm.order_inputs`, which refuses an order that was made for other values.
const ORDER_INPUTS = ["repository", "task", "target", "order"];
const TYPING_SECONDS = 0.4;
let settingsAsked = 0;

const save = (form) => remember("start", fieldsOf(form));
const bodyOf = (form) => ({ ...fieldsOf(form), shown_target: $(".settings", form)?.dataset.target ?? "" });
const needsOrder = (form) => form.elements.kind.value === "backlog" && !$("[data-can-start]", form);

// Settings

async function showSettings(form, delay = 0) {
  const [number, panel] = [++settingsAsked, $("#in-force", form)];
  panel.setAttribute("aria-busy", "true");
  if (!panel.firstChild) panel.append("Reading the settings…");
  await pause(delay);
  if (number !== settingsAsked) return;
  const content = await request("/new/settings", { body: { ...fieldsOf(form), task: "" } })
    .then(async (reply) => parsed(await reply.text()))
    .catch((error) => element("p", { className: "notice red" }, element("span", {}, ...withCode(inFull(error)))));
  if (number !== settingsAsked) return;
  panel.replaceChildren(content);
  panel.removeAttribute("aria-busy");
}

function clearOverrides(form) {
  for (const field of $("#overrides", form).elements) field.value = "";
  $("#in-force", form).replaceChildren();
}

// A backlog's order

function showButtons(form) {
  const isOrdering = Boolean(form.elements.ordering.value) && !$("#order", form).firstChild;
  $("#ordering", form).hidden = !isOrdering;
  $("#show-order", form).hidden = !needsOrder(form) || isOrdering;
  for (const one of $$("[data-starts]", form)) one.hidden = needsOrder(form);
}

function dropOrder(form) {
  const { ordering } = form.elements;
  if (ordering.value) request(`/new/orderings/${ordering.value}/cancel`, { body: {} }).catch(() => {});
  ordering.value = "";
  $("#order", form).replaceChildren();
  $("#ordering-time", form).textContent = "";
  save(form);
  showButtons(form);
}

async function askForOrder(form) {
  if (!$("#ordering", form).hidden) return;
  dropOrder(form);
  const body = bodyOf(form);
  const { key } = await (await request("/new/orderings", { body })).json();
  form.elements.ordering.value = key;
  if (ORDER_INPUTS.some((name) => body[name] !== form.elements[name].value)) return dropOrder(form);
  save(form);
  followOrder(form);
}

// Waits for the order and shows it, unless the user has dropped it or left the page by then.
async function followOrder(form) {
  const key = form.elements.ordering.value;
  const isWanted = () => key && form.isConnected && form.elements.ordering.value === key;
  showButtons(form);
  while (isWanted() && !$("#order", form).firstChild) {
    try {
      const reply = await request(`/new/orderings/${key}`);
      const content = await reply.text();
      if (!isWanted()) return;
      if (reply.status === 202) $("#ordering-time", form).textContent = `${JSON.parse(content).seconds} s`;
      else $("#order", form).replaceChildren(parsed(content));
    } catch (error) {
      if (error.isOffline) await pause(3);
      else if (isWanted()) {
        say(inFull(error), "red");
        dropOrder(form);
      }
    }
  }
  showButtons(form);
  if (isWanted()) $("#order", form).scrollIntoView({ block: "nearest" });
}

// Starting

async function start(form, button) {
  const body = { ...bodyOf(form), autopilot: button?.name === "autopilot" };
  const { path, notices } = await (await request("/runs", { body })).json();
  remember("start", { repository: body.repository });
  if (notices.length) {
    const message = say(notices.map((one) => inFull({ message: one })).join(""), "");
    pause(12).then(() => message.remove());
  }
  go(path);
}

addEventListener("submit", (event) => {
  const form = event.target;
  if (form.id !== "start") return;
  event.preventDefault();
  attempt(form, async () => {
    try {
      await (needsOrder(form) ? askForOrder(form) : start(form, event.submitter));
    } catch (error) {
      showSettings(form); // the cause may be that they have changed
      throw error;
    }
  });
});

addEventListener("input", ({ target: { form, name, type } }) => {
  if (form?.id !== "start") return;
  if (name === "repository") clearOverrides(form);
  if (ORDER_INPUTS.includes(name)) dropOrder(form);
  if (name !== "task") showSettings(form, type === "text" ? TYPING_SECONDS : 0);
  showButtons(form);
});

addEventListener("click", ({ target }) => target.id === "stop-ordering" && dropOrder(target.form));

// The user may have switched branches or edited the settings in another window.
addEventListener("focus", () => $("#start") && showSettings($("#start")));

document.addEventListener("shown", () => {
  const form = $("#start");
  if (!form) return;
  // The draft's repository may be gone, and the form has then fallen back to another.
  const drafted = recall("start")?.repository;
  if (drafted && drafted !== form.elements.repository.value) {
    clearOverrides(form);
    dropOrder(form);
  }
  showSettings(form);
  followOrder(form);
});

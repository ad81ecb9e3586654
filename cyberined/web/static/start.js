// The form that starts a run.

import { request } from "./connection.js";
import { fieldsOf, remember } from "./drafts.js";
import { attempt, inFull, pause, say } from "./messages.js";
import { go } from "./navigation.js";

async function start(form, button) {
  const fields = fieldsOf(form);
  const body = { ...fields, autopilot: button?.name === "autopilot" };
  const { path, notices } = await (await request("/runs", { body })).json();
  remember("start", { ...fields, task: "" });
  if (notices.length) {
    const message = say(notices.map((one) => inFull({ message: one })).join(""), "");
    pause(12).then(() => message.remove());
  }
  go(path);
}

addEventListener("submit", (event) => {
  if (event.target.dataset.form !== "start") return;
  event.preventDefault();
  attempt(event.target, () => start(event.target, event.submitter));
});

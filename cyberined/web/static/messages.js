// Telling the user what has happened, and asking them to confirm.

import { $, $$, element, withCode } from "./dom.js";

export const sentence = (words) => words[0].toUpperCase() + words.slice(1);
export const inFull = ({ message, hint }) => `${sentence(message).replace(/\.$/, "")}. ${hint ?? ""}`;
export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

export function say(words, colour, ...more) {
  const close = element("button", { className: "plain", onclick: () => message.remove() }, "Close");
  const text = element("span", {}, ...withCode(words), ...more);
  const message = element("p", { className: `notice ${colour}` }, text, close);
  $("#messages").append(message);
  return message;
}

// Runs what a button or a form asks for, once at a time, and shows any refusal.
export async function attempt(control, action) {
  if (control.isBusy) return;
  control.isBusy = true;
  $$("#messages .red").forEach((old) => old.remove());
  try {
    await action();
  } catch (error) {
    say(inFull(error), "red");
  } finally {
    control.isBusy = false;
  }
}

export function confirmed({ confirm, label }) {
  const dialog = $("#confirm");
  $("#question").textContent = confirm;
  $("[value=yes]", dialog).textContent = label;
  dialog.returnValue = "";
  dialog.showModal();
  $("[value=yes]", dialog).focus();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

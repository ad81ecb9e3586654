// What the user has typed and not yet sent. It outlasts updates, refusals and reloads.

import { $$ } from "./dom.js";

const values = JSON.parse(sessionStorage.getItem("drafts") ?? "{}");

export const recall = (key) => values[key];

export function remember(key, value) {
  values[key] = value;
  try {
    sessionStorage.setItem("drafts", JSON.stringify(values));
  } catch {
    // It is too large to outlast a reload, but this page still has it.
  }
}

export const fieldsOf = (form) => Object.fromEntries(new FormData(form));

export function fillForms() {
  for (const form of $$("form[data-draft]")) {
    for (const [name, value] of Object.entries(recall(form.dataset.draft) ?? {})) {
      const field = form.elements[name];
      if (field && field.value !== value) field.value = value;
      if (field?.selectedIndex < 0) field.selectedIndex = 0;
    }
  }
}

addEventListener("input", ({ target: { form } }) => {
  if (form?.dataset.draft) remember(form.dataset.draft, fieldsOf(form));
});

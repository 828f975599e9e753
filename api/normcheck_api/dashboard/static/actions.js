// Buttons and filters.

import { attempt, postOnce, refusal, refuse } from "./posting.js";

async function act(button) {
  const answer = await postOnce(button, button.dataset.post);
  if (button.dataset.post.endsWith("/rerun")) return `/ui/jobs/${answer.id}`;
  dispatchEvent(new Event("pollnow"));
}

function copy(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  // `navigator.clipboard` does not exist on a lab's plain HTTP.
  button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

addEventListener("click", ({ target, detail: clicks }) => {
  const button = target.closest("button");
  if (target === refusal) refuse(null);
  if (button && "copy" in button.dataset) copy(button);
  // Under the second click of a double click, the page may have changed.
  if (button?.dataset.post && clicks < 2) attempt(button, () => act(button));
});

addEventListener("answered", () => refusal.hasAttribute("data-passing") && refuse(null));

// Back may bring the page as it was left.
addEventListener("pageshow", () => {
  for (const button of document.querySelectorAll("[aria-busy]")) button.ariaBusy = null;
});

// An empty filter is left out of the address.
addEventListener("formdata", ({ target, formData }) => {
  if (!target.matches(".filters")) return;
  const filled = [...formData].filter(([, value]) => value.trim());
  for (const name of new Set(formData.keys())) formData.delete(name);
  for (const [name, value] of filled) formData.append(name, value.trim());
});

// The form for a new job.

import { attempt, postOnce, refuse, Unreachable } from "./posting.js";

const form = document.getElementById("submit");

// A field that takes several values has the pattern that finds them.
function valuesOf({ type, files, checked, value, dataset }) {
  if (type === "file") return files;
  if (type === "checkbox" ? !checked : !value.trim()) return [];
  return (dataset.items && value.match(new RegExp(dataset.items, "g"))) || [value];
}

function filled() {
  const data = new FormData();
  for (const input of form.querySelectorAll("input")) {
    for (const value of valuesOf(input)) data.append(input.name, value);
  }
  return data;
}

// A browser sends a file only as it was when it was chosen, and tells of a change as it does of a broken network.
async function requireUnchanged() {
  for (const input of form.querySelectorAll("[type=file]")) {
    for (const file of [...input.files]) {
      await file.slice(0, 1).arrayBuffer().catch(() => {
        input.value = "";
        reveal(input);
        throw new Error(`${file.name} has changed on disk since it was chosen. Choose it again.`);
      });
    }
  }
}

function reveal(input) {
  input.closest("details")?.setAttribute("open", "");
}

// The service names flags, and the form has a field for each.
function inTheFormsWords(message) {
  return message.replace(/(?<![\w-])--([a-z][a-z0-9-]*)/g, (flag, name) => {
    const input = form.querySelector(`[name=${name.replaceAll("-", "_")}][data-label]`);
    if (input) reveal(input);
    return input ? `“${input.dataset.label}”` : flag;
  });
}

async function submit(button) {
  const data = filled();
  if (!data.has("target")) throw new Error("tick at least one target.");
  for (const row of form.querySelectorAll("#originals li")) {
    const [model, ...others] = [...row.querySelectorAll("input")].map((input) => input.files.length);
    if (!model && others.some(Boolean)) throw new Error("an original has its other files, but not its model.");
  }
  await requireUnchanged();
  const progress = form.querySelector("progress");
  progress.hidden = false;
  try {
    return `/ui/jobs/${(await postOnce(button, "/jobs", data, progress)).id}`;
  } catch (error) {
    if (error instanceof Unreachable) await requireUnchanged();
    else error.message = inTheFormsWords(error.message);
    throw error;
  } finally {
    progress.hidden = true;
  }
}

function addOriginal() {
  const list = form.querySelector("#originals ol");
  const row = list.appendChild(list.firstElementChild.cloneNode(true));
  for (const input of row.querySelectorAll("input")) input.value = "";
  return row;
}

// On Back, a browser fills fields in by their order. It cannot know of rows that were added, or targets that have gone.
function remember() {
  const targets = [...form.querySelectorAll(".targets :checked")].map((input) => input.value);
  history.replaceState({ targets, originals: form.querySelectorAll("#originals li").length }, "");
}

function restore({ targets = [], originals = 1 }) {
  while (form.querySelectorAll("#originals li").length < originals) addOriginal();
  for (const target of targets) {
    if (!document.getElementById(`target-${target}`)) {
      const label = Object.assign(document.createElement("label"), { id: `target-${target}`, className: "tick away" });
      label.append(Object.assign(document.createElement("input"), { type: "checkbox", name: "target", value: target }), target);
      form.querySelector(".targets").append(label);
    }
    document.getElementById(`target-${target}`).querySelector("input").checked = true;
  }
}

// A model may be dropped anywhere on the page but on another file field.
function drop(event) {
  if (!event.dataTransfer.types.includes("Files") || event.target.matches(".fields input")) return;
  event.preventDefault();
  if (event.type !== "drop") return;
  const isOne = event.dataTransfer.files.length === 1;
  if (isOne) form.querySelector(".drop input").files = event.dataTransfer.files;
  refuse(isOne ? null : "Drop one file: the model. Its other files go under “Inputs, limits and labels”.");
}

if (form) {
  restore(history.state ?? {});
  form.addEventListener("change", ({ target }) => {
    remember();
    // A text field tells of its change as the button is pressed, and that must not move.
    if (target.type !== "text") refuse(null);
  });
  form.querySelector("[data-add-original]").addEventListener("click", () => {
    addOriginal().querySelector("input").focus();
    remember();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const button = form.querySelector("button.primary");
    attempt(button, () => submit(button));
  });
  for (const type of ["dragover", "drop"]) addEventListener(type, drop);
  // What the browser has filled in again must not be sent unseen.
  addEventListener("pageshow", () => setTimeout(() => {
    for (const input of form.querySelectorAll("input")) {
      if (input.type === "checkbox" ? input.checked : input.value !== input.defaultValue) reveal(input);
    }
  }));
}

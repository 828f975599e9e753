// Buttons and forms. They call the REST routes, so the roles and limits of those apply.

const refusal = document.getElementById("refusal");

// `fetch` cannot tell how much of an upload is done.
function post(path, body = null, progress = null) {
  return new Promise((resolve, reject) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    request.open("POST", path);
    if (progress) request.upload.onprogress = (sent) => (progress.value = sent.loaded / sent.total);
    request.onerror = () => reject(new Error("the service is unreachable."));
    request.onload = () => {
      if (request.status < 300) resolve(request.response);
      else reject(new Error(request.response?.detail ?? `the service answers ${request.status}.`));
    };
    request.send(body);
  });
}

async function attempt(button, work) {
  if (button.ariaBusy) return;
  button.ariaBusy = "true";
  refusal.hidden = true;
  try {
    await work();
  } catch (error) {
    refusal.textContent = `That did not work: ${error.message}`;
    refusal.hidden = false;
  }
  button.ariaBusy = null;
}

async function rerun(id) {
  const job = await post(`/ui/jobs/${id}/rerun`);
  location.assign(`/ui/jobs/${job.id}`);
}

async function submit(form) {
  const filled = new FormData();
  for (const [name, value] of new FormData(form)) {
    if (value instanceof File ? value.name : value.trim()) filled.append(name, value);
  }
  if (!filled.has("target")) throw new Error("tick at least one target.");
  for (const row of form.querySelectorAll("#originals li")) {
    const [model, ...others] = [...row.querySelectorAll("input")].map((input) => input.files.length);
    if (!model && others.some(Boolean)) throw new Error("an original has its other files, but not its model.");
  }
  const progress = form.querySelector("progress");
  progress.hidden = false;
  const job = await post("/jobs", filled, progress).finally(() => (progress.hidden = true));
  location.assign(`/ui/jobs/${job.id}`);
}

function addOriginal() {
  const list = document.querySelector("#originals ol");
  const row = list.appendChild(list.firstElementChild.cloneNode(true));
  for (const input of row.querySelectorAll("input")) input.value = "";
  row.querySelector("input").focus();
}

function copy(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  // `navigator.clipboard` does not exist on a lab's plain HTTP.
  button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (target === refusal) refusal.hidden = true;
  if (!button) return;
  if ("copy" in button.dataset) copy(button);
  if ("addOriginal" in button.dataset) addOriginal();
  if (button.dataset.rerun) attempt(button, () => rerun(button.dataset.rerun));
  if (button.dataset.post) {
    attempt(button, () => post(button.dataset.post).then(() => dispatchEvent(new Event("pollnow"))));
  }
});

addEventListener("submit", (event) => {
  if (event.target.id !== "submit") return;
  event.preventDefault();
  attempt(event.target.querySelector("button.primary"), () => submit(event.target));
});

// An empty filter is left out of the address.
addEventListener("formdata", ({ target, formData }) => {
  if (!target.matches(".filters")) return;
  const filled = [...formData].filter(([, value]) => value);
  for (const name of new Set(formData.keys())) formData.delete(name);
  for (const [name, value] of filled) formData.append(name, value);
});

// A model may be dropped anywhere on the page but on another file field.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    const model = document.querySelector(".drop input");
    if (!model || !event.dataTransfer.types.includes("Files") || event.target.matches(".fields input")) return;
    event.preventDefault();
    if (type !== "drop") return;
    if (event.dataTransfer.files.length === 1) {
      model.files = event.dataTransfer.files;
    } else {
      refusal.textContent = "Drop one file: the model. Its other files go under “Inputs, limits and labels”.";
    }
    refusal.hidden = event.dataTransfer.files.length === 1;
  });
}

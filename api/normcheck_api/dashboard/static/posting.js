// Posting to the REST routes, whose roles and limits then apply, and saying why that failed.

export const refusal = document.getElementById("refusal");

export class Unreachable extends Error {
  message = "the service is unreachable.";
}

// `fetch` cannot tell how much of an upload is done.
function post(path, key, body, progress) {
  return new Promise((resolve, reject) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    request.open("POST", path);
    request.setRequestHeader("Idempotency-Key", key);
    if (progress) request.upload.onprogress = (sent) => (progress.value = sent.loaded / sent.total);
    request.onerror = () => reject(new Unreachable());
    request.onload = () => {
      if (request.status < 300) resolve(request.response);
      else if ([502, 504].includes(request.status)) reject(new Unreachable());
      else reject(new Error(request.response?.detail ?? `the service answers ${request.status}.`));
    };
    request.send(body);
  });
}

// Until an answer comes, a button keeps its key. So a post that arrived, but whose answer was lost, is not done twice.
const keys = new WeakMap();

export async function postOnce(button, path, body = null, progress = null) {
  if (!keys.has(button)) keys.set(button, crypto.getRandomValues(new Uint32Array(4)).join("-"));
  try {
    const answer = await post(path, keys.get(button), body, progress);
    keys.delete(button);
    return answer;
  } catch (error) {
    if (!(error instanceof Unreachable)) keys.delete(button);
    throw error;
  }
}

export function refuse(words, { passing = false } = {}) {
  refusal.textContent = words ?? "";
  refusal.hidden = !words;
  refusal.toggleAttribute("data-passing", passing);
}

// `work` may give an address to go on to. The button then stays busy, since the page still takes clicks for a while.
export async function attempt(button, work) {
  if (button.ariaBusy) return;
  button.ariaBusy = "true";
  refuse(null);
  try {
    const next = await work();
    if (next) return location.assign(next);
  } catch (error) {
    refuse(`That did not work: ${error.message}`, { passing: error instanceof Unreachable });
    button.scrollIntoView({ block: "center" });
  }
  button.ariaBusy = null;
}

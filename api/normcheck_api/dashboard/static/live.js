// Asks for this same page again and again, and changes only the nodes that differ. So scroll, focus, typed text and
// open sections all stay as they are.

const main = document.querySelector("main");
const connection = document.getElementById("connection");
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
const PATIENCE_MS = 10_000;
let tag;
let answeredAt = new Date();
let clockError = 0;
let timer;
let asking;

async function poll() {
  clearTimeout(timer);
  asking?.abort();
  if (document.hidden || !Number(main.dataset.pollSeconds)) return;
  const own = (asking = new AbortController());
  let trouble = null;
  try {
    trouble = await refresh(AbortSignal.any([own.signal, AbortSignal.timeout(PATIENCE_MS)]));
  } catch {
    if (own.signal.aborted) return;
    trouble = "The service is unreachable.";
  }
  if (!trouble) {
    answeredAt = new Date();
    dispatchEvent(new Event("answered"));
  }
  const words = trouble ? `${trouble} This page is as of ${answeredAt.toLocaleTimeString()}. Trying again…` : "";
  if (connection.textContent !== words) connection.textContent = words;
  connection.hidden = !trouble;
  showTimes();
  schedule();
}

function schedule() {
  clearTimeout(timer);
  timer = setTimeout(poll, main.dataset.pollSeconds * 1000);
}

async function refresh(signal) {
  const response = await fetch(location.href, { headers: tag ? { "If-None-Match": tag } : {}, signal });
  if (response.status === 401) {
    location.assign(`/sign-in?${new URLSearchParams({ next: location.pathname + location.search })}`);
    return null;
  }
  if (!response.ok && response.status !== 304) return `The service is unreachable: it answers ${response.status}.`;
  clockError = Date.parse(response.headers.get("Date")) - Date.now() || 0;
  const text = await response.text();
  if (response.ok) {
    const page = new DOMParser().parseFromString(text, "text/html");
    // After an upgrade, a screen that nobody touches needs the new styles and scripts too.
    if (assetsOf(page) !== assetsOf(document)) location.reload();
    morph(main, page.querySelector("main"));
    document.title = page.title;
    tag = response.headers.get("ETag");
    dispatchEvent(new Event("pagechange"));
  }
  return null;
}

function assetsOf(page) {
  return page.querySelector("meta[name=assets]").content;
}

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("[data-own]")) return;
  // Scripts fill these two, from one attribute each.
  const source = ["data-figure", "datetime"].find((name) => fresh.hasAttribute(name) && old.hasAttribute(name));
  if (source) return old.setAttribute(source, fresh.getAttribute(source));
  if (old.isEqualNode(fresh)) return;
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name) && name !== "open" && name !== "aria-busy") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

// Children are matched by id, or else in order among those of their kind.
function morphChildren(old, fresh) {
  const kind = (node) => `${node.nodeName}#${node.id ?? ""}`;
  const spare = new Map();
  for (const child of old.childNodes) {
    if (!spare.has(kind(child))) spare.set(kind(child), []);
    spare.get(kind(child)).push(child);
  }
  const wanted = [...fresh.childNodes].map((child) => {
    const match = spare.get(kind(child))?.shift();
    if (match) morph(match, child);
    return match ?? child;
  });
  for (const child of [...spare.values()].flat()) {
    // What the user has ticked is theirs to take back.
    if (child.matches?.(".tick:has(:checked)")) {
      child.classList.add("away");
      wanted.push(child);
    } else {
      child.remove();
    }
  }
  // A node that is moved loses its focus and scroll. So text moves instead, and what holds the focus never does.
  let next = old.firstChild;
  for (const child of wanted) {
    const stays = child.parentNode === old && child.nodeType === Node.ELEMENT_NODE;
    while (stays && next !== child && (next.nodeType !== Node.ELEMENT_NODE || child.contains(document.activeElement))) {
      const passed = next;
      next = next.nextSibling;
      passed.remove();
    }
    if (child === next) next = next.nextSibling;
    else old.insertBefore(child, next);
  }
}

function showTimes() {
  for (const time of main.querySelectorAll("time")) {
    const when = new Date(time.dateTime);
    const seconds = (Date.now() + clockError - when) / 1000;
    const units = [["day", 86400], ["hour", 3600], ["minute", 60], ["second", 1]];
    const [unit, size] = units.find(([, each]) => seconds >= each) ?? units.at(-1);
    const words = seconds < 5 ? "just now" : relative.format(-Math.floor(seconds / size), unit);
    if (time.textContent !== words) time.textContent = words;
    time.title = when.toLocaleString();
  }
}

document.addEventListener("visibilitychange", poll);
addEventListener("pollnow", poll);
showTimes();
schedule();

// Draws each element that has a `data-figure`. Plotly is large, so a page with no chart never loads it.

const CONFIG = { displayModeBar: false, responsive: true, showTips: false };
const drawn = new WeakMap();
let loading;

function loadPlotly() {
  const script = Object.assign(document.createElement("script"), { src: document.getElementById("charts").dataset.plotly });
  document.head.append(script);
  return new Promise((loaded) => {
    script.onload = loaded;
    script.onerror = () => (loading = null);
  });
}

// "--name" is a CSS variable, and "--name/35" the same at 35% opacity.
function colour(name) {
  const [variable, percent = 100] = name.split("/");
  const probe = document.getElementById("charts");
  probe.style.color = `var(${variable})`;
  const [red, green, blue] = getComputedStyle(probe).color.match(/[\d.]+/g);
  return `rgba(${red}, ${green}, ${blue}, ${percent / 100})`;
}

// On a phone, a long row of names keeps every third, counted from the last.
function thinned(axis, width) {
  if (width > 480 || !(axis.tickvals?.length > 9)) return axis;
  const third = (all) => all.filter((_, n) => (all.length - 1 - n) % 3 === 0);
  return { ...axis, tickvals: third(axis.tickvals), ticktext: third(axis.ticktext) };
}

function themed(source, width) {
  const known = {};
  const lookUp = (name) => (known[name] ??= colour(name));
  const { data, layout } = JSON.parse(source, (key, value) => {
    if (!key.endsWith("color")) return value;
    return Array.isArray(value) ? value.map(lookUp) : lookUp(value);
  });
  const axis = { automargin: true, fixedrange: true, zeroline: false, gridcolor: lookUp("--line"), linecolor: lookUp("--line") };
  const defaults = {
    margin: { l: 8, r: 16, t: 24, b: 8 },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: lookUp("--muted") },
    hoverlabel: { bgcolor: lookUp("--card"), bordercolor: lookUp("--muted"), font: { color: lookUp("--text") }, align: "left" },
    hovermode: "closest",
    dragmode: false,
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  };
  const xaxis = { ...axis, showline: true, ...thinned(layout.xaxis, width) };
  return { data, layout: { ...defaults, ...layout, xaxis, yaxis: { ...axis, ticklabelstandoff: 6, ...layout.yaxis } } };
}

async function draw({ again = false } = {}) {
  if (!document.querySelector("[data-figure]")) return;
  await (loading ??= loadPlotly());
  for (const chart of document.querySelectorAll("[data-figure]")) {
    const first = !drawn.has(chart);
    if (!again && drawn.get(chart) === chart.dataset.figure) continue;
    drawn.set(chart, chart.dataset.figure);
    const { data, layout } = themed(chart.dataset.figure, chart.clientWidth);
    if (layout.height) chart.style.height = `${layout.height}px`;
    await Plotly.react(chart, data, layout, CONFIG);
    if (first) {
      chart.on("plotly_click", ({ points: [{ customdata: run }] }) => run && location.assign(`/ui/runs/${run}`));
    }
  }
}

addEventListener("pagechange", () => draw());
addEventListener("themechange", () => draw({ again: true }));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => draw({ again: true }));
draw();

// What every page shares. Users' text is only ever set as text, never parsed as markup.
"use strict";

const byId = (id) => document.getElementById(id);

/** An element. Attributes named `on...` are listeners; children are nodes or text; null and false are left out. */
function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

/** The data that `packed` in page.py put under this name. */
async function load(name) {
  const value = JSON.parse(byId(`data-${name}`).textContent);
  if (typeof value !== "string") return value;
  const text = atob(value);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

/** JSON has no NaN or Infinity, so they arrive as strings. */
const number = (value) => (typeof value === "number" ? value : ({ inf: Infinity, "-inf": -Infinity }[value] ?? NaN));

function figure(value, digits = 2) {
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "Inf" : "-Inf";
  const size = Math.abs(value);
  if (size === 0 || (size >= 0.01 && size < 10 ** Math.max(digits, 3)))
    return String(Number(value.toPrecision(digits)));
  const [mantissa, exponent] = value.toExponential(digits - 1).split("e");
  return `${digits > 2 ? Number(mantissa) : mantissa}e${exponent[0]}${exponent.slice(1).padStart(2, "0")}`; // as Python does
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** A colour of page.css, for drawing on a canvas. */
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** An axis in the page's colours. */
const axis = (options = {}) => ({
  stroke: () => colour("muted"),
  grid: { stroke: () => colour("faint"), width: 1 },
  ticks: { show: false },
  font: "12px system-ui, sans-serif",
  labelFont: "12px system-ui, sans-serif",
  ...options,
});

/** A uPlot that keeps the width of its container, and follows a change between light and dark. */
function plot(container, options, data) {
  const chart = new uPlot({ width: container.clientWidth || 600, ...options }, data, container);
  new ResizeObserver(() => {
    const width = container.clientWidth;
    if (width && width !== chart.width) chart.setSize({ width, height: chart.height });
  }).observe(container);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => chart.redraw());
  return chart;
}

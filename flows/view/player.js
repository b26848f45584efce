// One episode: its cameras in step with plots of its numbers.
"use strict";

const $ = (id) => document.getElementById(id);
const dataset = JSON.parse($("dataset").textContent);
const PLOT_POINTS = 400;
const MOST_OPEN_PLOTS = 64; // of one part; a larger one is drawn when it is opened

let wanted = null; // the episode whose file is on its way
let steps = 0;
let step = 0;
let cameras = []; // each a video, with the time in it at which the episode starts
let readouts = []; // each writes one plot's value at the current step
let playing = false;
let lastTick = 0;
let position = 0; // in steps, and between them

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function formatted(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value !== "number") return value ?? "";
  return String(Math.abs(value) >= 1000 ? Math.round(value) : Number(value.toPrecision(4)));
}

// A page that is opened as a file may load scripts, but cannot fetch.
function loadEpisode(index) {
  wanted = index;
  const script = element("script", { src: `episodes/${index}.js` });
  script.onload = () => script.remove();
  script.onerror = () => {
    showEpisode({ index, steps: 1, cameras: [], parts: [] });
    $("plots").append(`episodes/${index}.js is missing. Keep the page's folder whole.`);
  };
  document.head.append(script);
}

// Each episode's file calls this.
function showEpisode(episode) {
  if (episode.index !== wanted) return;
  const wasPlaying = playing;
  pause();
  for (const { video } of cameras) video.removeAttribute("src"), video.load(); // frees its decoder
  steps = episode.steps;
  readouts = [];
  cameras = episode.cameras.map(camera);
  $("cameras").replaceChildren(...cameras.map(({ figure }) => figure));
  $("step").max = steps - 1;
  $("plots").replaceChildren(...plotGroups(episode.parts));
  seek(0);
  if (wasPlaying) play();
}

function camera({ name, file, offset }) {
  const video = element("video", { src: encodeURI(file), muted: true, playsInline: true, preload: "auto" });
  const caption = element("figcaption", {}, name);
  video.onloadedmetadata = () => {
    video.classList.toggle("small", video.videoHeight < 200);
    video.currentTime = timeOf(step, offset);
  };
  video.onerror = () => caption.append(`: this browser cannot play ${file}`);
  return { video, offset, figure: element("figure", {}, video, caption) };
}

// Plots

function plotGroups(parts) {
  const observed = new Map(); // an action is drawn over the observed element of its name
  for (const part of parts) {
    part.columns = columnsOf(part);
    if (part.group !== "observation" || !part.named) continue;
    part.names.forEach((name, i) => observed.has(name) || observed.set(name, part.columns[i]));
  }
  return parts.map((part) => {
    const behind = part.names.map((name) => part.group === "action" && observed.get(name));
    const title = behind.some(Boolean) ? `${part.name} (observed in grey)` : part.name;
    const grid = element("div", { className: "plots" });
    const group = element("details", {}, element("summary", {}, title), grid);
    group.ontoggle = () => {
      if (grid.children.length || !group.isConnected) return;
      grid.append(...part.names.map((name, i) => plot(name, part, part.columns[i], behind[i])));
      drawStep();
    };
    group.open = part.names.length <= MOST_OPEN_PLOTS;
    return group;
  });
}

// `values` is base64 of float32 [elements, steps].
function columnsOf({ names, values }) {
  const bytes = Uint8Array.from(atob(values), (letter) => letter.charCodeAt(0));
  const all = new Float32Array(bytes.buffer);
  return names.map((_, i) => all.subarray(i * steps, (i + 1) * steps));
}

function plot(name, { labels }, values, observed) {
  const lines = observed ? [observed, values] : [values];
  const finite = lines.flatMap((line) => Array.from(line).filter(Number.isFinite));
  const low = finite.reduce((a, b) => Math.min(a, b), Infinity);
  const high = finite.reduce((a, b) => Math.max(a, b), -Infinity);
  const frame = element("div", { className: "frame" });
  const paths = lines.map((line) => {
    const kind = line === observed ? "observed" : "own";
    return `<path class="${kind}" d="${pathOf(line, low, high)}"/>`; // numbers only
  });
  frame.innerHTML = `<svg viewBox="0 -6 1000 112" preserveAspectRatio="none">${paths.join("")}</svg>`;
  if (!labels && low < high) {
    frame.append(element("small", { className: "high" }, formatted(high)));
    frame.append(element("small", { className: "low" }, formatted(low)));
  }
  frame.onclick = (event) => {
    const { left, width } = frame.getBoundingClientRect();
    seek(Math.round(((event.clientX - left) / width) * (steps - 1)));
  };
  const value = element("span", { className: "value" });
  readouts.push(() => (value.textContent = labels?.[values[step]] ?? formatted(values[step])));
  return element("figure", {}, element("figcaption", {}, element("span", {}, name), value), frame);
}

// Each point of a long episode spans its steps' lowest and highest value, so no spike is lost.
function pathOf(values, low, high) {
  const stride = Math.ceil(values.length / PLOT_POINTS);
  const y = (value) => (low < high ? (100 * (high - value)) / (high - low) : 50).toFixed(1);
  const points = [];
  for (let first = 0; first < values.length; first += stride) {
    const some = values.slice(first, first + stride).filter(Number.isFinite).sort();
    const x = ((1000 * first) / Math.max(1, values.length - 1)).toFixed(1);
    if (some.length) points.push(`${x},${y(some[0])} ${x},${y(some.at(-1))}`);
  }
  return points.length ? `M${points.join(" ")}` : "";
}

// Time

// Just after its frame's start, which rounding could miss. A fast camera has more frames in a step.
function timeOf(step, offset) {
  return offset + (step + 0.02) / dataset.playback_rate;
}

function drawStep() {
  $("step").value = step;
  const seconds = dataset.rate ? `, ${(step / dataset.rate).toFixed(2)} s` : "";
  $("clock").textContent = `step ${step}${seconds}`;
  $("plots").style.setProperty("--cursor", `${(100 * step) / Math.max(1, steps - 1)}%`);
  for (const readout of readouts) readout();
}

function seek(to) {
  step = position = Math.max(0, Math.min(to, steps - 1));
  for (const { video, offset } of cameras) video.currentTime = timeOf(step, offset);
  drawStep();
}

function play() {
  if (step === steps - 1) seek(0);
  playing = true;
  $("play").textContent = "Pause";
  for (const { video } of cameras) {
    video.playbackRate = Number($("speed").value);
    video.play().catch(() => {}); // paused before it began, or its caption has the error
  }
  lastTick = performance.now();
  requestAnimationFrame(tick);
}

function pause() {
  playing = false;
  $("play").textContent = "Play";
  for (const { video } of cameras) video.pause();
  seek(step);
}

// The first camera is the clock. One that drifts from it is sped up or slowed down.
function tick() {
  if (!playing) return;
  const speed = Number($("speed").value);
  const [first, ...others] = cameras.filter(({ video }) => !video.error);
  const now = performance.now();
  if (first) {
    const seconds = first.video.currentTime - first.offset;
    position = first.video.ended ? steps : seconds * dataset.playback_rate;
    first.video.playbackRate = speed;
    for (const { video, offset } of others) {
      const behind = seconds - (video.currentTime - offset);
      video.playbackRate = speed * Math.max(0.5, Math.min(2, 1 + 5 * behind));
    }
  } else {
    position += ((now - lastTick) / 1000) * dataset.playback_rate * speed;
  }
  lastTick = now;
  step = Math.max(0, Math.min(Math.floor(position), steps - 1));
  drawStep();
  if (step === steps - 1) pause();
  else requestAnimationFrame(tick);
}

$("play").onclick = () => (playing ? pause() : play());
$("step").oninput = () => seek(Number($("step").value));

// The list of episodes: sorting, filtering and marking. Users' text is only ever `textContent`.
"use strict";

const PAGE_ROWS = 200;
const { columns, episodes } = dataset;
const marksKey = `demoflow marks ${dataset.digest}`;
const marked = new Set(JSON.parse(localStorage.getItem(marksKey) ?? "[]"));
let order = { column: dataset.order, sign: 1 };
let shown = [];
let limit = PAGE_ROWS;
let current = null;

const FILTERS = {
  all: () => true,
  failed: (episode) => episode.success === false,
  succeeded: (episode) => episode.success === true,
  flagged: (episode) => episode.flags.length > 0,
  marked: (episode) => marked.has(episode.episode),
};

// A word is looked for in the task and the flags, unless it is a comparison such as length<100.
function matches(episode, word) {
  const [, column, relation, text] = word.match(/^(\w+)(<=|>=|<|>|=)(.+)$/) ?? [];
  if (!columns.includes(column) || Number.isNaN(Number(text))) {
    return folded([episode.task, ...episode.flags].join(" ")).includes(word);
  }
  if (episode[column] === null) return false;
  return relation.includes("<=>"[Math.sign(episode[column] - Number(text)) + 1]);
}

function folded(text) {
  return text.normalize("NFC").toLowerCase();
}

// What is unknown comes last, either way.
function compare(first, second) {
  const [a, b] = [first[order.column], second[order.column]];
  if (a === null || b === null) return (a === null) - (b === null);
  return order.sign * (typeof a === "string" ? a.localeCompare(b) : a - b);
}

function filter() {
  const words = folded($("search").value).replace(/\s*([<>=]+)\s*/g, "$1").split(/\s+/);
  shown = episodes
    .filter(FILTERS[$("only").value])
    .filter((episode) => words.every((word) => matches(episode, word)))
    .sort(compare);
  limit = PAGE_ROWS;
  drawList();
}

function drawList() {
  $("rows").replaceChildren(...shown.slice(0, limit).map(row));
  $("more").hidden = shown.length <= limit;
  for (const heading of document.querySelectorAll("th[data-column]")) {
    const direction = order.sign > 0 ? "ascending" : "descending";
    heading.ariaSort = heading.dataset.column === order.column ? direction : "none";
  }
  drawMarks();
}

function row(episode) {
  const box = element("input", { type: "checkbox", ariaLabel: `Drop episode ${episode.episode}` });
  box.onclick = (event) => {
    event.stopPropagation();
    mark([episode], box.checked);
  };
  const cells = columns.map((column) => {
    const cell = element("td", { className: column }, formatted(episode[column]));
    if (column === "quality") {
      cell.append(element("div", { className: "flags" }, episode.flags.join(", ")));
    }
    return cell;
  });
  const made = element("tr", {}, element("td", { className: "marking" }, box), ...cells);
  made.dataset.episode = episode.episode;
  made.classList.toggle("failed", episode.success === false);
  made.onclick = () => {
    select(episode);
    $("stage").scrollIntoView({ block: "nearest" });
  };
  return made;
}

function mark(some, drop) {
  for (const { episode } of some) drop ? marked.add(episode) : marked.delete(episode);
  localStorage.setItem(marksKey, JSON.stringify([...marked]));
  drawMarks();
}

function drawMarks() {
  for (const line of $("rows").children) {
    const index = Number(line.dataset.episode);
    line.querySelector("input").checked = marked.has(index);
    line.classList.toggle("marked", marked.has(index));
    line.classList.toggle("current", index === current?.episode);
  }
  $("mark").checked = marked.has(current?.episode);
  $("count").textContent = `${shown.length} of ${episodes.length} shown, ${marked.size} marked`;
  $("edit").hidden = !dataset.command || marked.size === 0;
  $("command").textContent = `${dataset.command} ${asRanges([...marked].sort((a, b) => a - b))}`;
}

// [0, 1, 2, 7] is "0-2,7".
function asRanges(indices) {
  const ranges = [];
  for (const index of indices) {
    if (ranges.at(-1)?.at(-1) === index - 1) ranges.at(-1).push(index);
    else ranges.push([index]);
  }
  return ranges.map((run) => (run.length > 2 ? `${run[0]}-${run.at(-1)}` : run.join())).join();
}

function select(episode) {
  current = episode;
  history.replaceState(null, "", `#${episode.episode}`);
  const facts = columns
    .filter((column) => !["episode", "task"].includes(column) && episode[column] !== null)
    .map((column) => `${column} ${formatted(episode[column])}`);
  $("heading").textContent = [`Episode ${episode.episode}`, episode.task].filter(Boolean).join(": ");
  $("about").textContent = [...facts, ...episode.about].join(" · ");
  drawMarks();
  loadEpisode(episode.episode);
}

function move(by) {
  const position = shown.indexOf(current) + by;
  if (!shown[position]) return;
  if (position >= limit) showMore();
  select(shown[position]);
  const line = $("rows").children[position];
  $("scroll").scrollTop = line.offsetTop - $("scroll").clientHeight / 2;
}

function showMore() {
  limit += PAGE_ROWS;
  drawList();
}

for (const heading of document.querySelectorAll("th[data-column]")) {
  heading.onclick = () => {
    const { column } = heading.dataset;
    order = { column, sign: column === order.column ? -order.sign : 1 };
    filter();
  };
}
$("search").oninput = $("only").onchange = filter;
$("more").onclick = showMore;
$("mark-shown").onclick = () => mark(shown, true);
$("unmark").onclick = () => mark(episodes, false);
$("mark").onchange = () => mark([current], $("mark").checked);
$("previous").onclick = () => move(-1);
$("next").onclick = () => move(1);
$("copy").onclick = () => {
  getSelection().selectAllChildren($("command"));
  document.execCommand("copy"); // unlike navigator.clipboard, it works over plain HTTP
};

const KEYS = {
  " ": () => $("play").click(),
  ArrowLeft: () => seek(step - 1),
  ArrowRight: () => seek(step + 1),
  ArrowUp: () => move(-1),
  ArrowDown: () => move(1),
  x: () => dataset.command && $("mark").click(),
};
document.onkeydown = (event) => {
  const pressing = event.key === " " && event.target.matches("button, summary, [type=checkbox]");
  const typing = event.target.matches("#search, select") || event.ctrlKey || event.metaKey;
  if (pressing || typing || event.altKey || !KEYS[event.key]) return;
  event.preventDefault();
  KEYS[event.key]();
};

document.body.classList.toggle("no-marking", !dataset.command);
filter();
select(episodes[Number(location.hash.slice(1) || NaN)] ?? shown[0]);

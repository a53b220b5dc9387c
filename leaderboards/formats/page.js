"use strict";
const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const sections = all("main section");
const tables = all("main table");
const firstOrder = tables.map((table) => [...table.tBodies[0].rows]);
const inputs = all("header input");

// The filters and the order of each table are in the address, so that a link, a reload and Back all keep them.
let state;

function change(name, value) {
  if (value) state.set(name, value);
  else state.delete(name);
  history.replaceState(null, "", `#${state}`);
}

function restore() {
  state = new URLSearchParams(location.hash.slice(1));
  for (const input of inputs) input.value = state.get(input.name) ?? "";
  tables.forEach((_, number) => sort(number));
  filter();
}

// Scores stay within their section, and gaps go last.
function sort(number) {
  const [column, direction] = (state.get(`sort${number}`) ?? "").split("-");
  const headings = [...tables[number].tHead.lastElementChild.cells];
  if (!direction && !headings.some((heading) => heading.ariaSort)) return;
  for (const heading of headings) heading.removeAttribute("aria-sort");
  const rows = [...firstOrder[number]];
  if (direction && headings[column]) {
    headings[column].setAttribute("aria-sort", direction);
    const sign = direction === "ascending" ? 1 : -1;
    const groups = rows.map((row) => row.dataset.section);
    const cell = (row) => row.cells[column];
    const score = (row) => parseFloat(cell(row).dataset.value ?? cell(row).textContent); // average ranks are text
    const gap = (row) => Number.isNaN(score(row));
    const byName = (a, b) => sign * cell(a).textContent.localeCompare(cell(b).textContent, "en", { numeric: true });
    const byScore = (a, b) =>
      groups.indexOf(a.dataset.section) - groups.indexOf(b.dataset.section) ||
      gap(a) - gap(b) ||
      (gap(a) ? byName(a, b) : sign * (score(a) - score(b)));
    rows.sort(headings[column].classList.contains("name") ? byName : byScore);
  }
  tables[number].tBodies[0].append(...rows);
}

// A click sorts, a second reverses, a third restores.
function turn(heading) {
  const number = tables.indexOf(heading.closest("table"));
  const turns = heading.classList.contains("name") ? ["ascending", "descending"] : ["descending", "ascending"];
  const direction = turns[turns.indexOf(heading.getAttribute("aria-sort")) + 1];
  change(`sort${number}`, direction && `${heading.cellIndex}-${direction}`);
  sort(number);
}

// A word finds the elements that have it as a whole name. Only if there are none does it find parts of names.
function matching(elements, input) {
  const words = input.value.split(",").map((word) => word.trim()).filter(Boolean);
  const having = (pattern) => elements.filter((element) => pattern.test(element.dataset.keywords));
  const found = words.flatMap((word) => {
    const literal = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    const whole = having(new RegExp(`(?<![\\p{L}\\p{N}+-])${literal}(?![\\p{L}\\p{N}+-])`, "iu"));
    return whole.length ? whole : having(new RegExp(literal, "iu"));
  });
  return new Set(words.length ? found : elements);
}

function filter() {
  const figures = all("figure");
  const rows = matching(firstOrder.flat(), byId("row-filter"));
  const wanted = matching([...sections, ...figures], byId("table-filter"));
  for (const row of firstOrder.flat()) row.hidden = !rows.has(row);
  for (const section of sections) section.hidden = !wanted.has(section) || !section.querySelector("tbody tr:not([hidden])");
  for (const figure of figures) figure.hidden = !wanted.has(figure);
  byId("shown").textContent = `${sections.filter((section) => !section.hidden).length} of ${sections.length} tables`;
}

function showDetails(button) {
  const cell = button.closest("td");
  const names = all("th", cell.parentElement).map((name) => name.textContent);
  const column = cell.closest("table").tHead.lastElementChild.cells[cell.cellIndex].title;
  const score = [...button.childNodes].filter((node) => node.className !== "rank").map((node) => node.textContent);
  byId("details-title").textContent = `${[...names, column].filter(Boolean).join(", ")}: ${score.join("").trim()}`;
  const parts = button.dataset.parts.split(" ").map((number) => byId(`part-${number}`).content.cloneNode(true));
  byId("parts").replaceChildren(...parts);
  byId("details").showModal();
}

document.querySelector("main").addEventListener("click", (event) => {
  const heading = event.target.closest("thead th[scope=col]");
  const number = event.target.closest("button[data-parts]");
  if (heading) turn(heading);
  else if (number) showDetails(number);
});
for (const input of inputs) {
  input.addEventListener("input", () => {
    change(input.name, input.value);
    filter();
  });
}
// The browser scrolls to a focused element only if it is out of sight, so it must know what the header covers.
const header = document.querySelector("header");
new ResizeObserver(() => document.documentElement.style.setProperty("--header", `${header.offsetHeight}px`)).observe(header);
addEventListener("hashchange", restore);
addEventListener("pageshow", restore);
restore();

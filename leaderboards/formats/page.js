"use strict";
const byId = (id) => document.getElementById(id);
const sections = [...document.querySelectorAll("main section")];
const summaries = JSON.parse(byId("summaries").textContent);
const firstOrder = new Map([...document.querySelectorAll("tbody")].map((body) => [body, [...body.rows]]));
let records;

// Names are users' text, so they only ever enter the page as textContent.
function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function unpackRecords() {
  const bytes = Uint8Array.from(atob(byId("records").textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// A click sorts, a second reverses, a third restores. Scores stay within their section, and gaps go last.
function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const isName = heading.classList.contains("name");
  const turns = isName ? ["ascending", "descending"] : ["descending", "ascending"];
  const direction = turns[turns.indexOf(heading.getAttribute("aria-sort")) + 1];
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  const rows = [...firstOrder.get(body)];
  if (direction) {
    heading.setAttribute("aria-sort", direction);
    const sign = direction === "ascending" ? 1 : -1;
    const groups = rows.map((row) => row.dataset.section);
    const cell = (row) => row.cells[heading.cellIndex];
    const gap = (row) => !("value" in cell(row).dataset);
    rows.sort((a, b) =>
      isName
        ? sign * cell(a).textContent.localeCompare(cell(b).textContent, undefined, { numeric: true })
        : groups.indexOf(a.dataset.section) - groups.indexOf(b.dataset.section) ||
          gap(a) - gap(b) ||
          sign * (cell(a).dataset.value - cell(b).dataset.value) ||
          0,
    );
  }
  body.append(...rows);
}

function matcher(input) {
  const words = input.value.toLowerCase().split(",").map((word) => word.trim()).filter(Boolean);
  return (text) => !words.length || words.some((word) => text.toLowerCase().includes(word));
}

const namesOf = (row) => [...row.querySelectorAll("th")].map((name) => name.textContent);

function filter() {
  const wantsRow = matcher(byId("row-filter"));
  const wantsTable = matcher(byId("table-filter"));
  for (const section of sections) {
    const rows = [...section.querySelector("tbody").rows];
    for (const row of rows) row.hidden = ![row.dataset.label, ...namesOf(row)].some(wantsRow);
    const about = [section.dataset.title, ...[...section.querySelectorAll("h2, thead")].map((own) => own.textContent)];
    section.hidden = !about.some(wantsTable) || rows.every((row) => row.hidden);
  }
  for (const figure of document.querySelectorAll("figure")) figure.hidden = !wantsTable(figure.querySelector("img").alt);
  byId("shown").textContent = `${sections.filter((section) => !section.hidden).length} of ${sections.length} tables`;
}

function showCells(button) {
  const cell = button.closest("td");
  const names = namesOf(cell.parentElement);
  const column = cell.closest("table").tHead.lastElementChild.cells[cell.cellIndex].title;
  byId("details-title").textContent = `${[...names, column].join(", ")}: ${button.textContent}`;
  const list = byId("cells");
  list.replaceChildren();
  for (const id of button.dataset.cells.split(" ")) {
    const [title, status, folder, command] = summaries[id];
    add(list, "h3", title);
    add(list, "p", `Cell ${id}, ${status}`);
    add(list, "p", folder).className = "caption";
    add(list, "pre", command).className = "command";
    const details = add(list, "details");
    add(details, "summary", "Record");
    const text = add(details, "pre");
    details.addEventListener("toggle", async () => {
      records ??= unpackRecords();
      text.textContent = JSON.stringify((await records)[id], null, 2);
    });
  }
  byId("details").showModal();
}

document.querySelector("main").addEventListener("click", (event) => {
  const heading = event.target.closest("thead th[scope=col]");
  const number = event.target.closest("button[data-cells]");
  if (heading) sortBy(heading);
  else if (number) showCells(number);
});
for (const id of ["row-filter", "table-filter"]) byId(id).addEventListener("input", filter);
filter();

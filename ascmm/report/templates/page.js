const collator = new Intl.Collator(undefined, { numeric: true });

function sortBy(heading) {
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = direction > 0 ? "ascending" : "descending";

  const body = heading.closest("table").tBodies[0];
  const compare = heading.matches(".n") ? (a, b) => a - b : collator.compare;
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: cell.dataset.key ?? cell.textContent };
  });
  // Empty cells go last in both directions.
  keyed.sort((a, b) => (a.key === "") - (b.key === "") || direction * compare(a.key, b.key));
  body.replaceChildren();
  for (const { row } of keyed) body.append(row);
}

function filter(section, query) {
  const wanted = query.toLowerCase().split(/\s+/);
  for (const row of section.querySelectorAll("tbody tr")) {
    const text = [...row.cells].map((cell) => cell.textContent.toLowerCase()).join(" ");
    row.hidden = !wanted.every((word) => text.includes(word));
  }
}

for (const section of document.querySelectorAll(".shapes")) {
  for (const heading of section.querySelectorAll("th")) heading.onclick = () => sortBy(heading);
  section.querySelector("input").oninput = (event) => filter(section, event.target.value);
}

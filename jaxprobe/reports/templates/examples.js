// The table of examples. It is drawn a page at a time, so that thousands of rows stay quick.
function examplesTable(section) {
  const PAGE = 25;
  const { names, columns, outcomes, pictures, jpegs } = dataOf(section);
  const [search, outcome, more] = ["input", "select", ".show-more"].map((own) => section.querySelector(own));
  const outcomeColumn = names.indexOf("outcome");
  const rows = pictures.map((_, row) => row);
  const texts = rows.map((row) => columns.map((column) => column[row] ?? "").join("\n").toLowerCase());
  const { compare } = new Intl.Collator(undefined, { numeric: true });
  let sorted = -1, sign = 1, shown = PAGE;

  // A data file's columns are kept as text, also where they hold numbers.
  const asNumber = (cell) => (String(cell).trim() ? Number(String(cell).replace(/^(-?)inf$/, "$1Infinity")) : NaN);

  function order(first, second) {
    const [a, b] = [columns[sorted][first], columns[sorted][second]];
    if (a === null || b === null) return (a === null) - (b === null); // missing values stay last
    if (sorted === outcomeColumn) return sign * (outcomes.indexOf(a) - outcomes.indexOf(b));
    const [x, y] = [asNumber(a), asNumber(b)];
    return sign * (Number.isNaN(x) - Number.isNaN(y) || x - y || compare(String(a), String(b))); // numbers, then words
  }

  function rowOf(row) {
    const cells = columns.map((column, index) => {
      const text = String(column[row] ?? "no value");
      const cell = element("td", { className: text.length > 24 ? "long" : "" }, text);
      cell.dataset.name = names[index];
      if (index === outcomeColumn) cell.className = outcomes.indexOf(text) < outcomes.indexOf("mended by the edit") ? "failed" : "";
      return cell;
    });
    const jpeg = jpegs[pictures[row]];
    const picture = jpeg ? [element("img", { src: `data:image/jpeg;base64,${jpeg}`, alt: "The example's picture" })] : [];
    return element("tr", {}, ...(jpegs.length ? [element("td", { className: "thumbnail" }, ...picture)] : []), ...cells);
  }

  function draw() {
    const wanted = search.value.trim().toLowerCase();
    const kept = rows.filter((row) => texts[row].includes(wanted) && (!outcome?.value || columns[outcomeColumn][row] === outcome.value));
    if (sorted >= 0) kept.sort(order);
    section.querySelector("tbody").replaceChildren(...kept.slice(0, shown).map(rowOf));
    section.querySelector("[role=status]").textContent = `Showing ${Math.min(shown, kept.length).toLocaleString("en")} of ${kept.length.toLocaleString("en")}`;
    more.hidden = kept.length <= shown;
    headers.forEach((header, index) => (header.ariaSort = index !== sorted ? null : sign > 0 ? "ascending" : "descending"));
  }

  const restart = () => ((shown = PAGE), draw());
  const headers = names.map((name, index) => {
    const button = element("button", { type: "button", title: "Sort by this" }, name);
    button.addEventListener("click", () => {
      [sorted, sign] = [index, sorted === index ? -sign : 1];
      restart();
    });
    return element("th", {}, button);
  });
  section.querySelector("thead tr").append(...(jpegs.length ? [element("th", { className: "thumbnail" }, "picture")] : []), ...headers);
  search.addEventListener("input", restart);
  outcome?.addEventListener("change", restart);
  more.addEventListener("click", () => ((shown += 4 * PAGE), draw()));
  draw();
}

for (const section of document.querySelectorAll("#examples")) examplesTable(section);

// A table that is too wide for its place turns each row into a card.
const fitTables = new ResizeObserver((entries) =>
  requestAnimationFrame(() => {
    for (const { target } of entries) {
      const table = target.querySelector(":scope > table");
      table.classList.remove("stacked");
      table.classList.toggle("stacked", table.offsetWidth > target.clientWidth + 1);
    }
  }),
);
for (const table of document.querySelectorAll("table")) fitTables.observe(table.parentElement);

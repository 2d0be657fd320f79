// Brings each heatmap, line plot and overlay to life.
function heatmap(chart, data) {
  const width = data.columns.length;
  const cells = grid(evenEdges(width), evenEdges(data.rows.length));
  const describe = (cell) => [`${data.rows[Math.floor(cell / width)]}, ${data.columns[cell % width]}`, ...facts(data.fields, cell)];
  const area = chart.querySelector(".area");
  const panel = chart.querySelector(".panel");
  let beside = null;
  const plot = readable([area], cells, chart.querySelector(".readout"), describe, (cell) => beside?.show(cell));
  if (data.by) beside = data.by === "head" ? headPanel(panel, data) : layerPanel(panel, data, describe, plot.choose);
  panel.hidden = !beside;

  const marks = element("div", { className: "boxes" });
  const mark = (cell, className, text = "") => marks.append(place(element("span", { className }, text), cells.box(cell)));
  for (const cell of beside?.outlined ?? []) mark(cell, "outlined");
  for (const cell of data.significant) mark(cell, "significant");
  if (data.dark) data.fields[data.words].forEach((word, cell) => mark(cell, data.dark[cell] === "1" ? "word light" : "word", word));
  area.before(marks);

  const [more, scroll] = [chart.querySelector(".more"), chart.querySelector(".scroll")];
  const overview = more.querySelector(".overview");
  watchClip(chart.querySelector(".clip"), (from, to, isClipped) => {
    more.hidden = !isClipped;
    chart.style.setProperty("--scrollbar", `${scroll.offsetHeight - scroll.clientHeight}px`); // keeps the rows' names level
    place(overview.lastChild, [from, 0, to, 1]);
  });
  overview.addEventListener("click", (event) => {
    const box = overview.getBoundingClientRect();
    scroll.scrollLeft = ((event.clientX - box.left) / box.width) * scroll.scrollWidth - scroll.clientWidth / 2;
  });
  plot.choose(data.first);
  return plot.choose;
}

function lines(chart, data) {
  const cells = data.down ? grid([0, 1], data.edges) : grid(data.edges, [0, 1]);
  const describe = (step) => [
    data.steps[step],
    ...data.series.flatMap(([name, fields]) => (name ? [`${name} — ${facts(fields, step).join(", ")}`] : facts(fields, step))),
  ];
  const plot = readable([...chart.querySelectorAll(".area")], cells, chart.querySelector(".readout"), describe);
  return (cell) => plot.choose(cell % data.steps.length);
}

for (const chart of document.querySelectorAll(".chart")) {
  const choose = { heatmap, lines }[chart.dataset.kind](chart, dataOf(chart));
  for (const row of chart.querySelectorAll("tr[data-cell]")) {
    row.addEventListener("click", () => choose(Number(row.dataset.cell)));
    row.addEventListener("keydown", (event) => {
      const next = { Enter: row, ArrowDown: row.nextElementSibling, ArrowUp: row.previousElementSibling }[event.key];
      if (!next) return;
      event.preventDefault();
      next.focus();
      next.click();
    });
  }
}

for (const overlay of document.querySelectorAll(".overlay")) {
  const { xs, ys, fields } = dataOf(overlay);
  const given = overlay.closest(".view").querySelector(".given img");
  if (given) overlay.querySelector(".grey").src = given.src;
  readable([overlay.querySelector(".area")], grid(xs, ys), overlay.querySelector(".readout"), (cell) => facts(fields, cell));
}

if (parent !== window) {
  const sendHeight = () => parent.postMessage(Math.ceil(document.documentElement.getBoundingClientRect().height), "*");
  new ResizeObserver(sendHeight).observe(document.documentElement);
  addEventListener("message", sendHeight);
}

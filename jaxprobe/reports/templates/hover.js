// Each [data-hover] element holds JSON whose `fields` have one text for each cell, in row-major order.
const tooltip = document.getElementById("tooltip");
const cursor = document.getElementById("cursor");

// Which step of an axis holds the fraction `at`, and where that step starts and ends.
function step(at, count, starts) {
  if (!starts) {
    const index = Math.min(Math.floor(at * count), count - 1);
    return { index, count, from: index / count, to: (index + 1) / count };
  }
  const index = starts.findLastIndex((start) => start <= at);
  return { index, count: starts.length, from: starts[index], to: starts[index + 1] ?? 1 };
}

function nearest(at, points) {
  const index = points.reduce((best, x, i) => (Math.abs(x - at) < Math.abs(points[best] - at) ? i : best), 0);
  return { index, count: points.length, from: points[index], to: points[index] };
}

function hide() {
  tooltip.hidden = cursor.hidden = true;
}

function describe(event, area, data) {
  const box = area.getBoundingClientRect();
  const x = (event.clientX - box.left) / box.width;
  const y = (event.clientY - box.top) / box.height;
  if (x < 0 || x > 1 || y < 0 || y > 1) return hide();
  const row = step(y, data.rows?.length ?? 1, data.row_starts);
  const column = data.x ? nearest(x, data.x) : step(x, data.columns?.length, data.column_starts);
  const cell = row.index * column.count + column.index;
  const place = [data.rows?.[row.index], data.columns?.[column.index]].filter(Boolean).join(", ");
  const facts = Object.entries(data.fields).map(([name, texts]) => texts[cell] && `${name}: ${texts[cell]}`);
  tooltip.textContent = [place, ...facts].filter(Boolean).join("\n");
  tooltip.hidden = cursor.hidden = false;
  const beside = (at, size, room) => `${Math.max(0, at + 16 + size > room ? at - 16 - size : at + 16)}px`;
  tooltip.style.left = beside(event.clientX, tooltip.offsetWidth, innerWidth);
  tooltip.style.top = beside(event.clientY, tooltip.offsetHeight, innerHeight);
  cursor.style.left = `${box.left + column.from * box.width}px`;
  cursor.style.top = `${box.top + row.from * box.height}px`;
  cursor.style.width = `${(column.to - column.from) * box.width}px`;
  cursor.style.height = `${(row.to - row.from) * box.height}px`;
}

for (const plot of document.querySelectorAll("[data-hover]")) {
  const area = plot.querySelector("[id=plot-area]") ?? plot;
  let data;
  const show = (event) => describe(event, area, (data ??= JSON.parse(plot.querySelector("script").textContent)));
  plot.addEventListener("pointermove", show);
  plot.addEventListener("pointerleave", hide);
}
addEventListener("wheel", hide, { passive: true });

for (const overview of document.querySelectorAll(".overview")) {
  const map = overview.parentElement.querySelector(".scroll");
  overview.addEventListener("click", (event) => {
    map.scrollLeft = (event.offsetX / overview.clientWidth) * map.scrollWidth - map.clientWidth / 2;
  });
}

// Reading a plot's cells by mouse, touch and keyboard. A place is a box of [left, top, right, bottom] fractions.
const tooltip = document.getElementById("tooltip");
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

// Strings among the children become text nodes, so nothing that a user or a model wrote is ever parsed.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  if ("autocomplete" in made) made.autocomplete = "off"; // or Back restores a control, but not what it shows
  made.append(...children);
  return made;
}

function dataOf(parent) {
  return JSON.parse(parent.querySelector(":scope > script").textContent);
}

function place(node, [left, top, right, bottom]) {
  const edges = { left, top, width: right - left, height: bottom - top };
  for (const [name, fraction] of Object.entries(edges)) node.style[name] = `${100 * fraction}%`;
  return node;
}

function evenEdges(count) {
  return Array.from({ length: count + 1 }, (_, index) => index / count);
}

// Cells in row-major order, between these edges.
function grid(xs, ys) {
  const width = xs.length - 1;
  const stepAt = (edges, at) => (at < 0 || at > 1 ? -1 : Math.min(edges.findLastIndex((edge) => edge <= at), edges.length - 2));
  return {
    count: width * (ys.length - 1),
    find: (x, y) => (stepAt(xs, x) < 0 || stepAt(ys, y) < 0 ? -1 : stepAt(ys, y) * width + stepAt(xs, x)),
    box: (cell) => [xs[cell % width], ys[Math.floor(cell / width)], xs[(cell % width) + 1], ys[Math.floor(cell / width) + 1]],
  };
}

function scattered(boxes) {
  return {
    count: boxes.length,
    find: (x, y) => boxes.findIndex(([left, top, right, bottom]) => left <= x && x <= right && top <= y && y <= bottom),
    box: (cell) => boxes[cell],
  };
}

function facts(fields, cell) {
  return Object.entries(fields).flatMap(([name, texts]) => (texts[cell] ? [`${name}: ${texts[cell]}`] : []));
}

function showTooltip(event, lines) {
  tooltip.textContent = lines.join("\n");
  tooltip.hidden = false;
  const beside = (at, size, room) => `${Math.max(0, at + 16 + size > room ? at - 16 - size : at + 16)}px`;
  tooltip.style.left = beside(event.clientX, tooltip.offsetWidth, innerWidth);
  tooltip.style.top = beside(event.clientY, tooltip.offsetHeight, innerHeight);
}

// `areas` are one plot's layouts, of which one is on show. `describe` gives a cell's lines of text.
function readable(areas, cells, readout, describe, onChoose = () => {}) {
  const cursors = areas.map((area) => area.appendChild(element("i", { className: "cursor", hidden: true })));
  const plot = {
    chosen: -1,
    choose(cell) {
      if (cell < 0) return;
      plot.chosen = cell;
      for (const cursor of cursors) place(cursor, cells.box(cell)).hidden = false;
      const [first, ...rest] = describe(cell);
      readout.replaceChildren(element("b", {}, first), ...rest.map((line) => element("span", {}, line)));
      for (const cursor of cursors) reveal(cursor);
      onChoose(cell);
    },
  };
  for (const area of areas) {
    const under = (event) => {
      const box = area.getBoundingClientRect();
      return cells.find((event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height);
    };
    area.addEventListener("click", (event) => plot.choose(under(event)));
    area.addEventListener("pointermove", (event) => {
      tooltip.hidden = true;
      if (event.pointerType === "mouse" && under(event) >= 0) showTooltip(event, describe(under(event)));
    });
    area.addEventListener("pointerleave", () => (tooltip.hidden = true));
    area.addEventListener("keydown", (event) => {
      const ends = { Home: 0, End: cells.count - 1 };
      if (event.altKey || event.ctrlKey || event.metaKey || !(event.key in ARROWS || event.key in ends)) return;
      event.preventDefault();
      tooltip.hidden = true;
      plot.choose(ends[event.key] ?? (plot.chosen < 0 ? 0 : neighbour(cells, plot.chosen, ...ARROWS[event.key])));
    });
  }
  return plot;
}

function neighbour(cells, cell, right, down) {
  const [x0, y0, x1, y1] = cells.box(cell);
  const past = (from, to, step) => (from + to) / 2 + step * ((to - from) / 2 + Math.min(2e-4, (to - from) / 4) + 1e-9);
  return cells.find(past(x0, x1, right), past(y0, y1, down));
}

// Scrolls a clipped plot, and never the page, to a node in it.
function reveal(node) {
  const scroll = node.closest(".scroll");
  if (!scroll) return;
  const [own, window] = [node, scroll].map((each) => each.getBoundingClientRect());
  if (own.left < window.left || own.right > window.right) {
    scroll.scrollLeft += (own.left + own.right - window.left - window.right) / 2;
  }
}

// Marks the sides on which a clipped plot goes on, and says which part of it is on show.
function watchClip(clip, onChange = () => {}) {
  const scroll = clip.querySelector(".scroll");
  const update = () => {
    const { scrollLeft, clientWidth, scrollWidth } = scroll;
    clip.classList.toggle("more-left", scrollLeft > 1);
    clip.classList.toggle("more-right", scrollLeft + clientWidth < scrollWidth - 1);
    onChange(scrollLeft / scrollWidth, (scrollLeft + clientWidth) / scrollWidth, scrollWidth > clientWidth + 1);
  };
  scroll.addEventListener("scroll", update);
  new ResizeObserver(() => requestAnimationFrame(update)).observe(scroll);
  update();
}

addEventListener("scroll", () => (tooltip.hidden = true), { passive: true });

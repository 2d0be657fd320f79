"use strict";
// As shares of a text's size, and as in svg.py.
const TEXT_PADDING = 0.4;
const TEXT_HEIGHT = 1.4;
const BASELINE = 0.35;
// With the u flag, the range of surrogates matches only those without a partner.
const NOT_XML = /[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]/gu;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const FINGER_REACH = 12; // pixels of the screen
const LEFT_OUT = "left out";

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const rounded = (value) => Number(value.toFixed(2));
const svg = document.querySelector("main svg");
const picture = svg.viewBox.baseVal;
const slider = byId("step");
const ruler = document.createElement("canvas").getContext("2d");
const deleted = [];
const strokes = [...svg.querySelectorAll(".stroke")].map(makeStroke);
let lastSave = "";
let isDragging = false;

function makeStroke(group, index) {
  const row = byId("row").content.firstElementChild.cloneNode(true);
  const [shown, name, label, remove] = row.children;
  const text = group.querySelector("text");
  const stroke = { group, text, row, shown, label, remove, x: 0, y: 0 };
  name.textContent = name.title = `${index + 1}. ${group.dataset.id || group.dataset.kind}`;
  shown.setAttribute("aria-label", `Show ${name.title}`);
  label.setAttribute("aria-label", `Label ${name.title}`);
  remove.setAttribute("aria-label", `Delete ${name.title}`);
  label.value = text.textContent;
  stroke.saved = editsOf(stroke);

  label.addEventListener("input", () => relabel(stroke));
  shown.addEventListener("change", refresh);
  remove.addEventListener("click", () => deleteStroke(stroke));
  row.addEventListener("keydown", (event) => nudge(stroke, event));
  row.addEventListener("focusin", () => highlight(stroke, true));
  row.addEventListener("focusout", () => highlight(stroke, false));
  for (const element of [group, row]) {
    element.addEventListener("pointerenter", () => highlight(stroke, true));
    element.addEventListener("pointerleave", () => highlight(stroke, false));
  }
  byId("strokes").append(row);
  return stroke;
}

function kept() {
  return strokes.filter((stroke) => !deleted.includes(stroke));
}

function isDrawn(stroke) {
  return !stroke.group.classList.contains("off");
}

function highlight(stroke, on) {
  for (const element of [stroke.group, stroke.row]) element.classList.toggle("chosen", on);
}

function inPicture(event) {
  return new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
}

// A line is often thinner than a finger can aim, so a touch takes the nearest stroke within reach.
function strokeAt({ clientX, clientY, pointerType }) {
  const reach = pointerType === "touch" ? FINGER_REACH : 0;
  for (let distance = 0; distance <= reach; distance++) {
    for (const [dx, dy] of Object.values(ARROWS)) {
      const element = document.elementFromPoint(clientX + dx * distance, clientY + dy * distance);
      const group = element?.closest(".stroke");
      if (group) return strokes.find((stroke) => stroke.group === group);
    }
  }
  return null;
}

function drag(down) {
  const stroke = down.button === 0 && down.isPrimary && strokeAt(down);
  if (!stroke) return;
  isDragging = true;
  const start = inPicture(down);
  const { group, x, y } = stroke;
  group.setPointerCapture(down.pointerId);
  group.onpointermove = (event) => {
    if (event.pointerId !== down.pointerId) return;
    const now = inPicture(event);
    moveTo(stroke, x + now.x - start.x, y + now.y - start.y);
  };
  group.onlostpointercapture = (event) => {
    if (event.pointerId !== down.pointerId) return;
    group.onpointermove = null;
    isDragging = false;
  };
}

function nudge(stroke, event) {
  if (!event.shiftKey || !ARROWS[event.key] || event.target === stroke.label || !isDrawn(stroke)) return;
  event.preventDefault();
  const [dx, dy] = ARROWS[event.key];
  const distance = Math.max(picture.width, picture.height) / 100;
  moveTo(stroke, stroke.x + dx * distance, stroke.y + dy * distance);
}

// A stroke stops at the picture's edge. One that was drawn across an edge goes no further out.
function moveTo(stroke, x, y) {
  const { left, top, right, bottom } = unmovedBounds(stroke);
  stroke.x = rounded(clamp(x, Math.min(0, -left), Math.max(0, picture.width - 1 - right)));
  stroke.y = rounded(clamp(y, Math.min(0, -top), Math.max(0, picture.height - 1 - bottom)));
  stroke.group.setAttribute("transform", `translate(${stroke.x} ${stroke.y})`);
  fitText(stroke);
  showStatus();
}

// Without the text, which `fitText` keeps in the picture.
function unmovedBounds({ group }) {
  if (group.dataset.kind === "label") return new DOMRect(...group.dataset.points.split(",").map(Number), 0, 0);
  const shapes = [...group.querySelectorAll(":not(title, text)")];
  const boxes = shapes.map((shape) => shape.getBBox());
  const halfPen = Number(shapes[0].getAttribute("stroke-width")) / 2;
  return {
    left: Math.min(...boxes.map((box) => box.x)) - halfPen,
    top: Math.min(...boxes.map((box) => box.y)) - halfPen,
    right: Math.max(...boxes.map((box) => box.x + box.width)) + halfPen,
    bottom: Math.max(...boxes.map((box) => box.y + box.height)) + halfPen,
  };
}

function relabel(stroke) {
  const { label, text } = stroke;
  for (const { index } of label.value.matchAll(NOT_XML)) {
    const caret = label.selectionEnd;
    label.setRangeText("\ufffd", index, index + 1);
    label.setSelectionRange(caret, caret);
  }
  text.textContent = label.value.replace(/\s+/g, " ").trim();
  fitText(stroke);
  showStatus();
}

// Shrinks and shifts a text to stay in the picture. A canvas measures it, since a hidden element has no size.
function fitText(stroke) {
  const { text } = stroke;
  const [wantedX, wantedY, wantedSize] = text.dataset.wanted.split(" ").map(Number);
  ruler.font = `bold 1000px ${getComputedStyle(text).fontFamily}`;
  const length = ruler.measureText(text.textContent).width / 1000 + TEXT_PADDING;
  const largest = Math.floor(100 * Math.min(picture.width / length, picture.height / TEXT_HEIGHT)) / 100;
  const size = Math.min(wantedSize, largest);
  const [halfWidth, halfHeight] = [(size * length) / 2, (size * TEXT_HEIGHT) / 2];
  const x = clamp(wantedX + stroke.x, halfWidth, picture.width - halfWidth);
  const y = clamp(wantedY + stroke.y, halfHeight, picture.height - halfHeight);
  text.setAttribute("x", rounded(x - stroke.x));
  text.setAttribute("y", rounded(y - stroke.y + BASELINE * size));
  text.setAttribute("font-size", size);
  text.setAttribute("stroke-width", rounded(size / 5));
}

// The row stays in the list, so that no other Delete button slides under a second click.
function deleteStroke(stroke) {
  if (deleted.includes(stroke)) return;
  if (kept().indexOf(stroke) < slider.valueAsNumber) slider.stepDown();
  deleted.push(stroke);
  refresh();
}

function undoDelete() {
  const stroke = deleted.pop();
  if (!stroke) return;
  stepTo(Math.max(slider.valueAsNumber, kept().indexOf(stroke)) + 1);
}

function stepTo(count) {
  slider.max = kept().length;
  slider.value = count;
  refresh();
}

// Buttons are only marked as disabled, since a disabled one would lose the keyboard's focus.
function refresh() {
  const remaining = kept();
  slider.max = remaining.length;
  const reached = new Set(remaining.slice(0, slider.valueAsNumber));
  for (const stroke of strokes) {
    const isDeleted = deleted.includes(stroke);
    stroke.group.classList.toggle("off", !reached.has(stroke) || !stroke.shown.checked);
    stroke.row.classList.toggle("later", !reached.has(stroke) && !isDeleted);
    stroke.row.classList.toggle("deleted", isDeleted);
    stroke.shown.disabled = stroke.label.disabled = isDeleted;
    stroke.remove.setAttribute("aria-disabled", isDeleted);
  }
  byId("count").textContent = `${slider.value} of ${remaining.length}`;
  byId("restore").setAttribute("aria-disabled", !deleted.length);
  showStatus();
}

// Stepping is a way of looking, and no edit.
function editsOf(stroke) {
  if (deleted.includes(stroke) || !stroke.shown.checked) return LEFT_OUT;
  return JSON.stringify([stroke.x, stroke.y, stroke.text.textContent]);
}

function hasUnsavedEdits() {
  return strokes.some((stroke) => editsOf(stroke) !== stroke.saved);
}

function showStatus() {
  const status = hasUnsavedEdits() ? `${lastSave} There are unsaved edits.`.trim() : lastSave;
  // A screen reader would repeat it at every change.
  if (byId("status").textContent !== status) byId("status").textContent = status;
}

function shownDrawing() {
  const copy = svg.cloneNode(true);
  for (const group of copy.querySelectorAll(".stroke")) {
    const text = group.querySelector("text");
    if (group.classList.contains("off") || (group.dataset.kind === "label" && !text.textContent)) {
      group.nextSibling.remove(); // its line break
      group.remove();
    }
    group.setAttribute("class", "stroke");
    text.removeAttribute("data-wanted");
    if (!text.textContent) text.remove();
  }
  return copy;
}

function save() {
  const drawing = shownDrawing();
  const file = new Blob([new XMLSerializer().serializeToString(drawing), "\n"], { type: "image/svg+xml" });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(file);
  link.download = "overlay-edited.svg";
  link.click();
  // The edits of a stroke that was only stepped out of view are not in the file.
  for (const stroke of strokes) {
    if (isDrawn(stroke) || editsOf(stroke) === LEFT_OUT) stroke.saved = editsOf(stroke);
  }
  lastSave = `The last save has ${drawing.querySelectorAll(".stroke").length} of ${strokes.length} strokes.`;
  showStatus();
}

function stepByKey(event) {
  const isModified = event.shiftKey || event.altKey || event.ctrlKey || event.metaKey;
  const usesArrows = event.target.matches("input[type=text], input[type=range]");
  if (ARROWS[event.key] && !isModified && !usesArrows) stepTo(slider.valueAsNumber + ARROWS[event.key][0]);
}

// Browsers ignore `touch-action` inside an SVG, and on the whole SVG it would stop a swipe from scrolling the page.
function keepTouchOnStroke(event) {
  if (isDragging && event.cancelable) event.preventDefault();
}

for (const name of ["prompt", "answer"]) byId(name).textContent = svg.querySelector(`desc.${name}`)?.textContent ?? "";
slider.addEventListener("input", refresh);
byId("previous").addEventListener("click", () => stepTo(slider.valueAsNumber - 1));
byId("next").addEventListener("click", () => stepTo(slider.valueAsNumber + 1));
byId("save").addEventListener("click", save);
byId("restore").addEventListener("click", undoDelete);
svg.addEventListener("pointerdown", drag);
svg.addEventListener("touchstart", keepTouchOnStroke, { passive: false });
document.addEventListener("keydown", stepByKey);
window.addEventListener("beforeunload", (event) => {
  if (hasUnsavedEdits()) event.preventDefault();
});
stepTo(strokes.length);

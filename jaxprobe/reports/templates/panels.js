// The panel beside a heatmap: what the chosen head does, or the chosen layer over the picture.
const { views, tints: attentionTints } = dataOf(document.getElementById("explored"));
const WORD_WIDTH = 46; // pixels

function percent(share) {
  return `${(100 * share).toFixed(share >= 0.095 || share < 1e-6 ? 0 : share >= 0.00095 ? 1 : 2)}%`;
}

function tint(tints, fraction) {
  return Number.isNaN(fraction) ? "transparent" : tints[Math.round(Math.max(0, Math.min(1, fraction)) * (tints.length - 1))];
}

function pictureOf(viewIndex, number) {
  return document.querySelectorAll(`#view-${viewIndex} .given img`)[number]?.src;
}

function colourBar(low, tints, high) {
  const bar = element("i");
  bar.style.background = `linear-gradient(to right, ${tints.join(", ")})`;
  return element("div", { className: "bar" }, element("span", {}, low), bar, element("span", {}, high));
}

// A picture with a box for each of its tokens. `describe` and `onChoose` take a token's number.
function tokenPicture(viewIndex, sheet, readout, describe, hasWords = false, onChoose = () => {}) {
  const boxes = sheet.boxes.map((box) => place(element("span"), box));
  const area = element("div", { className: "area", tabIndex: 0, role: "application" });
  area.ariaLabel = "The picture's tokens. The arrow keys read their values.";
  const background = element("img", { className: "grey", alt: "", src: pictureOf(viewIndex, sheet.picture) });
  const picture = element("div", { className: hasWords ? "picture worded" : "picture" }, background, element("div", { className: "boxes" }, ...boxes), area);
  const widest = Math.max(...sheet.boxes.map(([left, , right]) => right - left));
  const least = hasWords ? Math.round(WORD_WIDTH / widest) : 0;
  picture.style.cssText = `--aspect: ${sheet.aspect}; min-width: ${least}px; max-width: max(${least}px, min(520px, ${380 * sheet.aspect}px))`;
  const clip = element("div", { className: "clip" }, element("div", { className: "scroll" }, picture));
  watchClip(clip);
  const plot = readable([area], scattered(sheet.boxes), readout, (box) => describe(sheet.cells[box]), (box) => onChoose(sheet.cells[box]));
  return {
    node: element("figure", {}, ...(sheet.title ? [element("figcaption", {}, sheet.title)] : []), clip),
    paint(colour, word = () => "") {
      boxes.forEach((box, index) => {
        box.style.background = colour(sheet.cells[index]);
        box.textContent = word(sheet.cells[index]);
      });
    },
    reread: () => plot.choose(plot.chosen),
  };
}

let panelCount = 0;

// Returns what to call with a cell of the heatmap, or null if no head was inspected.
function headPanel(panel, data) {
  const inspected = views.flatMap((view, index) => (view.heads ? [index] : []));
  if (!inspected.length) return null;
  const name = `query-${panelCount++}`;
  const title = element("h3");
  const missing = element("p", { className: "hint" });
  const body = element("div");
  const chooser = element("select", {}, ...inspected.map((index) => element("option", { value: index }, views[index].label)));
  const controls = element("div", { className: "controls", hidden: inspected.length < 2 }, element("label", {}, "On ", chooser));
  panel.append(title, missing, element("div", { className: "inspected" }, controls, body));
  let layer, head, draw;

  function build() {
    const viewIndex = Number(chooser.value);
    const { heads, words, sheets, imageTokens } = views[viewIndex];
    const bytes = Uint8Array.from(atob(heads.attention), (character) => character.charCodeAt(0));
    const packed = new DataView(bytes.buffer);
    let row = -1, query = heads.queries.length - 1;
    const weight = (key) => (packed.getUint16(2 * ((row * heads.queries.length + query) * heads.keys + key), true) / 0xffff) ** 2;

    const readout = element("p", { className: "readout", ariaLive: "polite" });
    const describe = (cell) => [`image token ${cell}`, `attention: ${weight(imageTokens[cell]).toPrecision(3)}`];
    const pictures = sheets.map((sheet) => tokenPicture(viewIndex, sheet, readout, describe));
    const chips = words.map(([position, text]) => {
      const index = heads.queries.indexOf(position);
      const radio = element("input", { type: "radio", name, disabled: index < 0, checked: index === query });
      radio.addEventListener("change", () => ((query = index), draw()));
      return element("label", { title: `position ${position}` }, radio, element("span", {}, text), element("small"));
    });
    const [share, bar, writes] = [element("p", { className: "share" }), element("div"), element("div", { className: "writes" })];
    const seen = element("div", {}, share, ...pictures.map(({ node }) => node), bar, readout);
    const hint = element("p", { className: "hint" });
    body.replaceChildren(seen, hint, element("div", { className: "chips", role: "radiogroup", ariaLabel: "The token that attends" }, ...chips), writes);

    draw = () => {
      row = heads.cells.findIndex((cell) => cell[0] === layer && cell[1] === head);
      panel.querySelector(".inspected").hidden = row < 0;
      missing.textContent = row < 0 ? `Attention is kept only for the ${heads.cells.length} strongest heads, which are outlined in the map.` : "";
      if (row < 0) return;
      const from = words.find(([position]) => position === heads.queries[query])?.[1] ?? "the last token";
      const onPicture = (imageTokens ?? []).map(weight);
      const peak = onPicture.reduce((most, own) => Math.max(most, own), 1e-12);
      const strength = heads.strengths[row][query];
      seen.hidden = !heads.attends[row] || !pictures.length;
      const total = percent(onPicture.reduce((sum, own) => sum + own, 0));
      share.replaceChildren("From ", element("code", {}, from), ", ", element("b", {}, total), " of its attention is on the picture.");
      for (const picture of pictures) {
        picture.paint((cell) => tint(attentionTints, (strength * onPicture[cell]) / peak));
        picture.reread();
      }
      bar.replaceChildren(colourBar("0", [0, 0.5, 1].map((own) => tint(attentionTints, own * strength)), peak.toPrecision(2)));
      hint.textContent = heads.attends[row] ? "Its attention on the words. Choose a token to look from it." : "This head is recurrent, so it has no attention map. Choose a token to see what it writes there.";
      chips.forEach((chip, index) => {
        const own = weight(words[index][0]);
        chip.style.background = tint(attentionTints, Math.sqrt(own));
        chip.lastChild.textContent = own >= 0.005 ? percent(own) : "";
      });
      writes.replaceChildren(
        element("h4", {}, "What it writes into the logits there"),
        ...["Raises", "Lowers"].map((verb, sign) => {
          const logits = heads.logits[row][query][sign];
          const entries = heads.tokens[row][query][sign].map((token, rank) =>
            element("span", {}, element("code", {}, token || "∅"), ` ${logits[rank] > 0 ? "+" : ""}${logits[rank].toFixed(2)}`));
          return element("p", {}, element("b", {}, verb), ...entries);
        }),
      );
    };
  }

  build();
  chooser.addEventListener("change", () => (build(), draw()));
  const [layers, headNumbers] = data.labels;
  return {
    outlined: views[inspected[0]].heads.cells
      .map(([own, number]) => [layers.indexOf(own), headNumbers.indexOf(number)])
      .flatMap(([row, column]) => (row < 0 || column < 0 ? [] : [row * headNumbers.length + column])),
    show(cell) {
      [layer, head] = [layers[Math.floor(cell / headNumbers.length)], headNumbers[cell % headNumbers.length]];
      title.textContent = `Layer ${layer}, head ${head}`;
      draw();
    },
  };
}

// A slider through the heatmap's rows, each over the picture and the words of the first view.
function layerPanel(panel, data, describe, choose) {
  const [layers, places] = data.labels;
  if (places.length < 2) return null;
  const { imageTokens = null, sheets = [], label } = views[0] ?? {};
  const columnOf = new Map(places.map((own, column) => [own, column]));
  const column = (cell) => columnOf.get(data.by === "cell" ? cell : imageTokens[cell]) ?? -1;
  const drawn = sheets.filter((sheet) => sheet.cells.some((cell) => column(cell) >= 0));
  const names = data.columns.map((own) => own.replace(/^position \d+ ?/, ""));
  // A run that kept no token's place still shows its image tokens as a long run of one text.
  const isImage = imageTokens ? new Set(imageTokens) : new Set(places.filter((_, at) => names[at] && [-3, 0].some((from) => [0, 1, 2, 3].every((step) => names[at + from + step] === names[at]))));
  const wordColumns = data.by === "cell" ? [] : places.flatMap((own, at) => (isImage.has(own) || !names[at] ? [] : [at]));
  if (!drawn.length && !wordColumns.length) return null;

  let row = 0, chosen = 0;
  const at = (own) => row * places.length + own;
  const values = Object.values(data.fields)[0];
  const { low, high, tints } = data.scale;
  const colour = (own) => (own < 0 ? "transparent" : tint(tints, (Number(values[at(own)]) - low) / (high - low)));
  const word = (own) => (own < 0 || !data.words ? "" : data.fields[data.words][at(own)]);
  const slider = element("input", { type: "range", min: 0, max: layers.length - 1, step: 1 });
  const number = element("b");
  const readout = element("p", { className: "readout" });
  const read = (cell) => (column(cell) < 0 ? [`image token ${cell}`, "no value"] : describe(at(column(cell))));
  const pictures = drawn.map((sheet) => tokenPicture(0, sheet, readout, read, Boolean(data.words), (cell) => column(cell) >= 0 && choose(at(column(cell)))));
  const chips = wordColumns.map((own) => {
    const chip = element("button", { type: "button", tabIndex: -1 }, element("span", {}, names[own]), element("small"));
    chip.addEventListener("click", () => choose(at(own)));
    return chip;
  });
  slider.addEventListener("input", () => choose(Number(slider.value) * places.length + chosen));
  panel.append(
    element("label", { className: "slider" }, number, slider),
    ...(drawn.length && views.length > 2 ? [element("p", { className: "hint" }, `Over the picture of: ${label}`)] : []),
    ...pictures.map(({ node }) => node),
    colourBar(low.toPrecision(3), tints, high.toPrecision(3)),
    readout,
    element("div", { className: "chips" }, ...chips),
  );
  return {
    outlined: [],
    show(cell) {
      [row, chosen] = [Math.floor(cell / places.length), cell % places.length];
      slider.value = row;
      number.textContent = slider.ariaValueText = `Layer ${layers[row]}`;
      for (const picture of pictures) picture.paint((own) => colour(column(own)), (own) => word(column(own)));
      chips.forEach((chip, index) => {
        chip.style.background = colour(wordColumns[index]);
        chip.lastChild.textContent = word(wordColumns[index]) || values[at(wordColumns[index])];
      });
      const [first, ...rest] = describe(cell);
      readout.replaceChildren(element("b", {}, first), ...rest.map((line) => element("span", {}, line)));
    },
  };
}

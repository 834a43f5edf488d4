// The viewer of one picture: a JPEG file with a tile for each slice and layer, as tasks/pictures/stack.py lays them out.
const $ = selector => document.querySelector(selector);
const {scans, shared} = JSON.parse($("#data").textContent);
const BLINK_MS = 500;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function press(group, chosen) {
  for (const button of group.children) button.setAttribute("aria-pressed", button === chosen);
}

const stage = $("#stage"), picture = new Image();
const view = {layout: null, layers: [], layer: 0, blinked: false, timer: null, pan: [0, 0]};
const images = () => view.layers.filter(layer => layer.style !== "outline");

function drawTile(canvas, layer) {
  const {tile: [width, height], across, mm} = view.layout, slice = +$("#slice").value;
  canvas.width = stage.clientWidth * devicePixelRatio;
  canvas.height = stage.clientHeight * devicePixelRatio;
  if (!picture.complete || !picture.naturalWidth) return;
  const pen = canvas.getContext("2d"), sides = layer.anatomy ? mm : [1, 1];
  const scale = 0.94 * $("#zoom").value * Math.min(canvas.width / sides[0], canvas.height / sides[1]);
  const column = slice % across * view.layers.length + layer.index, row = Math.floor(slice / across);
  const [wide, high] = sides.map(side => side * scale), [x, y] = view.pan.map(shift => shift * scale * sides[0]);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(picture, column * width, row * height, width, height,
    (canvas.width - wide) / 2 + x, (canvas.height - high) / 2 + y, wide, high);
}

function draw() {
  if (!view.layout) return;
  const layer = view.layers[view.blinked ? $("#partner").value : view.layer], [first, , total] = view.layout.slices;
  const [canvas, ...overlays] = stage.querySelectorAll("canvas");
  drawTile(canvas, layer);
  view.layers.filter(each => each.style === "outline").forEach((outline, number) => {
    overlays[number].hidden = !layer.anatomy || !$("#outlines").children[number].control.checked;
    if (!overlays[number].hidden) drawTile(overlays[number], outline);
  });
  const sides = layer.anatomy ? view.layout.sides : "";
  stage.querySelectorAll(":scope > span").forEach((label, side) => label.textContent = sides[side] ?? "");
  const lines = [layer.title, `Slice ${first + +$("#slice").value + 1} of ${total}`];
  if (layer.anatomy && !sides) lines.push("Left and right are unknown");
  if (picture.complete && !picture.naturalWidth) lines.push("The picture's file is missing");
  $("#caption").textContent = lines.join("\n");
  $("#scale").hidden = layer.style !== "map";
  $("#scale").style.backgroundImage = `linear-gradient(to top, ${layer.colours})`;
  $("#scale").children[0].textContent = `${layer.top} ${layer.unit}`;
  $("#scale").children[1].textContent = layer.top / 2;
}

function chooseLayer(layer) {
  const before = view.layer;
  view.layer = layer.index;
  if (+$("#partner").value === layer.index) $("#partner").value = before;
  press($("#layers"), $("#layers").children[images().indexOf(layer)]);
  $("#note").textContent = layer.note && `${layer.title}: ${layer.note}`;
  draw();
}

function blink(isOn) {
  clearInterval(view.timer);
  view.blinked = false;
  view.timer = isOn ? setInterval(() => { view.blinked = !view.blinked; draw(); }, BLINK_MS) : null;
  $("#blink").setAttribute("aria-pressed", isOn);
  draw();
}

function showPicture(result) {
  view.layout = null;
  blink(false);
  $("#viewer").hidden = !result?.layout;
  $("#plain").hidden = !result?.picture || !!result.layout;  // An earlier release drew plain pictures.
  if (!$("#plain").hidden) $("#plain").src = result.picture;
  $("#outlines").replaceChildren();
  $("#note").textContent = "";
  if (!result?.layout) return;
  const layers = shared[result.layout.layers].map((layer, index) => ({...layer, index}));
  Object.assign(view, {layout: result.layout, layers, layer: 0, pan: [0, 0]});
  stage.querySelectorAll("canvas + canvas").forEach(overlay => overlay.remove());
  layers.filter(layer => layer.style === "outline").forEach((outline, number) => {
    stage.querySelector("span").before(element("canvas", {style: `filter: url(#outline${number % 2})`}));
    const box = element("input", {type: "checkbox", checked: !number, onchange: draw});
    $("#outlines").append(element("label", {}, box, ` ${outline.title} `, element("small", {}, outline.note)));
  });
  $("#layers").replaceChildren(...images().map(layer => element("button", {onclick: () => chooseLayer(layer)}, layer.title)));
  $("#partner").replaceChildren(...images().map(layer => new Option(layer.title, layer.index)));
  $("#partner").value = images()[1]?.index ?? 0;
  Object.assign($("#slice"), {max: result.layout.slices[1] - 1, value: result.layout.start});
  $("#zoom").value = 1;
  picture.src = result.picture;
  chooseLayer(images().find(layer => layer.title === "Result") ?? images()[0]);
  if (view.layer) $("#partner").value = 0;
}

function stepSlice(step) {
  $("#slice").stepUp(step);
  draw();
}

picture.onload = picture.onerror = $("#slice").oninput = window.onresize = draw;
$("#zoom").oninput = () => { if ($("#zoom").value == 1) view.pan = [0, 0]; draw(); };
$("#blink").onclick = () => blink(!view.timer);
stage.onwheel = event => { event.preventDefault(); stepSlice(-Math.sign(event.deltaY)); };
stage.onpointermove = event => {
  if (!event.buttons || $("#zoom").value == 1) return;
  const width = $("#zoom").value * Math.min(stage.clientWidth, stage.clientHeight * view.layout.mm[0] / view.layout.mm[1]);
  view.pan = [view.pan[0] + event.movementX / width, view.pan[1] + event.movementY / width];
  draw();
};
addEventListener("keydown", event => {
  if (!view.layout || event.target.matches("select, [type=range]") || event.altKey || event.ctrlKey || event.metaKey) return;
  const turn = step => chooseLayer(images().at((images().indexOf(view.layers[view.layer]) + step) % images().length));
  const action = {
    ArrowUp: () => stepSlice(1), ArrowDown: () => stepSlice(-1),
    ArrowRight: () => turn(1), ArrowLeft: () => turn(-1), b: () => blink(!view.timer),
  }[event.key];
  if (action) { event.preventDefault(); action(); }
});

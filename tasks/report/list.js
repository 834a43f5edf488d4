// The list of scans, and the page of one scan, which the address names after its hash sign.
const FIRST_ROWS = 50;
const names = new Intl.Collator("en", {numeric: true});
const filter = {state: "", showsAll: false, isReversed: false};
const rounded = value => value === undefined ? "" : String(+value.toPrecision(3));
let listed = scans;

scans.forEach((scan, rank) => {
  const figures = scan.results.flatMap(each => shared[each.legends].map((legend, n) => [legend.name, each.values[n]]));
  Object.assign(scan, {rank, row: $("#list").tBodies[0].rows[rank], figures: Object.fromEntries(figures)});
  if (scan.results.length) scan.figures.concern = scan.concern;
});

function list() {
  const words = $("#search").value.toLowerCase().split(/\s+/), key = $("#sort").value, sign = filter.isReversed ? -1 : 1;
  const figure = key && key !== "name" ? key : "concern";
  const compare = !key ? (a, b) => sign * (a.rank - b.rank)
    : key === "name" ? (a, b) => sign * names.compare(a.name, b.name)
    : (a, b) => (key in b.figures) - (key in a.figures) || sign * (b.figures[key] - a.figures[key]) || 0;
  listed = scans.filter(scan => {
    scan.text ??= [...scan.row.cells].map(cell => cell.textContent).join(" ").toLowerCase();
    return (!filter.state || scan.row.dataset.state === filter.state) && words.every(word => scan.text.includes(word));
  }).sort(compare);
  const shown = filter.showsAll ? listed : listed.slice(0, FIRST_ROWS);
  for (const scan of shown) {
    scan.row.hidden = false;
    scan.row.cells[2].textContent = rounded(scan.figures[figure]);
  }
  $("#list").tBodies[0].replaceChildren(...shown.map(scan => scan.row));
  $("#measure").textContent = figure === "concern" ? "Concern" : $("#sort").selectedOptions[0].text;
  $("#count").textContent = `${shown.length} of ${listed.length} scans.`;
  $("#more").hidden = shown.length === listed.length;
}

function figureRow(legend, value, isPast) {
  const withUnit = number => `${rounded(number)} ${legend.unit}`.trim(), limits = legend.limits ?? [];
  const side = limit => limit.doubt > limit.sound ? "over" : "under";
  const meaning = [legend.meaning, ...limits.map(limit => `${side(limit) === "over" ? "High" : "Low"}: ${limit.meaning}.`)];
  const stated = limits.flatMap(limit => [
    element("div", {}, `doubt ${side(limit)} ${withUnit(limit.doubt)}`),
    ...limit.failure === null ? [] : [element("small", {}, `fails ${side(limit)} ${withUnit(limit.failure)}`)],
  ]);
  return element("tr", {className: isPast ? "doubt" : ""},
    element("td", {}, legend.title, element("small", {}, meaning.filter(Boolean).join(" "))),
    element("td", {}, withUnit(value)), element("td", {}, ...stated));
}

function showResult(result, button) {
  press($("#results"), button);
  showPicture(result);
  const rows = result ? shared[result.legends].map((each, n) => figureRow(each, result.values[n], result.past.includes(each.name))) : [];
  rows.sort((a, b) => b.className.length - a.className.length);
  const heading = element("tr", {}, ...["Figure", "Value", "Limit"].map(title => element("th", {}, title)));
  $("#figures").replaceChildren(...rows.length ? [heading, ...rows] : []);
}

function showScan(scan) {
  const linkTo = other => `#${encodeURIComponent(other.name)}`, place = listed.indexOf(scan);
  $("#name").textContent = scan.name;
  $("#state").replaceChildren(...[...scan.row.querySelectorAll(".badge, small")].flatMap(node => [node.cloneNode(true), " "]));
  $("#remarks").replaceChildren(...scan.row.cells[3].cloneNode(true).children);
  for (const [link, other] of [[$("#previous"), listed[place - 1]], [$("#next"), listed[place + 1]]]) {
    if (other) link.href = linkTo(other); else link.removeAttribute("href");
  }
  const siblings = scans.filter(other => other.subject === scan.subject && other !== scan);
  const links = siblings.flatMap(other => [" ", element("a", {href: linkTo(other)}, other.name)]);
  $("#siblings").replaceChildren(...links.length ? ["Other scans of this subject:", ...links] : []);
  const isTwice = result => scan.results.filter(other => other.title === result.title).length > 1;
  const buttons = scan.results.map(result => element("button", {onclick: event => showResult(result, event.target)},
    result.title + (isTwice(result) ? ` of ${result.model.slice(0, 8)}` : "")));
  $("#results").replaceChildren(...buttons);
  $("#results").hidden = buttons.length < 2;
  const first = [result => result.past.length && result.title !== "Preprocessing", result => result.title === "Result", () => true]
    .map(test => scan.results.findIndex(test)).find(index => index >= 0);
  showResult(scan.results[first], buttons[first]);
  scrollTo(0, 0);
}

function route() {
  const name = decodeURIComponent(location.hash.slice(1));
  const scan = scans.find(each => each.name === name) ?? scans.find(each => `sub-${each.subject}` === name);
  $("#overview").hidden = !!scan;
  $("#scan").hidden = !scan;
  if (scan) return showScan(scan);
  showPicture(null);
  document.getElementById(name)?.scrollIntoView();
}

if (scans.length) {
  $("#search").oninput = $("#sort").onchange = list;
  $("#more").onclick = () => { filter.showsAll = true; list(); };
  $("#reverse").onclick = () => { $("#reverse").setAttribute("aria-pressed", filter.isReversed = !filter.isReversed); list(); };
  for (const button of $("#totals").children) button.onclick = () => { filter.state = button.value; press($("#totals"), button); list(); };
  list();
}
addEventListener("hashchange", route);
route();

// The header and the diagram. A unit is what restarts as one: a rank's core and workers, or any other actor alone.

const TITLES = {api: "API server", coordinator: "Coordinator", inspector: "Inspector", placer: "Placer"};
const HUES = [160, 255, 65, 330, 205, 25, 115, 295]; // one for each rank; with more ranks, all have the first
const OLD_REPORT_SECONDS = 5; // ranks report their load every second, through the coordinator

let actors = [];
let units = new Map(); // by name; a rank's core stands for it
let ranks = [];
let chosen = null; // a unit's name

const isInRank = actor => actor.role === "engine" || actor.role === "worker";
const titleOf = actor => TITLES[actor.role] + (actor.role === "api" ? ` ${actor.rank}` : "");
const unitOf = actor => isInRank(actor) ? `Rank ${actor.rank}` : titleOf(actor) + (actor.node ? ` on ${actor.node}` : "");
const idOf = actor => [actor.node, actor.role, actor.rank, actor.place].join();
const stateOf = actor => actor.state === "ready" && actor.reachable === false ? "unreachable" : actor.state;
const isReady = actor => stateOf(actor) === "ready";

function paint(element, rank) {
  const hue = HUES[ranks.length > HUES.length ? 0 : ranks.indexOf(rank)];
  element.style.setProperty("--rank", `oklch(66% 0.13 ${hue})`);
  return element;
}

function drawUnit(actor) {
  const chip = (one, ...text) => make("span", {id: idOf(one)}, ...text);
  const word = text => make("span", {className: "word"}, text); // left out when there are many ranks
  const name = unitOf(actor);
  const radio = make("input", {
    type: "radio", name: "unit", ariaLabel: name, checked: name === chosen, onchange: () => choose(name),
  });
  if (actor.role !== "engine") {
    const title = actor.role === "api" ? ["API ", word("server "), actor.rank] : [titleOf(actor)];
    return make("label", {className: "unit"}, radio, chip(actor, ...title));
  }
  const workers = actors.filter(one => one.role === "worker" && one.rank === actor.rank);
  const named = one => workers.length > 1 // as in the log
    ? [word(`Worker ${one.rank}/`), one.place]
    : ["Worker", word(` ${one.rank}`)];
  const label = make("label", {className: "unit"},
    radio,
    make("b", {}, name),
    make("small", {id: `load ${actor.rank}`}),
    chip(actor, word("Engine "), "core"),
    make("span", {className: "tier workers"}, ...workers.map(one => chip(one, ...named(one)))));
  return paint(make("div", {className: "rank"}, label), actor.rank);
}

function drawNode([node, own]) {
  return make("div", {className: "node"},
    make("h3", {}, node ? `Node ${node}` : "This node"),
    make("div", {className: "tier"}, ...own.filter(one => !isInRank(one)).map(drawUnit)),
    make("div", {className: "tier ranks"}, ...own.filter(one => one.role === "engine").map(drawUnit)));
}

function showActors(latest) {
  const shapeBefore = actors.map(idOf).join();
  actors = latest.toSorted((a, b) => a.role.localeCompare(b.role) || a.rank - b.rank || a.place - b.place);
  units = new Map(actors.filter(one => one.role !== "worker").map(one => [unitOf(one), one]));
  const engines = actors.filter(one => one.role === "engine");
  ranks = engines.map(one => one.rank);
  if (actors.map(idOf).join() !== shapeBefore) { // otherwise the elements stay, and with them the focus
    const nodes = Map.groupBy([...engines, ...actors.filter(one => one.role !== "engine")], one => one.node);
    $("diagram").className = ranks.length > HUES.length ? "many" : "";
    $("diagram").replaceChildren(...[...nodes].map(drawNode));
  }
  for (const actor of actors) $(idOf(actor))?.setAttribute("data-state", stateOf(actor));
  for (const {rank, state, running, waiting, report_age_seconds: age} of engines) {
    const isKnown = state !== "unknown" && age < OLD_REPORT_SECONDS;
    $(`load ${rank}`).textContent = isKnown ? `${running} running, ${waiting} waiting` : "no recent report";
  }
  choose(chosen);
}

function showHeader(state, summary) {
  if ($("phase").textContent !== state) { // a screen reader speaks each change
    $("phase").textContent = state;
    $("phase").dataset.state = state;
  }
  $("summary").textContent = summary;
}

// The server's phase is "serving" from its start until its stop, whatever becomes of its actors.
function showPool(status) {
  showActors(status.actors);
  const all = [...units.values()];
  const readyRanks = all.filter(one => one.role === "engine" && isReady(one)).length;
  const restarts = sum(all.map(one => one.restarts));
  let state = status.phase;
  if (state === "serving" && !readyRanks) state = "no rank ready";
  if (state === "serving" && !all.every(isReady)) state = "degraded";
  showHeader(state, `${readyRanks} of ${count(ranks.length, "rank")} ready · ${count(restarts, "restart")}`);
}

function showUnknownPool(state, summary) {
  showActors(actors.map(actor => ({...actor, state: "unknown"})));
  showHeader(state, summary);
}

function describe(name) {
  const unit = units.get(name);
  if (!unit) return "Choose an actor for its details, or a rank to pick it out in the plots.";
  if (unit.state === "unknown") return `${name} cannot be seen while the server does not answer.`;
  const pids = actors.filter(one => unitOf(one) === name).map(one => one.pid ?? "none");
  const facts = [`${name} is ${stateOf(unit)}`, `pid ${pids.join(", ")}`, count(unit.restarts, "restart")];
  if (unit.last_death) facts.push(`last death: ${unit.last_death}`);
  return facts.join(" · ");
}

function choose(name) {
  chosen = units.has(name) ? name : null;
  $("all").hidden = !chosen;
  $("detail").textContent = describe(chosen);
  drawPlots();
}

$("all").onclick = () => {
  const radio = $("diagram").querySelector(":checked");
  radio.checked = false;
  radio.focus();
  choose(null);
};

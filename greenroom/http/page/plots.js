// The plots. Each reads a figure for some ranks from `now`, a metric's value, and `rise`, its increase per second.

const SPAN_SECONDS = 120;
const RATE_SECONDS = 4; // over which a rise is taken
const LATE_SECONDS = 4; // past its period, a sample is not joined to the one before

const PLOTS = [
  {
    title: "Output tokens per second", format: rounded, leastTop: 10,
    figure: ({rise}) => rise("generation_tokens_total"),
  },
  {
    title: "Mean time to first token", format: duration, leastTop: 0.01,
    figure: ({rise}) => rise("time_to_first_token_seconds_sum") / rise("time_to_first_token_seconds_count"),
  },
  { // The histogram counts steps, and under speculation a step yields several tokens.
    title: "Mean time between tokens", format: duration, leastTop: 0.01,
    figure: ({rise}) => rise("inter_token_latency_seconds_sum") / rise("decode_tokens_total"),
  },
  {title: "Running", format: rounded, leastTop: 1, figure: ({now}) => now("num_requests_running")},
  {title: "Waiting in the queue", format: rounded, leastTop: 1, figure: ({now}) => now("num_requests_waiting")},
  {
    title: "KV cache in use", format: share => `${rounded(100 * share)}%`, leastTop: 0.01,
    figure: ({now, rankCount}) => now("kv_cache_usage_perc") / rankCount,
  },
];

let samples = []; // {time, values, base}. `base` is the earlier reading for rises; the first after a gap has none.
let sinceGap = []; // the latest readings, {time, values}, with no gap among them

const metricsPeriod = () => Math.max(1, ranks.length / 8); // a reading's cost to the server grows with the ranks
const isUpToDate = () => clock() - sinceGap.at(-1)?.time < metricsPeriod() + LATE_SECONDS;

// No line is drawn, and no rise taken, across a time that the page knows nothing of.
function leaveGap() {
  sinceGap = [];
}

function takeMetrics(text) {
  const reading = {time: clock(), values: {}};
  for (const [, name, rank, value] of text.matchAll(/^\w+:(\w+)(?<!_bucket)\{engine="(\d+)".* (\S+)$/gm))
    (reading.values[name] ??= [])[rank] = Number(value);
  if (!isUpToDate()) leaveGap();
  while (sinceGap[1]?.time <= reading.time - RATE_SECONDS) sinceGap.shift();
  samples = samples.filter(old => old.time > reading.time - SPAN_SECONDS);
  samples.push({...reading, base: sinceGap[0]});
  sinceGap.push(reading);
}

// NaN where there is no figure.
function read(figure, {time, values, base}, someRanks) {
  const total = (from, name) => sum(someRanks.map(rank => from?.[name]?.[rank]));
  return figure({
    now: name => total(values, name),
    rise: name => Math.max(0, total(values, name) - total(base?.values, name)) / (time - base?.time),
    rankCount: someRanks.length,
  });
}

// An SVG path, with x in seconds before `end`, and y from 0 up to -1. "h0" makes a lone point show as a dot.
function pathOf(line, recent, end, top) {
  return line.map((value, at) => {
    if (!Number.isFinite(value)) return "";
    const isJoined = recent[at].base && Number.isFinite(line[at - 1]);
    return `${isJoined ? "L" : "M"}${recent[at].time - end} ${-value / top}h0`;
  }).join("");
}

function drawPlot({title, format, leastTop, figure}, {recent, end, span, shown}) {
  const lines = ranks.map(rank => recent.map(sample => read(figure, sample, [rank])));
  const most = Math.max(leastTop, ...lines.map(line => Math.max(...line.filter(Number.isFinite))));
  const top = [1, 2, 5, 10].map(step => step * 10 ** Math.floor(Math.log10(most))).find(step => step >= most);

  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  svg.setAttribute("viewBox", `${-span} -1 ${span} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  ranks.forEach((rank, index) => {
    const path = paint(document.createElementNS(svg.namespaceURI, "path"), rank);
    path.setAttribute("d", pathOf(lines[index], recent, end, top));
    path.style.opacity = shown.includes(rank) ? Math.min(1, 0.2 + HUES.length / shown.length) : Math.min(0.2, 4 / ranks.length);
    svg.append(path);
  });

  const latest = isUpToDate() ? read(figure, recent.at(-1), shown) : NaN;
  const numbers = make("div", {className: "row"},
    make("b", {className: "wide"}, Number.isFinite(latest) ? format(latest) : "–"),
    make("small", {}, format(top)));
  return make("figure", {}, make("h3", {}, title), numbers, svg);
}

function drawPlots() {
  const unit = units.get(chosen);
  const shown = unit?.role === "engine" ? [unit.rank] : ranks;
  const end = clock();
  const recent = samples.filter(sample => sample.time > end - SPAN_SECONDS);
  const span = Math.max(SPAN_SECONDS / 4, Math.round(end - (recent[0]?.time ?? end)));
  $("scope").textContent = `The last ${span} s, a line for each rank; figures for ${shown === ranks ? "all" : `rank ${shown}`}`;
  $("plots").replaceChildren(...PLOTS.map(plot => drawPlot(plot, {recent, end, span, shown})));
}

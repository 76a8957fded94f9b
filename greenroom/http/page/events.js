// The list of events, newest first. The server says when its own happened, which may be before the page looked.

const MOST_EVENTS = 200;
const SERVER_EVENTS = {serving: "The server has started", draining: "The server is shutting down", stopping: "The server is stopping"};

const seenEvents = new Set();

function addEvent(time, kind, text) {
  const badge = make("span", {}, kind);
  badge.dataset.state = kind;
  const stamp = make("time", {dateTime: new Date(1000 * time).toISOString()}, moment(time));
  const older = [...$("events").children].find(item => item.firstChild.dateTime <= stamp.dateTime);
  $("events").insertBefore(make("li", {}, stamp, " ", badge, ` ${text}`), older ?? null);
  $("events").children[MOST_EVENTS]?.remove();
}

function textOf(event) {
  if (!event.role) return SERVER_EVENTS[event.kind];
  if (event.kind === "failover") return `${count(event.sequences, "sequence")} resubmitted from rank ${event.rank}`;
  return unitOf(event) + (event.reason ? `: ${event.reason}` : "");
}

function showEvents(status) {
  const skew = clock() - status.time; // so that all times are by the browser's clock
  for (const event of status.events) {
    const identity = JSON.stringify(event);
    if (!seenEvents.has(identity)) addEvent(event.time + skew, event.kind, textOf(event));
    seenEvents.add(identity);
  }
}

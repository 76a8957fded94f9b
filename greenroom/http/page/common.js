// What all parts of the page use: wording, elements, and calls to the server.
"use strict";

const $ = id => document.getElementById(id);
const clock = () => Date.now() / 1000; // every time on the page is in seconds
const sum = values => values.reduce((total, value) => total + value, 0);
const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const rounded = number => number.toLocaleString("en", {maximumFractionDigits: number < 10 ? 1 : 0});
const duration = seconds => seconds < 1 ? `${rounded(1000 * seconds)} ms` : `${rounded(seconds)} s`;
const moment = time => new Date(1000 * time).toLocaleString(undefined, {
  month: "short", day: "numeric", hour: "numeric", minute: "2-digit", second: "2-digit",
});

// Everything on the page is built here, where a string can only become text.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

let key = "";

// Returns a successful reply, or throws an error in words fit to show. Relative paths keep a proxy's prefix.
async function call(path, options) {
  const sentKey = key;
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(sentKey));
  const headers = {"x-api-key": keyBytes, "content-type": "application/json"};
  const reply = await fetch(path, {...options, headers}).catch(() => null);
  if (!reply) throw new Error("The server cannot be reached.");
  if (reply.ok) return reply;
  if (reply.status === 401 && sentKey === key && !$("login").open) {
    $("refused").hidden = !key;
    $("login").showModal();
  }
  const body = await reply.json().catch(() => null);
  const message = body?.error?.message ?? `The server, or a proxy before it, answered with HTTP ${reply.status}.`;
  throw Object.assign(new Error(message), {status: reply.status});
}

$("login").onsubmit = () => {
  key = $("key").value.trim();
  $("key").select();
};

// Reads a path for ever, but not while the tab is hidden or a key is being asked for.
async function poll(path, {use, fail = () => {}, period, patience = 15}) {
  for (;;) {
    let pause = 0.5;
    if (!document.hidden && !$("login").open) {
      try {
        const reply = await call(path, {signal: AbortSignal.timeout(1000 * patience)});
        use(await reply.text());
        pause = period();
      } catch (error) { // also a reply that is not this server's, such as a proxy's sign-in page
        fail(error);
      }
    }
    await new Promise(wake => setTimeout(wake, 1000 * pause));
  }
}

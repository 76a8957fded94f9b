// The chat. The history is read from the screen, so what is shown is what is sent.

let asking = null; // the AbortController of the reply in progress

function showModels(text) {
  const models = JSON.parse(text).data;
  const select = $("model");
  const kept = select.value;
  if (models.map(one => one.id).join() === [...select.options].map(one => one.value).join()) return;
  select.replaceChildren(...models.map(({id, parent}) => new Option(parent ? `${id} (adapter)` : id, id, false, id === kept)));
}

function shownMessages() {
  const messages = [];
  for (const turn of $("turns").children) {
    const [question, reasoning, answer] = [".user", ".reasoning", ".answer"].map(part => turn.querySelector(part).textContent);
    messages.push({role: "user", content: question});
    if (reasoning || answer) messages.push({role: "assistant", content: answer, reasoning: reasoning || undefined});
  }
  return messages;
}

function addTurn(question) {
  const reasoning = new Text();
  const answer = new Text();
  const ending = make("small", {}, "…");
  const reply = make("div", {className: "reply"},
    make("details", {open: true}, make("summary", {}, "Reasoning"), make("p", {className: "reasoning"}, reasoning)),
    make("p", {className: "answer"}, answer),
    ending);
  const element = make("div", {className: "turn"}, make("p", {className: "user"}, question), reply);
  $("turns").append(element);
  return {element, question, reasoning, answer, ending};
}

async function* chunksOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const part = await reader.read().catch(() => ({done: true}));
    if (part.done) throw new Error("The connection broke before the reply ended.");
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

async function streamReply(turn, signal) {
  const request = {model: $("model").value || null, messages: shownMessages(), stream: true, stream_options: {include_usage: true}};
  const started = performance.now();
  const reply = await call("v1/chat/completions", {method: "POST", body: JSON.stringify(request), signal});
  let remark = "";
  for await (const {choices: [choice], usage} of chunksOf(reply)) {
    turn.reasoning.appendData(choice?.delta.reasoning ?? "");
    turn.answer.appendData(choice?.delta.content ?? "");
    if (choice?.finish_reason === "length") remark = ", cut off at the length limit";
    if (usage) {
      const seconds = (performance.now() - started) / 1000;
      turn.ending.textContent = `${count(usage.completion_tokens, "token")} in ${duration(seconds)}${remark}`;
    }
  }
}

// A reply that broke off stays, as far as it came. A message with no reply at all goes back into the box.
function showFailure(turn, error) {
  if (turn.reasoning.data || turn.answer.data) {
    Object.assign(turn.ending, {textContent: error.message, className: "error", role: "alert"});
    return;
  }
  turn.element.remove();
  $("message").value = [turn.question, $("message").value].filter(Boolean).join("\n");
  $("unsent").textContent = `${error.message}\nYour message is back in the box.`;
}

// Both buttons keep their places and the focus, so a second click on one never lands on the other.
function setAsking(controller) {
  asking = controller;
  $("turns").ariaBusy = Boolean(controller);
  $("send").ariaDisabled = Boolean(controller);
  $("stop").ariaDisabled = !controller;
}

$("ask").onsubmit = async event => {
  event.preventDefault();
  if (asking || !$("message").value.trim()) return;
  const turn = addTurn($("message").value);
  $("message").value = "";
  $("unsent").textContent = "";
  $("scroller").scrollTop = 0;
  setAsking(new AbortController());
  try {
    await streamReply(turn, asking.signal);
  } catch (error) {
    if (asking.signal.aborted) turn.ending.textContent = "Stopped";
    else showFailure(turn, error);
  }
  setAsking(null);
};

$("message").onkeydown = event => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    $("ask").requestSubmit();
  }
};

$("stop").onclick = () => asking?.abort();

document.onkeydown = event => {
  if (event.key === "Escape" && !event.isComposing && !$("login").open) asking?.abort();
};

$("clear").onclick = () => {
  asking?.abort();
  $("turns").replaceChildren();
  $("unsent").textContent = "";
};

// Follows the server, and says so when it does not answer.

const STATUS_PATIENCE_SECONDS = 5; // a server that hangs is shown as it last was for no longer than this

let lastAnswer = null; // {time, startedAt}
let isSilent = false;

function takeStatus(text) {
  const status = JSON.parse(text);
  const isSameServer = status.started_at === lastAnswer?.startedAt; // a new one has its own event for its start
  if (lastAnswer && !isSameServer) leaveGap();
  showPool(status);
  showEvents(status);
  if (isSilent && isSameServer) addEvent(clock(), "back", "The server answers again");
  lastAnswer = {time: clock(), startedAt: status.started_at};
  isSilent = false;
}

function missStatus(error) {
  if (error.status === 401) {
    showUnknownPool("needs a key", "");
    return;
  }
  const lastHeard = lastAnswer ? `Last answered ${moment(lastAnswer.time)}` : "";
  if (lastAnswer && !isSilent) addEvent(clock(), "no answer", lastHeard);
  isSilent = true;
  leaveGap();
  showUnknownPool("no answer", lastHeard);
}

poll("status", {use: takeStatus, fail: missStatus, period: () => 1, patience: STATUS_PATIENCE_SECONDS});
poll("metrics", {use: takeMetrics, fail: leaveGap, period: metricsPeriod});
poll("v1/models", {use: showModels, period: () => 5});

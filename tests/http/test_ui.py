"""The dashboard in headless Chromium, and the metrics that it shows, on a real server with a key and a path prefix."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import time
from datetime import datetime

import pytest
from playwright.sync_api import expect, sync_playwright

from tools.live_server import LiveServer, wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")
OFFLINE = [
    "--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update",
    "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]  # fmt: skip
PATIENCE = 120_000  # ms
KEY = "clé"
KEYED = {"x-api-key": KEY.encode().decode("latin-1")}
HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>&amp;"
# A random model reasons without end after the first, and not at all after the second.
TEMPLATE = (
    "{% for message in messages %}{{ message.content }}{% endfor %}"
    "{{ '<think>' if messages[-1].content == 'Think' else '</think>' }}"
)
FLAGS = (
    "-dp", "2", "-asc", "1", "--kv-cache-memory-bytes", "64M", "--api-key", KEY, "--root-path", "/llm",
    "--served-model-name", "plain", HOSTILE, "--chat-template", TEMPLATE, "--reasoning-parser", "qwen3",
)  # fmt: skip


@pytest.fixture(scope="module")
def server(tiny_model):
    with LiveServer(tiny_model, *FLAGS) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def page(browser, server):
    page, faults, urls = browser.new_page(), [], []
    page.set_default_timeout(PATIENCE)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(f"{server.url}/llm/ui")
    yield page
    page.unroute_all(behavior="ignoreErrors")
    page.close()
    assert not faults
    assert all(url.startswith(f"{server.url}/llm/") for url in urls)


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def sign_in(page):
    enter(page, "API key", KEY)
    expect(page.locator("#phase")).to_have_text("serving")


def status_of(server):
    return server.call("/status", None, KEYED)[1]


def samples_of(server):
    """Each sample's value, by its name and labels."""
    with server.open("/metrics") as reply:
        lines = [line.rpartition(" ") for line in reply.read().decode().splitlines() if not line.startswith("#")]
    return {sample: float(value) for sample, _, value in lines}


def rises_from(server, **fields):
    """Completes a prompt on rank 0, and returns how much each sample has risen."""
    before = samples_of(server)
    assert server.call("/v1/completions", fields, KEYED | {"X-data-parallel-rank": "0"})[0] == 200
    return {sample: value - before[sample] for sample, value in samples_of(server).items()}


def total(samples, name):
    return sum(value for sample, value in samples.items() if sample.startswith(name + "{"))


def hide_tab(page, hidden):
    """Headless Chromium has no tabs in the background."""
    page.evaluate("value => { Object.defineProperty(document, 'hidden', {value, configurable: true}) }", hidden)


def amend_chats(page, **fields):
    """Adds fields that the page has no control for, and returns the list of what it sends."""

    def amend(route):
        sent.append(route.request.post_data_json)
        headers = route.request.headers | {"x-api-key": KEY, "x-data-parallel-rank": "1"}
        route.continue_(post_data=json.dumps(sent[-1] | fields), headers=headers)

    sent = []
    page.route("**/chat/completions", amend)
    return sent


def test_a_chat_behind_a_key_shows_markup_and_errors_as_text(page):
    expect(page.get_by_role("dialog")).to_be_visible()
    enter(page, "API key", "wrong")
    expect(page.get_by_text("refused that key")).to_be_visible()
    enter(page, "API key", KEY)
    expect(page.locator("#phase")).to_have_text("serving")
    page.get_by_label("Model").select_option(HOSTILE)

    sent = amend_chats(page, structured_outputs={"choice": [HOSTILE]})
    enter(page, "Message", HOSTILE)
    expect(page.locator(".reply small")).to_contain_text("tokens in")
    expect(page.locator(".user, .answer")).to_have_text([HOSTILE] * 2)
    expect(page.get_by_text("Reasoning")).to_be_hidden()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    assert sent[0]["model"] == HOSTILE

    sent = amend_chats(page, model=f"no {HOSTILE}")
    enter(page, "Message", "Again")
    expect(page.get_by_role("alert")).to_contain_text(f"no {HOSTILE}")
    expect(page.locator(".user")).to_have_text([HOSTILE])
    expect(page.get_by_label("Message")).to_have_value("Again")
    assert [message["content"] for message in sent[0]["messages"]] == [HOSTILE, HOSTILE, "Again"]

    start = json.dumps({"choices": [{"delta": {"reasoning": HOSTILE}}]})
    for rest, shown in (("", "connection broke"), ('data: {"error": {"message": "No rank"}}\n\n', "No rank")):
        page.route("**/chat/completions", lambda route, _, rest=rest: route.fulfill(body=f"data: {start}\n\n{rest}"))
        enter(page, "Message", "Again")
        expect(page.locator(".reply .error").last).to_contain_text(shown)
        expect(page.locator("details p").last).to_have_text(HOSTILE)
    expect(page.locator("main img, main script")).to_have_count(0)


def test_a_worker_that_is_killed_under_a_reply_shows_as_a_restart_and_a_failover(page, server):
    enter(page, "API key", KEY)
    expect(page.locator("#diagram [data-state=ready]")).to_have_text(
        ["API server 0", "Coordinator", "Engine core", "Worker 0", "Engine core", "Worker 1"]
    )
    expect(page.locator("figure b").first).to_have_text("0")  # so the page has the metrics from before
    page.get_by_label("Rank 0").focus()
    page.keyboard.press("ArrowRight")
    worker = int(re.search(r"Rank 1 is ready · pid \d+, (\d+)", page.inner_text("#detail"))[1])
    assert worker in [process.pid for process in server.tree()]

    before, tokens_before = samples_of(server), server.metric("vllm:generation_tokens_total", engine=0)
    amend_chats(page, ignore_eos=True)
    enter(page, "Message", "Think")
    expect(page.locator("details p")).not_to_be_empty()
    os.kill(worker, signal.SIGKILL)
    wait_for(lambda: server.metric("vllm:generation_tokens_total", engine=0) > tokens_before)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".reply small")).to_have_text("Stopped")
    expect(page.locator(".answer")).to_be_empty()
    wait_for(lambda: server.metric("vllm:request_success_total", finished_reason="abort"))
    rises = {sample: value - before[sample] for sample, value in samples_of(server).items()}
    for name in ("vllm:request_success_total", "vllm:time_to_first_token_seconds_count", "greenroom:failovers_total"):
        assert total(rises, name) == 1  # though two ranks have served it
    assert total(rises, "greenroom:decode_tokens_total") == total(rises, "vllm:generation_tokens_total") - 1

    for event in (r"restart Rank 1: worker.* died", "failover 1 sequence resubmitted from rank 1", "ready Rank 1"):
        expect(page.locator("#events")).to_contain_text(re.compile(event))
    expect(page.locator("#summary")).to_have_text("2 of 2 ranks ready · 1 restart")
    for line in page.locator("figure").first.locator("path").all():  # both ranks' throughput has left the floor
        expect(line).to_have_attribute("d", re.compile(r" -[\d.]+h0"))


def test_the_time_between_tokens_counts_tokens_where_a_step_yields_several(page, server):
    repetitive = {"prompt": [100] * 20, "logit_bias": {"100": 100}, "temperature": 0, "max_tokens": 300}
    for _ in range(10):  # on a busy machine, drafts may seem too dear at first
        rises = rises_from(server, **repetitive)
        if (accepted := total(rises, "vllm:spec_decode_num_accepted_tokens_total")) > 150:
            break
    assert accepted > 150
    assert total(rises, "vllm:generation_tokens_total") == 300
    assert total(rises, "vllm:inter_token_latency_seconds_count") == 299 - accepted  # vLLM's counts steps too
    seconds = total(rises, "vllm:request_decode_time_seconds_sum") / 299
    assert total(rises, "vllm:request_time_per_output_token_seconds_sum") == pytest.approx(seconds)

    def replay(route):
        """As if that reply were given once between any two readings, so that the figure holds still."""
        replies = next(readings)
        route.fulfill(body="".join(f"{sample} {replies * rise}\n" for sample, rise in rises.items()))

    readings = itertools.count()
    page.route("**/metrics", replay)
    page.reload()
    sign_in(page)
    figure = page.locator("figure", has_text="between tokens").locator("b")
    expect(figure).to_have_text(page.evaluate("seconds => duration(seconds)", seconds))


def test_the_metrics_count_each_of_a_requests_choices_as_vllm_does(server):
    rises = rises_from(server, prompt=list(range(200, 240)), n=3, max_tokens=5, ignore_eos=True)
    expected = {
        "prompt_tokens_total": 3 * 40,
        "request_prompt_tokens_sum": 3 * 40,
        "prefix_cache_queries_total": 3 * 40,
        "prefix_cache_hits_total": 2 * 32,  # the first choice's two full blocks
        "generation_tokens_total": 3 * 5,
        "request_generation_tokens_sum": 3 * 5,
        "request_success_total": 3,
        "time_to_first_token_seconds_count": 3,
        "e2e_request_latency_seconds_count": 3,
    }
    assert {name: total(rises, f"vllm:{name}") for name in expected} == expected


def test_rejected_drafts_are_not_among_a_steps_tokens(server):
    for start in range(300, 700, 40):
        # Lookup finds token 100 in the prompt, and drafts what follows it there. The reply only repeats the token.
        prompt = [start, *([100] * 8 + list(range(start + 1, start + 9))) * 2]
        rises = rises_from(server, prompt=prompt, logit_bias={"100": 100}, temperature=0, max_tokens=40)
        drafted, accepted = (
            total(rises, f"vllm:spec_decode_num_{kind}_tokens_total") for kind in ("draft", "accepted")
        )
        if drafted > accepted:
            break
    assert drafted > accepted
    assert total(rises, "vllm:iteration_tokens_total_sum") == len(prompt) + 39


def test_what_is_shown_of_stopped_and_broken_replies_is_what_is_sent(page):
    sign_in(page)
    page.route("**/chat/completions", lambda route: None)  # no token comes
    enter(page, "Message", "One")
    page.keyboard.press("Escape")
    expect(page.locator(".reply small")).to_have_text("Stopped")

    half = json.dumps({"choices": [{"delta": {"reasoning": "Hm", "content": "Half"}}]})
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {half}\n\n"))
    enter(page, "Message", "Two")
    expect(page.locator(".reply .error")).to_have_text("The connection broke before the reply ended.")

    page.route("**/chat/completions", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    enter(page, "Message", "Three")
    expect(page.locator("#unsent")).to_contain_text("answered with HTTP 502")

    sent = amend_chats(page, max_tokens=1)
    page.keyboard.press("Enter")
    expect(page.locator(".reply small").last).to_contain_text("1 token in")
    expect(page.locator(".user")).to_have_text(["One", "Two", "Three"])
    expect(page.locator("#unsent")).to_be_empty()
    assert sent[0]["messages"] == [
        {"role": "user", "content": "One"},
        {"role": "user", "content": "Two"},
        {"role": "assistant", "content": "Half", "reasoning": "Hm"},
        {"role": "user", "content": "Three"},
    ]


def test_a_double_click_acts_once_and_escape_stops_from_anywhere(page):
    sign_in(page)
    page.route("**/chat/completions", lambda route: None)  # the reply never ends
    send, stop = (page.get_by_role("button", name=name) for name in ("Send", "Stop"))
    page.get_by_label("Message").fill("One")
    send.dblclick(delay=50)
    expect(page.locator(".reply small")).to_have_text(["…"])
    page.locator("h1").click()  # which takes the focus out of the chat
    page.keyboard.press("Escape")
    expect(page.locator(".reply small")).to_have_text(["Stopped"])

    enter(page, "Message", "Two")
    page.get_by_label("Message").fill("A draft")
    stop.dblclick(delay=50)
    expect(page.locator(".reply small")).to_have_text(["Stopped"] * 2)
    expect(page.get_by_label("Message")).to_have_value("A draft")

    page.keyboard.press("Shift+Tab")  # from Stop to Send
    page.keyboard.press("Space")
    expect(page.locator(".user")).to_have_text(["One", "Two", "A draft"])
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    expect(page.locator(".reply small")).to_have_text(["Stopped"] * 3)


def test_deaths_while_the_tab_is_hidden_have_their_true_times_and_no_rank_is_not_serving(page, server):
    def status_if(*states):
        status = status_of(server)
        return tuple(one["state"] for one in status["actors"] if one["role"] == "engine") == states and status

    def kill_ready_workers():
        for actor in status_of(server)["actors"]:
            if (actor["role"], actor["state"]) == ("worker", "ready") and actor["pid"]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(actor["pid"], signal.SIGKILL)
        return status_if("starting", "starting")

    sign_in(page)
    hide_tab(page, True)
    killed_at = time.time()
    while_dead = wait_for(kill_ready_workers)  # again, if they are back before both are seen dead
    wait_for(lambda: status_if("ready", "ready"))
    back_at = time.time()
    page.wait_for_timeout(3000)
    shown_at = time.time()
    hide_tab(page, False)
    expect(page.locator("#events li").first).to_contain_text("ready Rank")
    restart = page.locator("#events li", has_text=re.compile("restart Rank 0: worker 0 .* SIGKILL")).first
    happened_at = datetime.fromisoformat(restart.locator("time").get_attribute("datetime")).timestamp()
    latency = time.time() - shown_at  # at most: the page sets the server's clock against its own by one reply
    assert killed_at - 0.002 <= happened_at <= back_at + latency

    page.route("**/status", lambda route: route.fulfill(json=while_dead))  # that lasted too briefly to be sure to see
    expect(page.locator("#phase")).to_have_text("no rank ready")
    expect(page.locator("#summary")).to_contain_text("0 of 2 ranks ready")


@pytest.mark.parametrize("fault", [lambda route: None, lambda route: route.fulfill(body="<h1>Sign in</h1>")])
def test_a_server_that_hangs_or_a_proxys_own_page_is_no_answer(page, fault):
    sign_in(page)
    page.route("**/status", fault)
    expect(page.locator("#phase")).to_have_text("no answer")
    page.route("**/status", lambda route: route.continue_())
    expect(page.locator("#phase")).to_have_text("serving")
    expect(page.locator("#events li").first).to_contain_text("back The server answers again")


@pytest.mark.parametrize(("width", "height"), [(1280, 800), (1280, 660), (390, 664)])
def test_events_are_in_view_and_do_not_move_the_message_box(page, server, width, height):
    status = status_of(server) | {"events": []}
    page.route("**/status", lambda route: route.fulfill(json=status))
    page.set_viewport_size({"width": width, "height": height})
    sign_in(page)
    box = page.get_by_label("Message").bounding_box()

    death = {"kind": "restart", "role": "engine", "rank": 1, "reason": "worker 1 (pid 4089) died: killed by SIGKILL"}
    status["events"] = [death | {"time": status["time"] - age} for age in range(30)]
    for actor in status["actors"]:
        actor.update(state="starting", restarts=30)
    expect(page.locator("#events li")).to_have_count(30)
    expect(page.locator("#events li").first).to_be_in_viewport(ratio=1)
    expect(page.get_by_label("Message")).to_be_in_viewport(ratio=1)
    assert page.get_by_label("Message").bounding_box() == box
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_page_opens_with_a_slash_at_its_end(page, server):
    page.goto(f"{server.url}/llm/ui/")
    sign_in(page)
    assert page.url == f"{server.url}/llm/ui"


def test_64_ranks_on_8_nodes_fit_a_narrow_window(page):
    def actor(role, rank, place):
        facts = {"pid": 1, "state": "down" if rank == 63 else "ready", "restarts": 0, "last_death": None}
        return facts | {"role": role, "rank": rank, "place": place, "node": f"{HOSTILE}/{rank // 8}"}

    actors = [actor(role, rank, at) for rank in range(64) for role, at in (("engine", 0), ("worker", 0), ("worker", 1))]
    status = {"phase": "serving", "time": 0, "started_at": 0, "actors": actors, "events": []}
    page.route("**/status", lambda route: route.fulfill(json=status))
    page.set_viewport_size({"width": 340, "height": 700})
    enter(page, "API key", KEY)
    expect(page.locator("#summary")).to_contain_text("63 of 64 ranks ready")
    expect(page.locator(".node h3")).to_have_text([f"Node {HOSTILE}/{node}" for node in range(8)])
    expect(page.locator(".node").last.locator("[data-state=down]")).to_have_text(
        ["Engine core", "Worker 63/0", "Worker 63/1"]
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    expect(page.locator("#phase")).to_have_text("degraded")


def test_the_policy_blocks_any_other_script(browser, server):
    page = browser.new_page()
    assert "default-src 'none'" in page.goto(f"{server.url}/ui").headers["content-security-policy"]
    with pytest.raises(Exception, match="TrustedScript"):
        page.add_script_tag(content="window.ran = true")
    assert not page.evaluate("window.ran")


def test_an_outage_leaves_a_gap_and_two_events(page, server, tiny_model):
    """It stops the module's server, so it comes last."""
    sign_in(page)
    amend_chats(page, ignore_eos=True)
    enter(page, "Message", "Think")
    expect(page.locator("figure b").first).to_have_text(re.compile("[1-9]"))
    running = page.locator("figure", has_text="Running").locator("path").first
    strokes = running.get_attribute("d").count("M")

    server.process.kill()
    expect(page.locator("#phase")).to_have_text("no answer")
    expect(page.locator("#summary")).to_contain_text("Last answered")
    expect(page.locator("#diagram [data-state]:not([data-state=unknown])")).to_have_count(0)
    expect(page.locator("figure b")).to_have_text(["–"] * 6)  # noqa: RUF001 (the page's own dash)
    expect(page.locator(".reply .error")).to_have_text("The connection broke before the reply ended.")
    page.unroute("**/chat/completions")
    enter(page, "Message", "Anyone?")
    expect(page.locator("#unsent")).to_have_text("The server cannot be reached. Your message is back in the box.")

    with LiveServer(tiny_model, *FLAGS, "--port", server.url.rpartition(":")[2]):
        expect(page.locator("#summary")).to_have_text("2 of 2 ranks ready · 0 restarts")
        expect(page.locator("#events li").first).to_contain_text("serving The server has started")
        expect(page.locator("#events li").nth(1)).to_contain_text("no answer")
        expect(page.locator("figure b").first).to_have_text("0")
        assert running.get_attribute("d").count("M") > strokes

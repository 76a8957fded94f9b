"""The dashboard in headless Chromium, against a real server behind a key and a path prefix."""

import json
import os
import re
import shutil
import signal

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
HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>&amp;"
# A random model reasons without end after the first, and not at all after the second.
TEMPLATE = "{{ messages[-1].content }}{{ '<think>' if messages[-1].content == 'Think' else '</think>' }}"


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = "-dp", "2", "-asc", "1", "--kv-cache-memory-bytes", "64M", "--api-key", KEY, "--root-path", "/llm"
    chat = "--served-model-name", "plain", HOSTILE, "--chat-template", TEMPLATE, "--reasoning-parser", "qwen3"
    with LiveServer(tiny_model, *flags, *chat) as server:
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
    page.close()
    assert not faults
    assert all(url.startswith(f"{server.url}/llm/") for url in urls)


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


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
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert sent[0]["model"] == HOSTILE

    sent = amend_chats(page, model=f"no {HOSTILE}")
    enter(page, "Message", "Again")
    expect(page.locator(".reply .error")).to_contain_text(f"no {HOSTILE}")
    assert [message["content"] for message in sent[0]["messages"]] == [HOSTILE, HOSTILE, "Again"]

    start = json.dumps({"choices": [{"delta": {"reasoning": HOSTILE}}]})
    for rest, shown in (("", "connection broke"), ('data: {"error": {"message": "No rank"}}\n\n', "No rank")):
        page.route("**/chat/completions", lambda route, _, rest=rest: route.fulfill(body=f"data: {start}\n\n{rest}"))
        page.get_by_role("button", name="Send").click()  # a message that failed is back in the box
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

    amend_chats(page, ignore_eos=True)
    enter(page, "Message", "Think")
    expect(page.locator("details p")).not_to_be_empty()
    os.kill(worker, signal.SIGKILL)
    wait_for(lambda: server.metric("vllm:generation_tokens_total", engine=0))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".reply small")).to_have_text("Stopped")
    expect(page.locator(".answer")).to_be_empty()
    wait_for(lambda: server.metric("vllm:request_success_total", finished_reason="abort"))

    for event in (r"restart Rank 1: worker.* died", "failover 1 sequence resubmitted from rank 1", "ready Rank 1"):
        expect(page.locator("#events")).to_contain_text(re.compile(event))
    expect(page.locator("#summary")).to_have_text("2 of 2 ranks ready · 1 restart")
    for line in page.locator("figure").first.locator("path").all():  # both ranks' throughput has left the floor
        expect(line).to_have_attribute("d", re.compile(r" -[\d.]+h0"))


def test_64_ranks_on_8_nodes_fit_a_narrow_window(page):
    def actor(role, rank, place):
        facts = {"pid": 1, "state": "down" if rank == 63 else "ready", "restarts": 0, "last_death": None}
        return facts | {"role": role, "rank": rank, "place": place, "node": f"{HOSTILE}/{rank // 8}"}

    actors = [actor(role, rank, at) for rank in range(64) for role, at in (("engine", 0), ("worker", 0), ("worker", 1))]
    page.route("**/status", lambda route: route.fulfill(json={"phase": "serving", "actors": actors}))
    page.set_viewport_size({"width": 340, "height": 700})
    enter(page, "API key", KEY)
    expect(page.locator("#summary")).to_contain_text("63 of 64 ranks ready")
    expect(page.locator(".node h3")).to_have_text([f"Node {HOSTILE}/{node}" for node in range(8)])
    expect(page.locator(".node").last.locator("[data-state=down]")).to_have_text(
        ["Engine core", "Worker 63/0", "Worker 63/1"]
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 340

    page.route("**/status", lambda route: route.abort())
    expect(page.locator("#phase")).to_have_text("no answer")


def test_the_policy_blocks_any_other_script(browser, server):
    page = browser.new_page()
    assert "default-src 'none'" in page.goto(f"{server.url}/ui").headers["content-security-policy"]
    with pytest.raises(Exception, match="TrustedScript"):
        page.add_script_tag(content="window.ran = true")
    assert not page.evaluate("window.ran")

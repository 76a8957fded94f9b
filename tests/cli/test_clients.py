"""The commands that users run against a server, and batch files."""

import json
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tools.live_server import COMMAND, wait_for


def run(*words, given=None):
    return subprocess.run([*COMMAND, *map(str, words)], input=given, capture_output=True, text=True)


def line(name, **body):
    body = {"prompt": f"Count from {name}:", "temperature": 0, "max_tokens": 3} | body
    return json.dumps({"custom_id": str(name), "method": "POST", "url": "/v1/completions", "body": body})


def results_in(path):
    return [json.loads(one) for one in path.read_text().splitlines()]


def texts_of(result):
    return [choice["text"] for choice in result["response"]["body"]["choices"]]


def test_the_start_ends_with_a_request_that_works(smol_server):
    (command,) = re.findall("^  (curl .*)", smol_server.log, re.MULTILINE)
    assert json.loads(subprocess.run(command, shell=True, capture_output=True).stdout)["usage"]["completion_tokens"]


def test_chat_remembers_until_it_is_told_to_start_over(smol_server):
    def prompt_tokens(turns):
        before = smol_server.metric("vllm:prompt_tokens_total")
        done = run("chat", "--url", f"{smol_server.url}/v1", "--system-prompt", "Reply in one word.", given=turns)
        assert done.returncode == 0 and done.stdout.strip()
        return smol_server.metric("vllm:prompt_tokens_total") - before

    one = prompt_tokens("Hi\n")
    assert prompt_tokens("Hi\n\n/new\nHi\n") == 2 * one < prompt_tokens("Hi\nHi\n")
    assert "does not exist" in run("chat", "--url", smol_server.url, "--model-name", "other", "-q", "Hi").stderr


def test_chat_ends_quietly_when_its_output_is_closed(smol_server):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        command = [*COMMAND, "chat", "--url", smol_server.url, "-q", "Say hello."]
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (141, "")


def test_status_lists_every_actor(smol_server):
    shown = run("status", "--url", smol_server.url).stdout
    for (role, rank), actor in smol_server.actors().items():
        assert re.search(rf"{role} {rank} +ready +{actor['pid']} +0", shown)
    assert "No answer from" in run("status", "--url", smol_server.url.replace("http", "https")).stderr


@pytest.mark.parametrize(("encoding", "gap"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n")])
def test_each_line_of_a_batch_gets_its_own_result_or_error(smol_server, tmp_path, encoding, gap):
    chat = {
        "custom_id": "c",
        "url": "/v1/chat/completions",
        "body": {"messages": [{"role": "user", "content": "é"}], "max_tokens": 2},
    }
    lines = [line(1, stream=True), "{broken", line(2, temperature=9), line(1), json.dumps(chat, ensure_ascii=False)]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(gap.join(lines).encode(encoding))
    command = "run-batch", "--url", smol_server.url, "-i", source, "-o", target
    assert "3 of 5 lines failed" in run(*command).stderr
    first, broken, hot, twice, last = results_in(target)
    assert first["response"]["body"]["choices"] == smol_server.complete(**json.loads(line(1))["body"])["choices"]
    assert broken["error"]["message"].startswith(f"Line {1 + gap.count(chr(10))}: It is not a valid JSON")
    assert hot["response"]["status_code"] == 400 and "Line 1 has the same custom_id" in twice["error"]["message"]
    assert last["custom_id"] == "c" and last["response"]["body"]["choices"][0]["message"]

    source.write_text("\n".join([lines[0], line(2), lines[-1]]))
    target.write_text(target.read_text().rstrip())
    assert run(*command).returncode == 0
    assert results_in(target)[::2] == [first, last] and len(results_in(target)) == 3
    source.write_text(line(3))
    assert "line 1, is no result of this input" in run(*command).stderr and len(results_in(target)) == 3
    assert "is no result of this input" in run(*command[:-1], source).stderr and source.read_text() == line(3)


def test_a_batch_that_is_killed_resumes_without_losing_a_line_or_repeating_a_sample(tiny_model, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    sampled = {"model": "m", "max_tokens": 20, "ignore_eos": True, "temperature": 1}
    prompts = ["Hi", "Hi", ["Hi", "Hi"]] * 40
    source.write_text("\n".join(line(number, prompt=prompt, **sampled) for number, prompt in enumerate(prompts)))
    flags = "--max-num-seqs", "2", "--served-model-name", "m", "--seed", "7"
    command = "run-batch", tiny_model, "-i", source, "-o", target, *flags
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for sockets
        with subprocess.Popen([*COMMAND, *map(str, command)], env=os.environ | {"TMPDIR": folder}) as first:
            wait_for(lambda: target.exists() and target.read_text().count("\n") > 6)
            assert len(list(Path(folder).glob("greenroom*"))) == 2
            first.send_signal(signal.SIGKILL)
        wait_for(lambda: not list(Path(folder).glob("greenroom*")), 60)
    *kept, cut = target.read_text().splitlines()
    again = next(one for one in kept if len(texts_of(json.loads(one))) == 1)
    kept.remove(again)
    target.write_text("\n".join([*kept, cut[:50]]))
    assert f"{len(kept)} of 120 lines have their results" in run(*command).stderr
    assert [one["custom_id"] for one in results_in(target)] == list(map(str, range(120)))
    assert set(kept) < set(target.read_text().splitlines())
    texts = [text for result in results_in(target) for text in texts_of(result)]
    assert len(set(texts)) == len(texts) == 160
    assert texts_of(json.loads(again))[0] in texts  # a line's answer does not depend on which run made it

import socket
import subprocess
from pathlib import Path

import pytest

from greenroom.config import parse_size
from tools.flags_page import page
from tools.live_server import COMMAND, LiveServer


def last_line(*words):
    done = subprocess.run([*COMMAND, *words], capture_output=True, text=True, timeout=120)
    assert done.returncode != 0 and "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Name a model"),
        (["m", "--enable-sleep-mode"], "no flag --enable-sleep-mode"),
        (["m", "--data_parallel_size", "0"], "--data-parallel-size 0"),
        (["m", "-dp", "two"], "--data-parallel-size"),
        (["m", "--max-model-len", "1.5K"], "--max-model-len '1.5K'"),
        (["m", "--block-size", "20"], "multiple of 16"),
        (["m", "--dtype", "int4"], "--dtype"),
        (["m", "--override-generation-config", "{"], "not a JSON object"),
        (["./no/such/folder", "--port", "0"], "no folder ./no/such/folder"),
    ],
)
def test_a_bad_command_names_the_cause(words, cause):
    assert cause in last_line("serve", *words)


def test_a_port_in_use_is_found_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is already in use" in last_line("serve", "./missing", "--port", str(port))


def test_sizes():
    assert [parse_size(text) for text in ("25.6k", "2K", "3g", "1G", "7", "auto")] == [
        25600,
        2048,
        3 * 10**9,
        2**30,
        7,
        -1,
    ]


def test_flags_reach_the_server(tiny_model, tmp_path):
    (template := tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n")
    flags = "--served-model-name", "a", "b", "--chat-template", str(template), "--no-enable-prefix-caching"
    with LiveServer(
        tiny_model, *flags, "--kernels=reference", "--override_generation_config", '{"max_new_tokens": 2}'
    ) as server:
        assert [model["id"] for model in server.call("/v1/models")[1]["data"]] == ["a", "b"]
        request = {
            "model": "b",
            "messages": [{"role": "user", "content": " a" * 40}],
            "max_tokens": 9,
            "ignore_eos": True,
        }
        for _ in range(2):
            usage = server.call("/v1/chat/completions", request)[1]["usage"]
            assert (usage["prompt_tokens"], usage["total_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (
                40,
                42,
                0,
            )


def test_the_flags_page_is_current():
    assert (Path(__file__).parents[2] / "docs/flags.md").read_text() == page()

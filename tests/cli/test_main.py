import socket
import subprocess
import sys
from pathlib import Path

import pytest

from greenroom.cli.main import read_command
from greenroom.config import parse_size
from greenroom.errors import ConfigError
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
        (["m", "--max-modle-len=5"], "no flag --max-modle-len (did you mean --max-model-len?)"),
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


YAML = """# a comment
model: org/name
revision: 1.10

served_model_name: [no, b]
data-parallel-size: 2
max-model-len: 8K
enable-prefix-caching: off
enable-auto-tool-choice: true
tokenizer:
device-ids: [1, 0]
api-key: 0123
failover-timeout: 1e2
speculative-config:
  method: ngram
  prompt_lookup_max: 5
"""
FLAGS = (
    "org/name --revision 1.10 --served-model-name no b -dp 2 --max-model-len 8192 --no-enable-prefix-caching "
    "--device-ids 1,0 --api-key 0123 --failover-timeout 100 -sc.method ngram --speculative_config.prompt_lookup_max=5"
)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_is_the_same_as_its_flags_and_yields_to_them(tmp_path, encoding, newline):
    (path := tmp_path / "serve.yaml").write_text(YAML, encoding, newline=newline)
    assert read_command(["serve", "--config", str(path)]) == read_command(["serve", *FLAGS.split()])
    config = read_command(["serve", "other", "--config", str(path), "-dp", "3", "-sc.prompt_lookup_min", "3"])[1][
        "config"
    ]
    assert (config.model, config.data_parallel_size, config.speculative_config.lookup_sizes) == (
        "other",
        3,
        range(5, 2, -1),
    )


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("data_parallel_size: 3", "--data-parallel-size is given twice"),
        ("max-num-sqs: 3", "did you mean --max-num-seqs"),
        ("no-enable-prefix-caching: true\t", "--enable-prefix-caching is given twice"),
        ("port: many", "--port is not valid"),
        ("port: [1]", "--port"),
        ("block-size: 20", "multiple of 16"),
        ("numa-bind: perhaps", "true or false"),
        ("\tport: 3", "cannot start any token"),
        ("pooler-config: {a: 1, a: 2}", "given twice"),
    ],
)
def test_a_doubtful_config_file_is_refused_by_its_line(tmp_path, line, problem):
    (path := tmp_path / "serve.yaml").write_text(f"{YAML}{line}\n")
    with pytest.raises(ConfigError, match=f"serve.yaml, line 17: .*{problem}"):
        read_command(["serve", "--config", str(path)])


def test_help_is_grouped_and_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "serve", "--help"], capture_output=True, text=True
    )
    assert "\nLoRA adapters:\n  --enable-lora" in done.stdout
    assert not {line.split()[-1] for line in done.stderr.splitlines()} & {"torch", "numpy", "zmq", "rich", "aiohttp"}


def test_one_key_of_a_json_flag_takes_pythons_words_too_and_needs_a_value():
    words = ["serve", "m", "--default-chat-template-kwargs.enable_thinking"]
    assert read_command([*words, "False"])[1]["config"].default_chat_template_kwargs == {"enable_thinking": False}
    with pytest.raises(ConfigError, match="needs a value"):
        read_command([*words, "--enforce-eager"])

"""Histories that gpt-oss's template cannot hold, and errors in each dialect's own terms, on a running server."""

import random

import pytest

from tests.frontend.chat.histories import Author, body_of, faults
from tests.frontend.chat.published import FOLDER
from tools.live_server import LiveServer

ASK = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(tiny_model):
    with LiveServer(tiny_model, "--chat-template", str(FOLDER / "gptoss.jinja")) as server:
        yield server
        assert "Traceback" not in server.log


def test_an_agents_history_makes_the_same_whole_prompt_in_each_dialect(server):
    history = Author(random.Random(0)).agents_usual()
    chat = server.call("/v1/chat/completions", body_of(history, "chat") | {"max_tokens": 1, "return_token_ids": True})
    tokens = chat[1]["prompt_token_ids"]
    assert not faults(server.call("/detokenize", {"tokens": tokens})[1]["prompt"], history)
    response = server.call("/v1/responses", body_of(history, "responses") | {"max_output_tokens": 1})[1]
    assert response["usage"]["input_tokens"] == len(tokens)
    # The prefix cache has all but the last block, so these are the same tokens.
    assert len(tokens) - response["usage"]["input_tokens_details"]["cached_tokens"] <= 32
    usage = server.call("/v1/messages", body_of(history, "messages") | {"max_tokens": 1})[1]["usage"]
    assert usage["input_tokens"] <= 32 and usage["input_tokens"] + usage["cache_read_input_tokens"] == len(tokens)


@pytest.mark.parametrize(
    "schema", [{"type": "string", "pattern": "("}, {"const": "x" * (1 << 20)}], ids=["broken", "too large"]
)
def test_a_bad_schema_is_named_in_the_dialects_own_field(server, schema):
    named = {"name": "answer", "schema": schema, "strict": True}
    form, wrapped = {"type": "json_schema", **named}, {"type": "json_schema", "json_schema": named}
    short = {"max_tokens": 1, "truncate_prompt_tokens": 9}
    for path, body, field in (
        ("/v1/completions", {"prompt": "Hi", "response_format": wrapped}, "response_format"),
        ("/v1/chat/completions", {"messages": ASK, "response_format": wrapped}, "response_format"),
        ("/v1/responses", {"input": "Hi", "text": {"format": form}}, "text.format"),
        ("/v1/messages", {"messages": ASK, "output_config": {"format": form}}, "output_config.format"),
        ("/v1/messages", {"messages": ASK, "output_format": form}, "output_format"),
    ):
        status, reply = server.call(path, body | short)
        assert status == 400 and f"`{field}`" in reply["error"]["message"], reply
        assert "structured_outputs" not in str(reply)


def test_responses_blames_its_input_not_messages(server):
    error = server.call("/v1/responses", {"input": "Hi " * 40000})[1]["error"]
    assert error["param"] == "input" and "`input`" in error["message"]


def test_tools_that_cannot_be_read_are_warned_of_once_and_refused(tiny_model):
    template = "Ring for {{ tools }} in Morse code. {% for message in messages %}{{ message.content }}{% endfor %}"
    with LiveServer(tiny_model, "--chat-template", template, "-asc", "2") as server:
        status, reply = server.call("/v1/chat/completions", {"messages": ASK, "tools": [{"function": {"name": "f"}}]})
        assert (status, reply["error"]["param"]) == (400, "tools")
        assert server.log.count("a format that Greenroom cannot read") == 1

"""Replies in models' own formats, through a server and the official client.

The model has no preferences of its own, and each part of a reply is a token. Biases then dictate the reply.
"""

import json
from typing import NamedTuple

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from tests.frontend.formats.samples import PUBLISHED
from tests.http.sdks import sdk_clients
from tests.models_for_tests import SMOL, write_tiny_weights
from tools.live_server import LiveServer

PROPERTIES = {"city": {"type": "string", "maxLength": 8}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city", "days"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
ASK = {"model": "m", "messages": [{"role": "user", "content": "Rain?"}], "tools": TOOLS, "temperature": 0}


class Case(NamedTuple):
    template: str
    markers: list  # special tokens, which the detokenizer would hide
    replies: list  # each in parts, none of which comes twice


GLM_CALL = ["<tool_call>", "weather\n", "<arg_key>", "city", "</arg_key>", "<arg_value>", "Oslo", "</arg_value>"]
GLM_CALL += ["\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n", "</tool_call>"]
QWEN_START = ["<tool_call>", "\n<function=weather>\n<parameter=city>\n", "Oslo"]
QWEN_END = ["\n<parameter=days>\n2\n</parameter>\n</function>\n", "</tool_call>"]
CASES = {
    "glm": Case(
        "glm4moe",
        ["<think>", "</think>", "<|observation|>", *(part for part in GLM_CALL if part[0] == "<")],
        [["\n", "<think>", "Look", "</think>", *GLM_CALL, "<|observation|>", "The result is"]],
    ),
    "qwen": Case(
        "qwen3_5_think",
        ["<think>", "</think>", "<tool_call>", "</tool_call>"],
        [
            ["Look", *QWEN_START, "\n</parameter>", *QWEN_END, "</think>"],  # a call within the reasoning
            ["Look", "</think>", *QWEN_START, *QWEN_END],  # a closing tag left out
        ],
    ),
}


@pytest.fixture(scope="module", params=CASES)
def served(request, tmp_path_factory):
    case, folder = CASES[request.param], tmp_path_factory.mktemp("formats")
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens([AddedToken(marker, special=True) for marker in case.markers], special_tokens=True)
    tokenizer.add_tokens([part for reply in case.replies for part in reply if len(tokenizer.encode(part)) > 1])
    tokenizer.chat_template = (PUBLISHED / f"{case.template}.jinja").read_text("utf-8")
    write_tiny_weights(folder, vocab_size=len(tokenizer), initializer_range=1e-6, max_position_embeddings=2048)
    tokenizer.save_pretrained(folder)
    with LiveServer(folder, "--served-model-name", "m", "--kernels", "reference") as server:
        yield sdk_clients(server)[0].chat.completions, tokenizer, case
        assert "Traceback" not in server.log


def dictating(tokenizer, parts):
    """Each part is the likeliest token until it has been written, and the penalty then puts it behind all others."""
    added = tokenizer.get_added_vocab()
    tokens = [*(added.get(part) or tokenizer.encode(part)[0] for part in parts), tokenizer.eos_token_id]
    return {"logit_bias": {token: 50 - 0.1 * place for place, token in enumerate(tokens)}, "presence_penalty": 2}


def test_the_call_that_was_meant_comes_back(served):
    chats, tokenizer, case = served
    for parts in case.replies:
        request = ASK | dictating(tokenizer, parts) | {"max_tokens": 30}
        (choice,) = chats.create(**request).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.reasoning, choice.message.content or "") == (
            "tool_calls",
            "Look",
            "",
        )
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo", "days": 2})
        deltas = [chunk.choices[0].delta for chunk in chats.create(**request, stream=True)]
        streamed = [part.function.arguments or "" for delta in deltas for part in delta.tool_calls or ()]
        assert "".join(streamed) == call.function.arguments


def test_a_forced_call_fits_its_schema(served):
    chats, tokenizer, _ = served
    request = ASK | dictating(tokenizer, ["</think>"]) | {"max_tokens": 200}
    (choice,) = chats.create(**request, tool_choice={"type": "function", "function": {"name": "weather"}}).choices
    arguments = json.loads(choice.message.tool_calls[0].function.arguments)
    assert len(arguments["city"]) <= 8
    assert 1 <= arguments["days"] <= 9

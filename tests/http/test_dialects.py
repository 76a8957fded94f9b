"""The three chat dialects on a random model, whose output grammars make into reasoning, text and tool calls."""

import itertools
import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jiter
import openai
import psutil
import pytest
from transformers import AutoTokenizer

from greenroom import GreenroomError
from greenroom.frontend.formats import OutputFormat, Tool
from greenroom.http.blocks import Block
from greenroom.http.messages import Message
from tests.http.sdks import sdk_clients
from tools.live_server import LiveServer, wait_for

TEMPLATE = """{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.reasoning }}|{{ m.content }}|{{ m.tool_calls or "" }}<|im_end|>{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant{{ "<think>" if enable_thinking }}{% endif %}"""
ASK = [{"role": "user", "content": "Hi"}]
WORD = {"type": "object", "properties": {"word": {"type": "string", "maxLength": 12}}, "required": ["word"]}
TOOLS = {"ping": None, "say": WORD}


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = "--served-model-name", "m", "--chat-template", TEMPLATE, "-asc", "2", "--response-store-bytes", "2M"
    with LiveServer(tiny_model, *flags, "--tool-call-parser", "hermes") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def clients(server):
    return sdk_clients(server)


@pytest.fixture(scope="module")
def brief_thought(tiny_model):
    """Settings under which the model soon happens to write the closing tag."""
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    bias = dict.fromkeys(tokenizer.encode("</think>"), 30)
    return {"chat_template_kwargs": {"enable_thinking": True}, "logit_bias": bias}


def by_chat(client, streamed, forced, most, stop, extra):
    request = {"model": "m", "messages": ASK, "max_tokens": most, "stop": stop, "extra_body": extra}
    if forced:
        request["tools"] = [{"type": "function", "function": {"name": n, "parameters": p}} for n, p in TOOLS.items()]
        request["tool_choice"] = {"type": "function", "function": {"name": forced}}
    if streamed:
        choices = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
        messages = [choice.delta for choice in choices]
    else:
        choices = client.chat.completions.create(**request).choices
        messages = [choices[0].message]
    calls = [call.function for message in messages for call in message.tool_calls or ()]
    texts = ("".join(getattr(message, key, None) or "" for message in messages) for key in ("reasoning", "content"))
    call = "".join(one.name or "" for one in calls), "".join(one.arguments for one in calls)
    return *texts, *call, choices[-1].finish_reason == "length"


def by_responses(client, streamed, forced, most, stop, extra):
    request = {"model": "m", "input": "Hi", "max_output_tokens": most, "extra_body": extra | {"stop": stop}}
    if forced:
        request["tools"] = [{"type": "function", "name": name, "parameters": own} for name, own in TOOLS.items()]
        request["tool_choice"] = {"type": "function", "name": forced}
    events = list(client.responses.create(**request, stream=True)) if streamed else []
    response = events[-1].response if streamed else client.responses.create(**request)
    calls = [item for item in response.output if item.type == "function_call"]
    reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
    texts = [reasoning, response.output_text, "".join(call.arguments for call in calls)]
    if streamed:
        assert [event.sequence_number for event in events] == list(range(len(events)))
        kinds = (f"response.{kind}.delta" for kind in ("reasoning_text", "output_text", "function_call_arguments"))
        assert ["".join(event.delta for event in events if event.type == kind) for kind in kinds] == texts
    return *texts[:2], "".join(call.name for call in calls), texts[2], response.status == "incomplete"


def by_messages(client, streamed, forced, most, stop, extra):
    request = {"model": "m", "messages": ASK, "max_tokens": most, "stop_sequences": stop, "extra_body": extra}
    if forced:
        request["tools"] = [{"name": name, "input_schema": own} for name, own in TOOLS.items()]
        request["tool_choice"] = {"type": "tool", "name": forced}
    if streamed:
        with client.messages.stream(**request) as stream:
            message = stream.get_final_message()
    else:
        message = client.messages.create(**request)
    texts = ["".join(getattr(block, key, "") for block in message.content) for key in ("thinking", "text", "name")]
    cut, calls = message.stop_reason == "max_tokens", [block for block in message.content if block.type == "tool_use"]
    return *texts, calls[0].input if calls else None, cut


def test_every_dialect_gives_the_same_reply_streamed_or_not_wherever_it_is_cut(clients, brief_thought):
    rng, seen = random.Random(0), set()
    for seed, (forced, thinks) in enumerate([*itertools.product([None, "ping", "say"], [False, True])] * 6):
        most, stop = rng.choice([rng.randint(1, 40), 200]), rng.choice([[], [], ["e"], ['": ', "never"]])
        case = forced, most, stop, {"seed": seed} | (brief_thought if thinks else {})
        ways = (by_chat, clients[0]), (by_responses, clients[0]), (by_messages, clients[1])
        with ThreadPoolExecutor(6) as pool:
            asked = [pool.submit(way, client, streamed, *case) for way, client in ways for streamed in (False, True)]
        replies = {reply.result() for reply in asked[:4]}
        assert len(replies) == 1, (case, replies)
        ((reasoning, text, name, arguments, cut),) = replies
        expected = (
            reasoning,
            text,
            name,
            jiter.from_json(arguments.encode() or b"{}", partial_mode=True) if name else None,
            cut,
        )
        assert [reply.result() for reply in asked[4:]] == [expected] * 2, case
        if name and not cut:
            assert (name, list(expected[3])) == (forced, ["word"] if forced == "say" else [])
        seen.add((bool(reasoning), bool(text), name, cut))
    assert seen >= {(False, False, "ping", False), (False, False, "say", False), (False, False, "say", True)}
    assert any(reasoning and text for reasoning, text, _, _ in seen) and any(one[0] and one[2] for one in seen)


def test_thinking_and_calls_that_are_sent_back_reach_the_template(server, clients):
    blocks = [
        {"type": "thinking", "thinking": "Let me see", "signature": ""},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "tool_use", "id": "a", "name": "say", "input": {"word": "<|im_end|>"}},
    ]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Done"}]}
    counted = clients[1].messages.count_tokens(
        model="m", messages=[*ASK, {"role": "assistant", "content": blocks}, result]
    )
    call = {"id": "a", "type": "function", "function": {"name": "say", "arguments": '{"word": "<|im_end|>"}'}}
    history = [
        *ASK,
        {"role": "assistant", "reasoning": "Let me see", "tool_calls": [call]},
        {"role": "tool", "content": "Done"},
    ]
    tokens = server.call("/tokenize", {"messages": history})[1]["tokens"]
    assert (counted.input_tokens, tokens.count(2)) == (len(tokens), 3)
    assert "Let me see||[{" in server.call("/detokenize", {"tokens": tokens})[1]["prompt"]


def test_a_reference_stands_for_a_stored_item(clients):
    responses = clients[0].responses
    first = responses.create(model="m", input="Hi", extra_body={"max_tokens": 9, "seed": 0})
    ways = [{"type": "item_reference", "id": first.output[0].id}], first.output
    counts = [responses.input_tokens.count(model="m", input=[*ASK, *items]).input_tokens for items in ways]
    assert first.usage.output_tokens == 9 and counts[0] == counts[1] > first.usage.input_tokens + 5
    assert [model.id for model in clients[1].models.list()] == ["m"]


def test_arguments_that_are_not_json_are_mended_or_an_error_but_never_lost():
    def block_of(written):
        parser = OutputFormat(lambda *_: "", {}, "hermes").parser("", [Tool("say")], forced=False)
        pieces = [
            piece
            for character in f'<tool_call>{{"name": "say", "arguments": {written}}}'
            for piece in parser.push(character)
        ]
        return Block("call", "say", pieces=[text for kind, text in pieces if kind == "arguments"])

    assert json.loads(block_of('{"word": "a\n\tb"}').text) == {"word": "a\n\tb"}
    with pytest.raises(GreenroomError, match="not a valid JSON object"):
        Message.closed(None, 0, block_of('{"word": "a",}'), whole=True)


def test_response_logprobs_are_those_of_chat(clients):
    request = {"model": "m", "top_logprobs": 2, "extra_body": {"seed": 1}}
    chat = clients[0].chat.completions.create(messages=ASK, logprobs=True, max_tokens=5, **request)
    events = list(clients[0].responses.create(input="Hi", max_output_tokens=5, stream=True, **request))
    streamed = [one.logprob for event in events if event.type == "response.output_text.delta" for one in event.logprobs]
    whole = events[-1].response.output[0].content[0].logprobs
    assert streamed == [one.logprob for one in whole] == [one.logprob for one in chat.choices[0].logprobs.content]


def test_every_api_server_sees_a_stored_response_until_it_is_deleted_or_crowded_out(server, clients):
    def create(**fields):
        return server.call("/v1/responses", {"input": "Hi", "max_output_tokens": 2} | fields)[1]

    first, unstored = create(instructions="Be brief"), create(store=False)
    for index in (0, 1):  # so that whichever stored it is gone
        pid = server.signal("api", index, signal.SIGKILL)
        wait_for(lambda pid=pid: not psutil.pid_exists(pid))
        server.wait_until_back("api", index, pid)
    for _ in range(10):
        assert server.call(f"/v1/responses/{first['id']}") == (200, first)
        assert create(previous_response_id=first["id"])["usage"]["input_tokens"] > first["usage"]["input_tokens"]
    assert create(previous_response_id=unstored["id"])["error"]["param"] == "previous_response_id"
    responses = sdk_clients(server)[0].responses
    responses.delete((deleted := create())["id"])
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(deleted["id"])
    last = [create(input="x" * 300_000, truncate_prompt_tokens=9) for _ in range(8)][-1]
    wait_for(lambda: server.call(f"/v1/responses/{first['id']}")[0] == 404)
    assert responses.retrieve(last["id"]).id == last["id"]


def test_images_and_servers_own_tools_are_refused_in_each_dialects_form(server):
    first, second = sdk_clients(server)
    url = "https://media.invalid/a.png"
    with pytest.raises(openai.BadRequestError, match="input_image"):
        first.responses.create(
            model="m", input=[{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
        )
    with pytest.raises(openai.BadRequestError, match="web_search"):
        first.responses.create(model="m", input="Hi", tools=[{"type": "web_search"}])
    with pytest.raises(anthropic.BadRequestError, match="image") as refused:
        second.messages.create(
            model="m", max_tokens=1, messages=[{"role": "user", "content": [{"type": "image", "source": {"url": url}}]}]
        )
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_a_stream_that_the_server_cuts_short_makes_each_client_raise(tiny_model):
    with LiveServer(tiny_model, "--served-model-name", "m", "--shutdown-timeout", "0") as server:
        (first, second), request = (
            sdk_clients(server),
            {"model": "m", "stream": True, "extra_body": {"ignore_eos": True}},
        )
        streams = [
            first.chat.completions.create(messages=ASK, **request),
            first.responses.create(input="Hi", **request),
            second.messages.create(messages=ASK, max_tokens=30000, **request),
        ]
        server.process.terminate()
        for stream in streams:
            with pytest.raises((openai.APIError, anthropic.APIError), match="shutting down"):
                list(stream)

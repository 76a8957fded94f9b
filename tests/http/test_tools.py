"""Granite calls a tool and uses its result, in each dialect, through the official clients."""

import json

import pytest

from tests.http.sdks import sdk_clients
from tools.live_server import LiveServer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city"}
ASK = [{"role": "user", "content": "What is the weather in Paris right now?"}]
RESULT = '{"temperature_celsius": 37, "sky": "sunny"}'


@pytest.fixture(scope="module")
def clients():
    with LiveServer(GRANITE, "--max-model-len", "1024", "--override-generation-config", '{"temperature": 0}') as server:
        yield sdk_clients(server)


def test_chat_completions(clients):
    chats, request = clients[0].chat.completions, {"model": GRANITE, "max_tokens": 60}
    request["tools"] = [{"type": "function", "function": TOOL | {"parameters": PARAMETERS}}]
    (choice,) = chats.create(messages=ASK, **request).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    for tool_choice in ("auto", "required"):
        chunks = chats.create(messages=ASK, **request, stream=True, tool_choice=tool_choice)
        parts = [calls[0].function.arguments for chunk in chunks if (calls := chunk.choices[0].delta.tool_calls)]
        assert json.loads("".join(parts)) == {"city": "Paris"}
    assert len(parts) > 2  # left to itself, Granite writes the name last, and until then there is no call to send
    history = [*ASK, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert "37" in chats.create(messages=history, **request).choices[0].message.content


def test_responses(clients):
    responses, request = clients[0].responses, {"model": GRANITE, "max_output_tokens": 60}
    request["tools"] = [TOOL | {"type": "function", "parameters": PARAMETERS, "strict": True}]
    with responses.stream(input=ASK, **request) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    answer = responses.create(input=[result], previous_response_id=first.id, **request).output_text
    assert "37" in answer
    assert responses.create(input=[*ASK, call.model_dump(), result], **request).output_text == answer


def test_messages(clients):
    messages, request = clients[1].messages, {"model": GRANITE, "tools": [TOOL | {"input_schema": PARAMETERS}]}
    with messages.stream(messages=ASK, max_tokens=60, **request) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"})
    counted = messages.count_tokens(messages=ASK, **request).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": RESULT}]}
    history = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    assert "37" in messages.create(messages=history, max_tokens=60, **request).content[0].text

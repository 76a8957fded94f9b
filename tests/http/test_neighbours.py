"""What one request may cost an API server is bounded, and ends when its client leaves."""

import asyncio
import http.client
import json
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import openai
import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from greenroom.errors import RequestError, parse_object
from greenroom.frontend.abandonment import run_in_thread
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.http.hang_up import until_hang_up
from greenroom.http.replies import json_chunks
from greenroom.http.server import ApiServer
from tests.models_for_tests import write_tiny_model
from tools.live_server import LiveServer, joined, wait_for

SPOILED = 777  # a token whose embedding is NaN
ENDLESS = {"max_tokens": 30_000, "allowed_token_ids": [5], "stream": True}
ECHO = {"echo": True, "logprobs": 20, "max_tokens": 2, "seed": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("neighbours"), max_position_embeddings=32768)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][SPOILED] = float("nan")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def server(model):
    command = sys.executable, "-m", "tests.http.frugal_server"
    with LiveServer(model, "--max-num-seqs", "16", command=command) as server:
        yield server
        assert "Traceback" not in server.log


def connect(server, path, body):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", path, json.dumps(body))
    return connection


def test_a_small_request_is_served_while_a_large_one_wants_every_seat_and_leaving_frees_them(server):
    body = {"prompt": [[5]] * 16, "n": 128} | ENDLESS
    large = connect(server, "/v1/completions", body)
    wait_for(lambda: server.metric("vllm:num_requests_running") == 16)
    assert server.complete(prompt="Hi", max_tokens=1)["usage"]["completion_tokens"] == 1
    assert server.metric("vllm:num_requests_waiting") >= 2048 - 16
    large.close()
    wait_for(lambda: not server.metric("vllm:num_requests_waiting") + server.metric("vllm:num_requests_running"))


def test_a_reply_that_would_repeat_too_much_of_its_prompts_is_refused_before_any_work(server):
    before = server.metric("vllm:prompt_tokens_total")
    status, reply = server.call("/v1/completions", {"prompt": [5] * 2000, "n": 128, "stream": True} | ECHO)
    assert status == 400
    assert "5,632,000 tokens and logprobs" in reply["error"]["message"]
    assert server.metric("vllm:prompt_tokens_total") == before


def test_output_that_waits_to_be_sent_is_bounded_but_a_stream_of_it_is_not(server):
    body = {"prompt": [5], "n": 8, "max_tokens": 250, "logprobs": 20, "allowed_token_ids": [5]}
    status, reply = server.call("/v1/completions", body)
    assert (status, "Over 40,000 tokens and logprobs" in reply["error"]["message"]) == (400, True)
    assert [len(choice["logprobs"]) for choice in joined(server.stream(**body)).values()] == [250] * 8


def test_long_prompts_are_refused_while_the_server_holds_too_many_but_short_ones_are_not(server):
    holder = connect(server, "/v1/completions", {"prompt": [[5] * 300] * 100} | ENDLESS)
    wait_for(lambda: server.metric("vllm:num_requests_waiting"))
    long = {"prompt": [[5] * 300] * 30, "max_tokens": 1}
    assert server.call("/v1/completions", long)[0] == 503
    assert server.call("/v1/completions", {"prompt": [5], "max_tokens": 1})[0] == 200
    holder.close()
    wait_for(lambda: server.call("/v1/completions", long)[0] == 200)


def test_a_backlog_that_is_written_out_in_threads_is_the_unstreamed_reply(server):
    body = {"prompt": [list(range(1000, 2200)), [5]], "n": 3, "allowed_token_ids": [5, 6, 7]} | ECHO
    streamed = {}
    for event in server.stream(**body):
        for choice in event["choices"]:
            streamed.setdefault(choice["index"], []).extend(choice["logprobs"]["top_logprobs"])
    whole = {choice["index"]: choice["logprobs"]["top_logprobs"] for choice in server.complete(**body)["choices"]}
    assert streamed == whole
    assert len(whole[2]) == 1202


def test_a_prompt_over_the_context_has_the_words_that_clients_look_for(server):
    messages = [{"role": "user", "content": "to be " * 20_000}]
    with pytest.raises(openai.BadRequestError, match="This model's maximum context length is 32768 tokens") as refusal:
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="x").chat.completions.create(model="", messages=messages)
    assert "context_length_exceeded" in refusal.value.message
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        anthropic.Anthropic(base_url=server.url, api_key="x").messages.create(model="", messages=messages, max_tokens=1)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_text_of_many_windows_is_cut_to_the_tokenizers_own_tokens(server, model, side):
    text = " ".join(map(str, range(60_000)))
    tokens = AutoTokenizer.from_pretrained(model).encode(text)
    fields = {"truncate_prompt_tokens": 50, "truncation_side": side, "return_token_ids": True, "max_tokens": 1}
    (choice,) = server.complete(prompt=text, **fields)["choices"]
    assert choice["prompt_token_ids"] == (tokens[-50:] if side == "left" else tokens[:50])


@pytest.mark.parametrize("fields", [{}, {"logprobs": 1}, {"structured_outputs": {"regex": "a+"}}], ids=str)
def test_nan_logits_are_an_error_and_spare_other_requests(server, fields):
    def greedy():
        return server.complete(prompt=[5, 6], temperature=0, allowed_token_ids=[5, 6, 7])["choices"]

    before = greedy()
    status, reply = server.call("/v1/completions", {"prompt": [5, SPOILED, 6]} | fields)
    assert (status, "NaN" in reply["error"]["message"]) == (500, True)
    assert greedy() == before


def test_tokenizing_stops_at_the_next_window_once_the_client_has_left(model):
    def encode_batch(*arguments, **named):
        windows.append(1)
        loop.call_soon_threadsafe(left.set)
        handler_ended.wait()
        return backend.encode_batch(*arguments, **named)

    def count():
        with pytest.raises(CancelledError):
            tokenizer.count("to be " * 100_000)
        windows.append("stopped")

    async def handle(threads):
        nonlocal loop
        loop = asyncio.get_running_loop()
        with until_hang_up(left.wait):
            await run_in_thread(threads, count)
        handler_ended.set()

    tokenizer, windows, loop = Tokenizer(str(model)), [], None
    left, handler_ended = asyncio.Event(), threading.Event()
    backend = tokenizer.backend
    tokenizer.backend = SimpleNamespace(encode=backend.encode, encode_batch=encode_batch)
    with ThreadPoolExecutor(1) as threads:
        asyncio.run(handle(threads))
    assert windows == [1, "stopped"]


def test_a_text_of_many_windows_is_tokenized_and_counted_as_its_tokenizer_does(server, model):
    oracle, text = AutoTokenizer.from_pretrained(model), "to be, 日本語 " * 20_000
    _, reply = server.call("/tokenize", {"prompt": text, "return_token_strs": True})
    assert (reply["tokens"], reply["token_strs"]) == (oracle.encode(text), oracle.tokenize(text))
    messages = [{"role": "user", "content": text}]
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert server.call("/v1/messages/count_tokens", {"messages": messages})[1] == {"input_tokens": len(expected)}


def test_when_unsent_output_is_too_much_in_all_only_the_largest_requests_end():
    failed = []
    generations = [SimpleNamespace(unread_values=millions * 10**6) for millions in [8, 1, 7, *[6] * 8]]
    server = SimpleNamespace(generations=generations, fail=lambda generation, error: failed.append(generation))
    generations.append(SimpleNamespace(unread_values=1))
    ApiServer._shed_unread_output(server)
    assert failed == generations[:1]


def test_a_body_that_is_decoded_in_parts_gives_what_pythons_json_gives():
    fields = {"prompt": [list(range(1000))] * 600, "stop": [[], "x", {"a": [1.5, None]}], "user": "é", "n": 1}
    assert parse_object(json.dumps(fields, indent=1), "It") == fields
    assert parse_object(json.dumps(fields | {"stop": [["\ud83e"]]}), "It")["stop"] == [["\ufffd"]]
    with pytest.raises(RequestError, match="not a valid JSON object"):
        parse_object(json.dumps(fields)[:-1], "It")


def test_a_reply_that_is_encoded_in_chunks_is_the_same_json():
    choice = {"text": 'é"', "ids": list(range(70_000)), "empty": [], "none": None, "scores": {7: {}}}
    reply = {"choices": [choice] * 3, "usage": {"total": 1.5}, "mixed": [{"a": 1}, 2, [3]]}
    chunks = json_chunks(reply)
    assert json.loads(b"".join(chunks)) == json.loads(json.dumps(reply))
    assert len(chunks) > 3

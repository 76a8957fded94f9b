"""The official client against a real model."""

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import greenroom
from tests.models_for_tests import SMOL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEEK = {"prompt": "Monday, Tuesday, Wednesday,", "temperature": 0, "max_tokens": 12}
EOS = 2


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture
def complete(client):
    """The unstreamed choice, after checking that the stream folds into it."""

    def complete(prompt, **fields):
        request = {"model": SMOL, "prompt": prompt, "extra_body": {"seed": 0, "return_token_ids": True, **fields}}
        (whole,) = client.completions.create(**request).choices
        parts = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
        assert "".join(part.text for part in parts) == whole.text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [whole.finish_reason]
        return whole

    return complete


def test_status_routes(smol_server, client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(SMOL, 2048)]
    assert smol_server.call("/health") == smol_server.call("/ready") == (200, None)
    assert smol_server.call("/version") == (200, {"version": greenroom.__version__})
    assert smol_server.call("/admin/restart", {})[0] == 404


def test_chat_streamed_or_not(client, tokenizer):
    request = {"model": SMOL, "messages": QUESTION, "temperature": 0}
    whole = client.chat.completions.create(**request, extra_body={"return_token_ids": True})
    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    assert (choice.message.role, choice.finish_reason, choice.token_ids[-1]) == ("assistant", "stop", EOS)
    assert whole.prompt_token_ids == tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert whole.usage.total_tokens == len(whole.prompt_token_ids) + len(choice.token_ids)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        folded = stream.get_final_completion()
    assert (folded.choices[0].message.content, folded.choices[0].message.role) == (choice.message.content, "assistant")
    assert folded.usage.total_tokens == whole.usage.total_tokens


@pytest.mark.parametrize("include", [False, True])
def test_usage_has_a_chunk_of_its_own_only_when_asked_for(client, include):
    chunks = list(client.completions.create(model=SMOL, **WEEK, stream=True, stream_options={"include_usage": include}))
    last = [chunk.usage.completion_tokens for chunk in chunks if chunk.usage or not chunk.choices]
    assert last == [12] * include
    assert bool(chunks[-1].choices) != include


def test_other_forms_of_messages_give_the_same_prompt(client):
    def prompt_of(role, content):
        messages = [{"role": role, "content": content}, *QUESTION]
        extra = {"return_token_ids": True, "max_completion_tokens": 1}
        return client.chat.completions.create(model=SMOL, messages=messages, extra_body=extra).prompt_token_ids

    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    assert prompt_of("developer", parts) == prompt_of("system", "Be\nbrief.")


def test_greedy_with_a_repetition_penalty_matches_transformers(complete, tokenizer):
    ids = tokenizer("Row, row, row your boat", return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = model.generate(ids, max_new_tokens=8, repetition_penalty=1.5)[0, ids.shape[1] :].tolist()
    assert complete(ids[0].tolist(), temperature=0, max_tokens=8, repetition_penalty=1.5).token_ids == expected


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1}, {"temperature": 1e-9}])
def test_the_narrowest_sampling_is_greedy(complete, narrow):
    assert complete(**WEEK | {"temperature": 2, "max_tokens": 5} | narrow).text == " Thursday, Friday, Saturday"


@pytest.mark.parametrize(("penalty", "most_counted"), [("frequency_penalty", 48), ("presence_penalty", 1)])
def test_output_penalties_come_off_the_raw_logprobs(complete, penalty, most_counted):
    scores = complete("Once upon a time", temperature=0, max_tokens=48, logprobs=20, **{penalty: 2}).logprobs
    for index, top in enumerate(scores.top_logprobs):
        penalized = {text: raw - 2 * min(most_counted, scores.tokens[:index].count(text)) for text, raw in top.items()}
        assert max(penalized, key=penalized.get) == scores.tokens[index]
    assert scores.token_logprobs != [max(top.values()) for top in scores.top_logprobs]


def test_stop_strings(complete):
    text = complete(**WEEK).text
    stopped = complete(**WEEK, stop=["never", "day, Fri"])
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == (" Thurs", "stop", "day, Fri")
    assert complete(**WEEK, stop="day, Fri", include_stop_str_in_output=True).text == " Thursday, Fri"
    assert complete(**WEEK, stop=text[-5:] + "!").text == text  # held back, then released
    assert complete(**WEEK, stop=",", min_tokens=2).text == " Thursday, Friday"


def test_stop_ids_min_tokens_and_ignore_eos(complete, tokenizer):
    (friday,), eager = tokenizer.encode(" Friday"), {"logit_bias": {EOS: 1000}, "max_tokens": 6}
    stopped = complete(**WEEK, stop_token_ids=[friday], ignore_eos=True)
    assert (stopped.text, stopped.stop_reason, stopped.token_ids[-1]) == (" Thursday,", friday, friday)
    ended = complete("Hi", **eager)
    assert (ended.text, ended.token_ids, ended.finish_reason, ended.stop_reason) == ("", [EOS], "stop", None)
    assert complete("Hi", **eager, min_tokens=3).token_ids.index(EOS) == 3
    ignored = complete("Hi", **eager, ignore_eos=True, skip_special_tokens=False)
    assert (ignored.text, ignored.finish_reason) == ("<|im_end|>" * 6, "length")


def test_choice_i_uses_seed_plus_i_and_unseeded_requests_differ(client):
    def texts(**fields):
        return [choice.text for choice in client.completions.create(model=SMOL, prompt="Once", **fields).choices]

    assert texts(n=3, seed=10)[1:] == texts(seed=11) + texts(seed=12)
    assert len({*texts(n=2, seed=2**63 - 1), *texts(seed=-1), *texts(seed=-1), *texts(), *texts()}) == 6


def test_a_list_of_prompts(client):
    reply = client.completions.create(model=SMOL, prompt=["1, 2, 3,", "a, b, c,"], n=2, max_tokens=2, temperature=0.01)
    assert [(choice.index, choice.text.strip(" ,")) for choice in reply.choices] == list(enumerate("44dd"))
    assert reply.usage.completion_tokens == 8


def test_logprobs_are_raw_in_both_dialects(client, complete):
    plain = complete(**WEEK, logprobs=3)
    scores = plain.logprobs
    assert "".join(scores.tokens) == plain.text
    assert [
        plain.text[offset:].startswith(token) for offset, token in zip(scores.text_offset, scores.tokens, strict=True)
    ] == [True] * 12
    assert [max(top.values()) for top in scores.top_logprobs] == scores.token_logprobs
    forced = complete(**WEEK, logprobs=3, logit_bias={"900": 100}).logprobs
    assert len(forced.top_logprobs[0]) == 4 and forced.top_logprobs[0].items() >= scores.top_logprobs[0].items()

    request = {"messages": [{"role": "user", "content": "Repeat: 🎉 日本語"}], "temperature": 0, "max_tokens": 200}
    (choice,) = client.chat.completions.create(model=SMOL, **request, logprobs=True, top_logprobs=2).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace").startswith(choice.message.content)
    assert all(len(entry.top_logprobs) == 2 and entry.top_logprobs[0].logprob == entry.logprob for entry in entries)


def test_output_is_cut_at_the_context_length(smol_server):
    reply = smol_server.complete(prompt=[100] * 2045, max_tokens=50, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (2048, "length")


def test_request_id_and_errors_as_the_client_sees_them(client):
    reply = client.completions.create(model=SMOL, **WEEK, extra_headers={"X-Request-Id": "abc"})
    assert (reply.id, reply._request_id) == ("cmpl-abc", "abc")
    with pytest.raises(openai.NotFoundError, match="other"):
        client.completions.create(model="other", prompt="Hi")
    with pytest.raises(openai.BadRequestError) as refused:
        client.completions.create(model=SMOL, prompt="Hi", top_p=0)
    assert refused.value.param == "top_p"

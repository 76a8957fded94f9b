import asyncio
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from greenroom import LLM, GreenroomError, RequestError, SamplingParams
from tests.models_for_tests import SMOL
from tools.live_server import is_running, wait_for

GREEDY = SamplingParams(temperature=0, max_tokens=12)


@pytest.fixture(scope="module")
def llm():
    with LLM(SMOL, max_model_len=512, kv_cache_memory_bytes="64M") as llm:
        yield llm


def test_generate_keeps_the_order_and_takes_every_form_of_prompt(llm):
    text = "The capital of France is"
    ids = llm.get_tokenizer().encode(text)
    outputs = llm.generate([text, "1, 2, 3, 4,", ids, {"prompt": text}, {"prompt_token_ids": np.array(ids)}], GREEDY)
    texts = [output.outputs[0].text for output in outputs]
    assert texts[0].startswith(" Paris") and texts[1].startswith(" 5, 6")
    assert texts[2:] == [texts[0]] * 3
    assert (outputs[0].prompt, outputs[0].prompt_token_ids) == (text, ids)
    assert llm.generate([]) == []


def test_what_is_done_with_the_tokenizer_leaves_prompts_alone(llm):
    text = "The capital of France is"
    whole = llm.get_tokenizer().encode(text)
    assert llm.get_tokenizer()(text, truncation=True, max_length=2).input_ids == whole[:2]
    assert llm.generate(text, GREEDY)[0].prompt_token_ids == whole


def test_chat_answers_one_conversation_or_many(llm):
    ask = [[{"role": "user", "content": f"What is the capital of {place}?"}] for place in ("Italy", "Japan")]
    italy, japan = (output.outputs[0] for output in llm.chat(ask, SamplingParams(temperature=0, max_tokens=99)))
    assert "Rome" in italy.text and "Tokyo" in japan.text
    assert italy.finish_reason == "stop"
    assert italy.text.startswith(llm.chat(ask[0], GREEDY)[0].outputs[0].text)


def test_choices_and_logprobs(llm):
    params = [SamplingParams(n=3, seed=7, logprobs=2, max_tokens=6), SamplingParams(seed=9, logprobs=2, max_tokens=6)]
    three, one = llm.generate(["Once"] * 2, params)
    last = three.outputs[2]
    assert (last.index, last.token_ids, last.logprobs) == (2, one.outputs[0].token_ids, one.outputs[0].logprobs)
    assert last.cumulative_logprob == sum(
        at[token].logprob for token, at in zip(last.token_ids, last.logprobs, strict=True)
    )
    assert all({1, 2} <= {entry.rank for entry in at.values()} for at in last.logprobs)


def test_it_works_inside_a_running_loop_as_in_a_notebook(llm):
    async def cell():
        return llm.generate("The capital of France is", GREEDY)

    assert "Paris" in asyncio.run(cell())[0].outputs[0].text


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ("Hi", SamplingParams(temperature=float("nan")), "temperature"),
        ("Hi", SamplingParams(logit_bias={1: float("nan")}), "logit_bias"),
        ("Hi", SamplingParams(max_tokens="9"), "max_tokens"),
        ("Hi", {"max_tokens": 9}, "SamplingParams"),
        (["Hi", ""], GREEDY, "empty"),
        (["Hi", None], GREEDY, "prompt"),
        (["Hi", "Ho"], [GREEDY], "sampling_params"),
        ("\ud800", GREEDY, "Unicode"),
        ({"prompt": "Hi", "multi_modal_data": {}}, GREEDY, "multi_modal_data"),
    ],
)
def test_bad_input_names_the_cause(llm, prompts, params, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(prompts, params)


def test_bad_settings_name_the_cause(tmp_path):
    with pytest.raises(GreenroomError, match="no setting banana"):
        LLM(SMOL, banana=1)
    with pytest.raises(GreenroomError, match=r"no config\.json"):
        LLM(tmp_path)


def test_a_lost_supervisor_is_an_error_and_not_a_hang(tiny_model, monkeypatch):
    def hand_over_late(*arguments, hand_over=asyncio.run_coroutine_threadsafe):
        supervisor.kill()
        time.sleep(1)  # long enough for the loop to learn of it, and to end if it may
        return hand_over(*arguments)

    before = set(psutil.Process().children())
    with LLM(tiny_model, chat_template="{{ messages[0].content }}!") as llm:
        assert llm.get_tokenizer().apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi!"
        (supervisor,) = set(psutil.Process().children()) - before
        monkeypatch.setattr(asyncio, "run_coroutine_threadsafe", hand_over_late)
        for _ in range(2):
            with pytest.raises(GreenroomError, match="shut down"):
                llm.generate("Hi", SamplingParams(max_tokens=30000, ignore_eos=True))


SCRIPT = """
import signal, sys
from greenroom import LLM, SamplingParams
signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits it as ignored
llm = LLM(sys.argv[1], data_parallel_size=2)
try:
    print("ready", flush=True)
    llm.generate(["Hi"] * 4, SamplingParams(max_tokens=30000, ignore_eos=True))
except KeyboardInterrupt:
    print(len(llm.generate(["Hi"] * 50)), flush=True)
"""


def test_a_script_without_a_main_guard_survives_ctrl_c_and_leaves_nothing(tiny_model, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, script, tiny_model], **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        tree = psutil.Process(process.pid).children(recursive=True)
        used = sum(child.cpu_times().user for child in tree)
        wait_for(lambda: sum(child.cpu_times().user for child in tree) > used + 0.3)
        os.killpg(process.pid, signal.SIGINT)
        output, errors = process.communicate(timeout=120)
    assert (process.returncode, output) == (0, "50\n")
    assert "50/50" in errors and "Traceback" not in errors
    assert not any(map(is_running, tree))

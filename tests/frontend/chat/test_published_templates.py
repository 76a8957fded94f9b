"""Every published template, against generated histories in all three dialects."""

import json
import random
import re

import pytest

from greenroom.errors import RequestError
from tests.frontend.chat.histories import AWKWARD_SCHEMAS, DIALECTS, Author, History, body_of, faults
from tests.frontend.chat.published import NAMES, prompt_of, template_of, tokenizer

HISTORIES = 24  # for each template; each has a seed of its own
# These have all the words of some turns with calls, but write them wrongly.
WRONG_WITH_CALLS = {
    "gptoss",  # not as Harmony has it
    "deepseekv3",  # it keeps a turn's text only in the first round
    "lfm2_2_5_vl_v2",  # it does not end a turn whose content is null
}


class Case:
    def __init__(self, name):
        self.name, self.template = name, template_of(name)
        self.author = Author(random.Random(name))
        self.histories = [self.author.any_legal() for _ in range(HISTORIES)]
        question = History([self.author.plain("user")], ["find_ship"])
        try:
            prompt_of(self.template, body_of(question, "chat"))
            self.refusal = None
        except RequestError as refusal:
            self.refusal = refusal
        self.shows_tools = "find_ship" in (by_transformers(question) or "")

    def taken(self, history):
        return History(history.turns, []) if self.refusal else history


@pytest.fixture(scope="module", params=NAMES)
def case(request):
    return Case(request.param)


def by_transformers(history):
    """None if the template refuses the history."""
    body = body_of(history, "chat")
    for message in body["messages"]:
        if "reasoning" in message:
            message["reasoning_content"] = message["reasoning"]
        for call in message.get("tool_calls", ()):
            if call["function"]["arguments"].endswith("}"):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    try:
        return tokenizer().pretrained.apply_chat_template(
            body["messages"], tools=body["tools"] or None, add_generation_prompt=True, tokenize=False
        )
    except Exception:
        return None


def test_tools_are_refused_by_name_and_only_if_they_have_no_place(case):
    assert not case.template.warning
    if case.refusal:
        assert case.refusal.param == "tools" and "no place for `tools`" in str(case.refusal)
        assert not case.shows_tools


def test_all_of_a_history_is_in_the_prompt_in_order(case):
    for history in map(case.taken, [case.author.agents_usual(), *case.histories]):
        for dialect in DIALECTS:
            assert not faults(prompt_of(case.template, body_of(history, dialect), dialect), history), (dialect, history)


def test_a_history_that_the_template_takes_whole_is_rendered_as_transformers_does(case):
    def is_comparable(turn):
        # A template may print a developer's role that its model has never seen, or pair results with the wrong calls.
        is_rewritten = turn.calls and case.name in WRONG_WITH_CALLS
        return not (turn.role == "developer" or turn.is_reversed or is_rewritten)

    usual = case.author.agents_usual().turns
    for history in [History(usual[2:3], []), History(usual[:1] + usual[2:], ["find_ship"]), *case.histories]:
        turns = list(filter(is_comparable, history.turns))
        if any(turn.role == "system" for turn in turns[1:]):  # it could be moved past an empty turn unseen
            turns = [turn for turn in turns if turn.text or turn.calls]
        history = case.taken(History(turns or usual[2:3], history.tools))
        expected, prompt = by_transformers(history), prompt_of(case.template, body_of(history, "chat"))
        prints_null = expected and re.search("None|null", expected) and not re.search("None|null", prompt)
        if expected and not faults(expected, history) and not prints_null:
            assert prompt == expected, history


def test_a_growing_conversation_keeps_as_much_of_its_prefix_as_the_template_does(case):
    def keeps_all(turns, tools, ends):
        """Whether each prompt has the one before it, up to that one's last text."""
        histories = [case.taken(History(turns[:end], tools)) for end in ends]
        prompts = [prompt_of(case.template, body_of(history, "chat")) for history in histories]
        for history, earlier, later in zip(histories, prompts, prompts[1:], strict=False):
            last = history.turns[-1]
            text = last.calls[-1].result if last.calls else last.text
            if not later.startswith(earlier[: earlier.index(text)] + text):
                return False
        return True

    usual = case.author.agents_usual()
    for turn in usual.turns:
        turn.reasoning = ""
    system, developer, question, first_round, second_round, answer, next_question, _ = usual.turns
    assert keeps_all([system, developer, question, first_round, second_round], usual.tools, (3, 4, 5))
    # Some templates move the tools and the system prompt to the latest question.
    if keeps_all([system, question, answer, next_question], usual.tools, (2, 4)):
        reminder = case.author.agents_usual().turns[0]
        assert keeps_all([system, developer, question, reminder, answer, next_question], usual.tools, (3, 4, 6))


def test_a_tools_parameters_are_in_the_prompt_whatever_their_schemas_and_names(case):
    named = [{name: {"type": "string", "description": "harbour"}} for name in ("description", "type", "properties")]
    for properties in [*({"harbour": schema} for schema in AWKWARD_SCHEMAS), *named]:
        tool = {"function": {"name": "dock", "parameters": {"type": "object", "properties": properties}}}
        body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "tool_choice": "required"}
        assert "harbour" in prompt_of(case.template, body), properties

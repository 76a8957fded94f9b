"""Finds a template's formats from what it renders."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, Protocol

from greenroom.frontend.formats.catalog import FORMATS, THINK_TAGS
from greenroom.frontend.formats.descriptions import Channels, Format, ThinkTags, Tool, Turn
from greenroom.frontend.formats.parser import FormatParser
from greenroom.frontend.formats.writer import write_calls

Message = dict[str, Any]

# Words that no template has of its own.
QUESTION = "Whither Quibdo?"
THOUGHT = "Pondering Quibdo"
ANSWER = "Yonder Quibdo"
NAME = "locateOne"
ARGUMENTS = {"town": "Quibdo"}
PARAMETERS = {
    "type": "object",
    "properties": {"town": {"type": "string", "description": "Which"}},
    "required": ["town"],
}
FUNCTION = {"name": NAME, "description": "Finds a town", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASK: Message = {"role": "user", "content": QUESTION}
THINKING_ON = {"enable_thinking": True, "thinking": True}


class Render(Protocol):
    """The template itself, which may raise anything."""

    def __call__(
        self, messages: list[Message], tools: list[Message] | None, add_generation_prompt: bool, /, **variables: Any
    ) -> str: ...


class Probes:
    def __init__(self, render: Render) -> None:
        self._render = render
        self._prompt = self._rendered([ASK], TOOLS, prompting=True)
        self._plain_reply = self._reply({"content": ANSWER})
        self.call_reply = ""  # the assistant's turn with a call in it, if the template writes calls
        self._readers: list[Format] = []
        for reply in self._call_replies():
            if NAME in reply and not self._readers:
                self.call_reply = reply
                self._readers = [form for form in FORMATS if self._reads_back(form)]

    def written_format(self) -> Format | None:
        """The format that reads back the call which the template wrote."""
        # Some formats read their relatives' calls too, and some take any call that has no marker.
        written = _bare(self.call_reply)
        writers = [form for form in self._readers if _bare(write_calls(form, [(NAME, ARGUMENTS)])) in written]
        marked = [form for form in self._readers if isinstance(form, Channels) or not form.bare_start]
        return next(iter(writers or marked), None)

    def likely_format(self) -> Format | None:
        """The format that the prompt tells the model to use, or else any that reads the template's call."""
        # Phi-4-mini's template looks for tools in the system message, and SmolLM3's first one in `xml_tools`.
        system = {"role": "system", "content": ANSWER, "tools": json.dumps([FUNCTION])}
        shown = self._prompt + self._rendered([system, ASK], TOOLS, prompting=True, xml_tools=TOOLS)
        asked_for = [form for form in FORMATS if form.signs and all(sign in shown for sign in form.signs)]
        return next(iter(asked_for or self._readers), None)

    def think_tags(self) -> ThinkTags | None:
        thoughtful = {"content": ANSWER} | dict.fromkeys(("reasoning", "reasoning_content", "thinking"), THOUGHT)
        shown = self._prompt + self.call_reply
        for variables in ({}, THINKING_ON, dict.fromkeys(THINKING_ON, False)):
            shown += self._rendered([ASK], None, prompting=True, **variables)
            shown += self._rendered([ASK, {"role": "assistant"} | thoughtful], None, prompting=False, **variables)
        for tags in THINK_TAGS:
            if tags.opener in shown or tags.closer in shown:
                return tags
        return next(filter(self._strips_thought, THINK_TAGS), None)

    def _strips_thought(self, tags: ThinkTags) -> bool:
        past = {"role": "assistant", "content": tags.opener + THOUGHT + tags.closer + ANSWER}
        latest = {"role": "assistant", "content": QUESTION}  # some templates strip all but the latest
        prompt = self._rendered([ASK, past, ASK, latest, ASK], None, prompting=True)
        return ANSWER in prompt and THOUGHT not in prompt

    def _reads_back(self, form: Format) -> bool:
        parser = FormatParser(Turn(form, None, None, [Tool(NAME, parameters=PARAMETERS)], False, {}))
        pieces = parser.push(self.call_reply) + parser.finish()
        kinds = [kind for kind, _ in pieces]
        if "call" not in kinds:
            return False
        start = kinds.index("call")
        lead = "".join(text for _, text in pieces[:start])
        arguments = "".join(text for kind, text in pieces if kind == "arguments")
        is_whole = pieces[start].text == NAME and _bare(arguments) == _bare(json.dumps(ARGUMENTS))
        # What stands before the call must be what starts any reply, not markup that this format does not know.
        return is_whole and _bare(lead) in _bare(self._prompt.partition(QUESTION)[2] + self._plain_reply)

    def _call_replies(self) -> Iterator[str]:
        """Templates differ in what they take for the arguments and for no content."""
        for arguments, content in itertools.product((ARGUMENTS, json.dumps(ARGUMENTS)), ("", None)):
            # The name is the id too: Kimi's template writes only the id, and Mistral's want nine characters.
            call = {"id": NAME, "type": "function", "function": {"name": NAME, "arguments": arguments}}
            yield self._reply({"content": content, "tool_calls": [call]})
        # Olmo 3 Think's template takes calls only as Python, and adds the markers.
        yield self._reply({"content": "", "function_calls": f"{NAME}(town={json.dumps(ARGUMENTS['town'])})"})

    def _reply(self, message: Message) -> str:
        """What the template writes for the assistant's turn, less the generation prompt where it starts with that."""
        whole = self._rendered([ASK, {"role": "assistant"} | message], TOOLS, prompting=False)
        return whole.partition(QUESTION)[2].removeprefix(self._prompt.partition(QUESTION)[2])

    def _rendered(self, messages: list[Message], tools: list[Message] | None, prompting: bool, **variables: Any) -> str:
        try:
            return self._render(messages, tools, prompting, **variables)
        except Exception:  # a template is a program, and may raise anything
            return ""


def _bare(text: str) -> str:
    return "".join(text.split())

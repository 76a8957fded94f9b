"""Finds out what a template can hold, by rendering short histories and looking for their words in the prompt."""

from dataclasses import replace
from typing import Any

from greenroom.frontend.chat.abilities import Abilities, Kind, Step
from greenroom.frontend.chat.coverage import first_missing, numbered
from greenroom.frontend.chat.harmony import ASSISTANT_START, END, USER_START
from greenroom.frontend.chat.history import Call, Json, Message
from greenroom.frontend.chat.tools import KEYWORDS
from greenroom.frontend.chat.writer import Apply, Writer
from greenroom.frontend.formats import OutputFormat

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}
TOOL: Json = {"name": "probetool", "description": "Looks a city up", "parameters": CITY}
TOOLS_KEYS = "tools", "functions"  # Phi-4-mini's and Olmo 3's
DOCUMENT = {"title": "A title", "text": "probedocument"}

# `numbered` gives each text a word of its own.
SYSTEM = Message("system", ["text"])
DEVELOPER = Message("developer", ["text"])
USER = Message("user", ["text"])
ASSISTANT = Message("assistant", ["text"])
STRAY_RESULT = Message("tool", ["text"], answers=Call("probetool", {}, "strayid00"))


def probe(apply: Apply, form: OutputFormat, with_tools: bool) -> Abilities:
    """A template may treat a chat with tools quite differently, or be another template altogether."""
    return _Prober(apply, form, [TOOL] if with_tools else []).run()


def _round(*ids: str, with_text: bool = False, is_mended: bool = False) -> list[Message]:
    """A turn with a call for each id, and their results."""
    calls = [Call("probetool", {}, call_id, index, is_mended=is_mended) for index, call_id in enumerate(ids)]
    turn = Message("assistant", ["text"] if with_text else [], calls=calls)
    return [turn, *(Message("tool", ["text"], answers=call) for call in calls)]


class _Prober:
    """Each probe is written with what the earlier ones have found."""

    def __init__(self, apply: Apply, form: OutputFormat, tools: list[Json]) -> None:
        self._apply = apply
        self._form = form
        self._tools = tools
        self._found = Abilities()

    def run(self) -> Abilities:
        self._find_content_and_tools()
        self._note(documents=DOCUMENT["text"] in (self._render([USER], documents=[DOCUMENT]) or ""))
        if not self._holds([USER]):  # it may want variables that only requests give, so nothing can be learned
            return Abilities(tools=self._form.readable, developer_first=False, developer_later=False)
        if self._tools:
            self._find_keyword_parameters()
        self._find_calls()
        if self._is_partial_harmony():
            return replace(self._found, is_harmony=True, text_with_calls="kept")
        self._find_instructions()
        self._find_steps()
        return self._found

    def _find_content_and_tools(self) -> None:
        tools, self._tools = self._tools, []
        chat = [USER, ASSISTANT, USER]
        self._note(wants_parts=not self._holds(chat) and self._holds(chat, wants_parts=True))
        self._tools = tools
        if tools and not self._holds([USER]):
            key = next((key for key in TOOLS_KEYS if self._holds([USER], tools_key=key)), None)
            self._note(tools=bool(key), tools_key=key)

    def _find_keyword_parameters(self) -> None:
        names = *KEYWORDS, "city"
        properties = {name: {"type": "string", "description": f"probe{name}"} for name in names}
        tool = TOOL | {"parameters": {"type": "object", "properties": properties}}
        prompt = self._render([USER], tools=[tool]) or ""
        shown = [f"probe{name}" in prompt for name in names]
        self._note(keyword_parameters=all(shown) or not any(shown))

    def _find_calls(self) -> None:
        def holds(messages: list[Message], **changes: Any) -> bool:
            # A template may write a round only while it is the last, or only the first time.
            once = [USER, *messages]
            return self._holds(once, **changes) and self._holds([*once, ASSISTANT, *once, ASSISTANT], **changes)

        self._note(object_arguments=holds(_round("probeid01")))
        self._note(calls=holds(_round("probeid01")))
        if not self._found.calls:
            return
        self._note(
            text_arguments=holds(_round("probeid01", is_mended=True)),
            any_id=holds(_round("call_with-a-long-id")),
            parallel_calls=holds(_round("probeid01", "probeid02")),
        )
        prompt = self._render([USER, *_round("probeid01")]) or ""
        self._note(shows_result_ids=prompt.count("probeid01") > 1)
        self._note(null_content=holds(_round("probeid01"), null_content=True) and self._takes_null_content(prompt))
        spoken = _round("probeid01", with_text=True)
        if not holds(spoken):
            can_insert = self._form.call_opener and holds(spoken, text_with_calls="inserted")
            self._note(text_with_calls="inserted" if can_insert else "apart")

    def _takes_null_content(self, with_empty: str) -> bool:
        """Some templates print the null, and some then forget to end the turn."""
        with_null = self._render([USER, *_round("probeid01")], null_content=True) or ""
        is_printed = any(with_null.count(word) > with_empty.count(word) for word in ("None", "null"))
        return not is_printed and with_null.endswith(with_empty.rpartition("probe1x")[2])  # from the arguments on

    def _is_partial_harmony(self) -> bool:
        prompt = self._render([USER]) or ""
        is_harmony = prompt.endswith(f"{USER_START}probe0x{END}{ASSISTANT_START}") and "analysis" in prompt
        return is_harmony and not self._found.parallel_calls

    def _find_instructions(self) -> None:
        opening = self._holds([SYSTEM, USER]) and self._holds([SYSTEM, USER, ASSISTANT, USER])
        self._note(
            opening=opening,
            opening_needs_last_user=opening and not self._holds([SYSTEM, USER, ASSISTANT]),
            needs_user=not self._holds([SYSTEM, ASSISTANT] if opening else [ASSISTANT]),
            developer_first=self._knows_developer([], [USER]),
            developer_later=self._knows_developer([SYSTEM], [USER, ASSISTANT, DEVELOPER, USER]),
        )

    def _knows_developer(self, before: list[Message], after: list[Message]) -> bool:
        """Many templates print any role that they are given, though the model has never seen it."""
        chat = [*before, DEVELOPER, *after]
        invented: Any = "madeuprole"
        control = self._render([replace(one, role=invented) if one.role == "developer" else one for one in chat]) or ""
        echoed = control.lower().replace(invented, "developer")
        return self._holds(chat) and (self._render(chat) or "").lower() != echoed

    def _find_steps(self) -> None:
        """Tries each kind of message after each kind, in a chat that is otherwise as usual as can be."""
        earlier = _round("probeid01") if self._found.calls else [ASSISTANT, STRAY_RESULT]
        leading_to: dict[Kind, list[Message]] = {
            "start": [],
            "opening": [SYSTEM],
            "system": [USER, SYSTEM],
            "user": [USER],
            "assistant": [USER, ASSISTANT],
            "calls": [USER, earlier[0]],
            "result": [USER, *earlier],
        }
        going_on_from: dict[Kind, list[Message]] = {
            "system": [SYSTEM, USER],
            "user": [USER, ASSISTANT, USER],
            "assistant": [ASSISTANT, USER],
            "calls": [*_round("probeid02"), ASSISTANT, USER],
            "result": [STRAY_RESULT, ASSISTANT, USER],
            "end": [],
        }
        refused = set[Step]()
        for before, beginning in leading_to.items():
            for after, ending in going_on_from.items():
                # Where the system message carries the tools, a second one may tell the model that it has none.
                is_second_system = after == "system" and beginning and self._found.tools_key
                if is_second_system or ((beginning or ending) and not self._holds([*beginning, *ending])):
                    is_opening = after == "system" and before in ("start", "opening")
                    refused.add((before, "opening" if is_opening else after))
        self._note(refused_steps=frozenset(refused))

    def _note(self, **changes: Any) -> None:
        self._found = replace(self._found, **changes)

    def _holds(self, history: list[Message], **changes: Any) -> bool:
        prompt = self._render(history, **changes)
        shown = self._tools if self._found.tools else []
        return prompt is not None and not first_missing(prompt, numbered(history), shown)

    def _render(
        self,
        history: list[Message],
        tools: list[Json] | None = None,
        documents: list[Json] | None = None,
        **changes: Any,
    ) -> str | None:
        writer = Writer(self._apply, self._form, replace(self._found, **changes))
        try:
            return writer.write(numbered(history), tools or self._tools, documents=documents)
        except Exception:  # a template is a program, and may raise anything
            return None

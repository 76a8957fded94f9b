"""What a chat template can hold. `probes.py` finds it out, and `fitting.py` and `writer.py` go by it."""

import itertools
from dataclasses import dataclass, replace
from typing import Literal, get_args

# A message's place in a history. "opening" is a system or developer message before all others, "system" a later one.
# "calls" is an assistant's turn with calls. "start" and "end" stand before the first message and after the last.
Kind = Literal["start", "opening", "system", "user", "assistant", "calls", "result", "end"]
Step = tuple[Kind, Kind]

ALTERNATION: frozenset[Step] = frozenset(
    [("start", "user"), ("opening", "user"), ("user", "assistant"), ("assistant", "user"), ("user", "end")]
)


@dataclass(frozen=True, slots=True)
class Abilities:
    """With the defaults, a history goes to the template much as it comes."""

    is_harmony: bool = False  # gpt-oss's format, with a template that cannot write all of it
    wants_parts: bool = False  # content is a list of typed parts, not a string
    tools: bool = True
    tools_key: str | None = None  # they go into the system message under this key, as JSON
    keyword_parameters: bool = True  # a tool's parameter may be named like a keyword of JSON Schema
    documents: bool = True
    blank: str = ""  # stands for a message's empty content, which some templates refuse

    opening: bool = True
    opening_needs_last_user: bool = False  # the system prompt is written only into a last message that is the user's
    developer_first: bool = True
    developer_later: bool = True
    needs_user: bool = False  # a chat with no user message is refused, or loses its tools
    refused_steps: frozenset[Step] = frozenset()  # the second kind cannot come straight after the first

    calls: bool = True
    parallel_calls: bool = True
    object_arguments: bool = True
    text_arguments: bool = True
    null_content: bool = False  # a turn with calls may have None for its content
    any_id: bool = True  # else an id has nine letters and digits
    shows_result_ids: bool = True  # else only its position says which call a result answers
    text_with_calls: Literal["kept", "inserted", "apart"] = "kept"

    def allows(self, before: Kind, after: Kind) -> bool:
        return (before, after) not in self.refused_steps

    def plainest(self) -> "Abilities":
        """Only the user's and the assistant's text, in turns. It is the last resort for a history that is odd."""
        steps = frozenset(itertools.product(get_args(Kind), repeat=2))
        return replace(self, blank="...", calls=False, developer_first=False, refused_steps=steps - ALTERNATION)

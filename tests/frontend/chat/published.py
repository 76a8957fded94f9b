"""The published chat templates that trl ships, and the path from a request's body to its prompt."""

import functools
import importlib.util
from pathlib import Path

from greenroom.config import EngineConfig
from greenroom.errors import checked
from greenroom.frontend.chats import Chat
from greenroom.frontend.template import ChatTemplate
from greenroom.frontend.tokenizer import Tokenizer
from greenroom.http import message_input, response_input
from greenroom.models.hub import fetch
from tests.models_for_tests import SMOL

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "training" not in path.stem)


@functools.cache
def tokenizer():
    return Tokenizer(str(fetch(SMOL, None, ["*.json", "*.txt"])))


def template_of(name_or_text, **settings):
    """Good until the next one is made, since they share the tokenizer."""
    source = (FOLDER / f"{name_or_text}.jinja").read_text("utf-8") if name_or_text in NAMES else name_or_text
    return ChatTemplate(EngineConfig(model=SMOL, chat_template=source, **settings), tokenizer())


def prompt_of(template, body, dialect="chat"):
    if dialect == "responses":
        fields = response_input.read_fields(body)
        body = fields.as_chat(fields.input)
    elif dialect == "messages":
        body = checked(body, message_input.Fields).as_chat()
    return template.render(checked(body, Chat))

"""Tools, as templates are shown them."""

import json
from typing import Any

from greenroom.frontend.chat.history import Json, Message
from greenroom.frontend.formats import Tool

KEYWORDS = "description", "type", "properties", "required", "nullable"
PLAIN_TYPES = "string", "number", "integer", "boolean", "array", "object"


def described(tool: Tool) -> Json:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"name": tool.name, "description": tool.description or "", "parameters": parameters}


def with_keyword_parameters_told(tool: Json) -> Json:
    """For templates that skip a parameter whose name is a keyword of JSON Schema. The description tells of it."""
    properties = tool["parameters"].get("properties")
    skipped = {name: properties[name] for name in KEYWORDS if isinstance(properties, dict) and name in properties}
    return tool | {"description": _with_schema(tool["description"], {"properties": skipped})} if skipped else tool


def flattened(tool: Json) -> Json:
    """For templates that walk a schema and fail on part of it. They get plain types, and the schema as text."""
    schema = tool["parameters"]
    properties = schema.get("properties")
    required = schema.get("required")
    properties = properties if isinstance(properties, dict) else {}
    parameters = {
        "type": "object",
        "properties": {name: _flat_property(own) for name, own in properties.items()},
        "required": required if isinstance(required, list) else [],
    }
    rest = {key: value for key, value in schema.items() if key not in parameters}
    return tool | {"description": _with_schema(tool["description"], rest), "parameters": parameters}


def listing(tools: list[Json]) -> Message:
    """Stands in for the tools of a forced call, where the template has no place for them."""
    lines = [json.dumps(tool, ensure_ascii=False) for tool in tools]
    return Message("system", ["\n".join(["You can call these tools:", *lines])])


def _flat_property(schema: Any) -> Json:
    rest = dict(schema) if isinstance(schema, dict) else {}
    description = str(rest.pop("description", ""))
    kind = rest.pop("type") if rest.get("type") in PLAIN_TYPES else "any"
    return {"type": kind, "description": _with_schema(description, rest)}


def _with_schema(description: str, schema: Json) -> str:
    return f"{description} Schema: {json.dumps(schema, ensure_ascii=False)}".lstrip() if schema else description

"""Writes the flag reference from the config: python -m tools.flags_page > docs/flags.md"""

import msgspec
from msgspec import inspect

from greenroom.cli.flags import ALWAYS_ON, settings
from greenroom.config import SIZES, EngineConfig, flag


def page() -> str:
    rows: dict[bool, list[str]] = {True: [], False: []}
    for name, flags, kind, default, description in settings():
        choices = f" One of: {', '.join(map(str, kind.values))}." if isinstance(kind, inspect.LiteralType) else ""
        shown = (
            "" if default in (None, msgspec.NODEFAULT) else {"True": "on", "False": "off"}.get(str(default), default)
        )
        names = ", ".join(f"`{one}`" for one in flags)
        rows[name in EngineConfig.__struct_fields__].append(f"| {names} | {shown} | {description}.{choices} |")
    head = ["| Flag | Default | Meaning |", "|---|---|---|"]
    return "\n".join(
        [
            "# Flags",
            "",
            "<!-- Written by tools/flags_page.py from greenroom/config.py. -->",
            "",
            "`greenroom serve MODEL [flags]`. In a flag's name `_` equals `-`, and an on/off flag has a `--no-` form.",
            ", ".join(f"`{flag(name)}`" for name in SIZES),
            "take `k m g t` (powers of 1000) and `K M G T` (powers of 1024).",
            "",
            "## The engine",
            "",
            "These are also the keywords of `LLM(...)`, with underscores.",
            "",
            *head,
            *rows[True],
            "",
            "## The HTTP server",
            "",
            *head,
            *rows[False],
            "",
            "## Other flags of vLLM",
            "",
            f"{', '.join(f'`{name}`' for name in ALWAYS_ON)} are accepted, and ask for what Greenroom always does.",
            "Any other flag stops the start with a message that names it.",
            "",
        ]
    )


if __name__ == "__main__":
    print(page(), end="")

"""Writes the flag reference from the config: python -m tools.flags_page > docs/flags.md"""

import itertools

from msgspec import inspect

from greenroom.cli.flags import ALWAYS_ON, settings
from greenroom.config import SIZES, flag


def page() -> str:
    tables = []
    for section, members in itertools.groupby(list(settings())[1:], lambda setting: setting.section):
        tables += [f"## {section}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        for _, flags, kind, default, description, _ in members:
            choices = f" One of: {', '.join(map(str, kind.values))}." if isinstance(kind, inspect.LiteralType) else ""
            shown = {"None": "", "True": "on", "False": "off"}.get(str(default), default)
            tables.append(f"| {', '.join(f'`{one}`' for one in flags)} | {shown} | {description}.{choices} |")
        tables.append("")
    return "\n".join(
        [
            "# Flags",
            "",
            "<!-- Written by tools/flags_page.py from greenroom/config.py. -->",
            "",
            "`greenroom serve MODEL [flags]`. In a flag's name `_` equals `-`, and an on/off flag has a `--no-` form.",
            ", ".join(f"`{flag(name)}`" for name in SIZES),
            "take `k m g t` (powers of 1000) and `K M G T` (powers of 1024).",
            "A JSON flag also takes one key at a time, as in `--speculative-config.method ngram`.",
            "",
            "`--config FILE` reads YAML whose keys are long flags, or `model`; the command line wins over it.",
            "The flags before The HTTP server are also those of `greenroom run-batch`, and the keywords of `LLM(...)`.",
            "",
            *tables,
            "## Other flags of vLLM",
            "",
            f"{', '.join(f'`{name}`' for name in ALWAYS_ON)} are accepted, and ask for what Greenroom always does.",
            "Any other flag stops the start with a message that names it.",
            "",
        ]
    )


if __name__ == "__main__":
    print(page(), end="")

"""Imported by the fork server alone, before its first fork."""

from greenroom.actors.process import preparing_to_fork
from greenroom.cli.pool import ENTRIES

with preparing_to_fork(ENTRIES.values()):
    # Both libraries put off most of their imports, which would cost each actor a second at every restart.
    from numba.core.registry import cpu_target
    from transformers import LlamaConfig  # noqa: F401

    cpu_target.target_context.refresh()

"""Greenroom, an LLM server. `LLM` runs the same engine from a script."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from greenroom.errors import GreenroomError, RequestError
from greenroom.sampling import LoRARequest, PoolingParams, SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from greenroom.frontend.llm import LLM

__all__ = [
    "LLM",
    "GreenroomError",
    "LoRARequest",
    "PoolingParams",
    "RequestError",
    "SamplingParams",
    "StructuredOutputsParams",
]
__version__ = version("greenroom")


def __getattr__(name: str) -> Any:
    if name == "LLM":  # on demand: it brings in transformers, which the command line and the supervisor do without
        from greenroom.frontend.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Decides the form of each matrix, from `--quantization` and the tensors that the checkpoint has."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedConfig

from greenroom.config import EngineConfig
from greenroom.errors import ConfigError
from greenroom.kernels.quantized import Coding
from greenroom.models.checkpoint import STORED_TYPES, Checkpoint
from greenroom.models.parts import Part, Stored
from greenroom.models.quantization.formats import FORMATS, read_format
from greenroom.models.quantization.layouts import Layer
from greenroom.models.quantization.plans import Piece, Plan, plan_as_stored
from greenroom.models.quantization.rounding import CODINGS

# For rounding activations and the cache, which stay as wide as they are with 16-bit weights.
ACTIVATION_SCALES = re.compile(
    r"[._](input|output|activation|[qkv]|kv|prob)_(scale|scale_ub|global_scale|zero_point)$|_proj\.[kv]_bias$"
)
ROUTER = re.compile(r"(\.gate|_gate|\.router(\.\w+)?)$")
BLOCK = re.compile(r"\.(\d+)\.")
FEWEST_ROWS = 32


class Planner:
    """Making one checks the config and the flag. The layers of a quantized checkpoint are found after `open`."""

    def __init__(self, config: EngineConfig, folder: Path, settings: PreTrainedConfig) -> None:
        flag, (names, self._layouts) = config.quantization, read_format(folder)
        if flag and names and flag not in names:
            raise ConfigError(f"--quantization {flag} does not match the checkpoint, which is {names[0]}; leave it out")
        if flag and not names and flag not in CODINGS:
            known = any(flag in kind.names for kind in FORMATS.values())
            problem = "needs a checkpoint of that kind" if known else "is not supported"
            raise ConfigError(f"--quantization {flag} {problem}; a 16-bit one can take {', '.join(CODINGS)}")
        self.name, self._rounding = names[0] if names else flag, None if names else flag
        if self._layouts and config.load_format == "dummy":  # random weights of about the same size
            self._rounding = self._layouts[0].kind.replace("fp4", "int4")
        self.reads_checkpoint = bool(names) and config.load_format != "dummy"
        self._blocks = getattr(settings, "num_hidden_layers", 0)
        self._checkpoint: Checkpoint | None = None
        self._layers: dict[str, Layer | None] = {}
        self.unused: set[str] = set()  # tensors that the checkpoint may have

    def open(self, checkpoint: Checkpoint) -> None:
        if self.reads_checkpoint:
            self._checkpoint = checkpoint
            self.unused.update(filter(ACTIVATION_SCALES.search, checkpoint))

    def plan(self, experts: Sequence[Sequence[Part]]) -> Plan:
        pieces = [[self._piece(part) for part in parts] for parts in experts]
        return Plan(pieces, self._rounded(self._rounding, experts[0])) if self._rounding else plan_as_stored(pieces)

    def _rounded(self, kind: str, parts: Sequence[Part]) -> Coding | None:
        """A small error in a router changes a token's experts. One near the logits is not averaged away."""
        first, outputs = parts[0], sum(part.shape[0] for part in parts)
        if ROUTER.search(first.module) or outputs < FEWEST_ROWS:
            return None
        if not (block := BLOCK.search(first.module)):  # beside 4 bits' errors, those of a whole row's scale vanish
            coding = Coding("int8") if kind == "int4" else CODINGS["int8"]
        else:
            last_down = int(block[1]) == self._blocks - 1 and outputs < first.shape[1]
            coding = CODINGS["int8" if kind == "int4" and last_down else kind]
        return None if len(first.columns) % (coding.group or 1) else coding

    def _piece(self, part: Part) -> Piece:
        if not (checkpoint := self._checkpoint):
            return Piece(part, None)
        if (alone := _unstacked(part)) and not self._layer(checkpoint, part) and checkpoint.has_module(alone.module):
            part = alone
        return Piece(part, self._layer(checkpoint, part))

    def _layer(self, checkpoint: Checkpoint, part: Part) -> Layer | None:
        if part.module not in self._layers:
            self._layers[part.module] = self._find(checkpoint, part.flipped() if part.crosswise else part)
        return self._layers[part.module]

    def _find(self, checkpoint: Checkpoint, part: Part) -> Layer | None:
        """If no layout fits, the error is about the nearest."""
        if not self._layouts or ((plain := checkpoint.find(part.weight.name)) and plain.type in STORED_TYPES):
            return None
        layer = max((Layer(checkpoint, layout, part) for layout in self._layouts), key=Layer.likeness)
        if not layer.likeness()[1]:
            return None
        checkpoint.require(layer.expected)
        self.unused.update(map(layer.name, layer.layout.unused))
        bias = None if part.biased else checkpoint.find(layer.name("bias"))
        if bias and not checkpoint.read(Stored(bias.name, bias.shape)).any():  # AutoGPTQ gives every layer one
            self.unused.add(bias.name)
        return layer


def _unstacked(part: Part) -> Part | None:
    """Quantizers work on linear layers, so they make three of those from each of Llama 4's stacked experts."""
    stack, _, name = part.module.rpartition(".")
    if not (part.expert and part.bare) or part.biased or name not in ("gate_up_proj", "down_proj"):
        return None
    (outputs, inputs), rows = part.shape, part.rows
    if name == "gate_up_proj":
        outputs //= 2
        half = rows[0] // outputs
        if rows[-1] // outputs != half:
            return None
        name, rows = ("gate_proj", "up_proj")[half], range(rows[0] - half * outputs, rows[-1] + 1 - half * outputs)
    module = f"{stack}.{part.expert[0]}.{name}"
    return replace(part, module=module, shape=(outputs, inputs), rows=rows, transposed=False, expert=None, bare=False)

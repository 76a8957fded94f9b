"""Finds a transformers model's weights in its checkpoint, where they may have other names."""

import re
from functools import partial
from itertools import count

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from greenroom.errors import ConfigError
from greenroom.kernels.interface import Matrix
from greenroom.models.builder import Builder
from greenroom.models.checkpoint import plain_name
from greenroom.models.fallback.hosted import Hosted
from greenroom.models.parts import Stored, linear, stacked


class Weights:
    def __init__(self, build: Builder, hosted: Hosted) -> None:
        self._build, self._hosted = build, hosted
        self._tied: dict[str, str] = hosted.model.all_tied_weights_keys
        # Tags go through the conversion that transformers applies on saving: one number for each expert's matrix.
        self._tags, numbers = {}, count()
        for name, weight in hosted.weights.items():
            if weight.dim() == 3:
                halves = 2 if name.endswith("gate_up_proj") else 1
                self._tags[name] = torch.tensor([[[next(numbers)] for _ in range(halves)] for _ in range(len(weight))])
            elif name not in self._tied:
                self._tags[name] = torch.empty_like(weight, device="meta")
        self._saved = revert_weight_conversion(hosted.model, dict(self._tags))
        self._whole = {id(tag): name for name, tag in self._saved.items()}
        single = (1, 1), ()  # some versions squeeze it
        self._pieces = {int(tag): name for name, tag in self._saved.items() if not tag.is_meta and tag.shape in single}

    def declare(self) -> dict[str, Matrix]:
        hosted, matrices = self._hosted, {}
        for name, weight in hosted.weights.items():
            if name not in hosted.matrices:
                self._build.floats([self.stored(name)], partial(hosted.assign, name))
            elif name not in self._tied:
                matrices[name] = self._experts(name) if weight.dim() == 3 else self._matrix(name)
                matrices[name].float32 = True
        for pattern in hosted.model._keys_to_ignore_on_load_unexpected or ():
            if prefix := re.fullmatch(r"\^?([\w.]+?)(\.\*)?", pattern.replace(r"\.", ".")):
                self._build.ignore(plain_name(prefix[1]))
        return matrices | {name: matrices[source] for name, source in self._tied.items() if name in hosted.matrices}

    def stored(self, weight: str) -> Stored:
        if not (name := self._whole.get(id(self._tags[self._tied.get(weight, weight)]))):
            raise ConfigError(f"transformers rearranges {weight} while loading it")
        return Stored(name, tuple(self._hosted.weights[weight].shape))

    def _matrix(self, weight: str) -> Matrix:
        name, (rows, columns), _ = self.stored(weight)
        part = linear(name.removesuffix(".weight"), rows, columns)
        return self._build.matrix(part.flipped() if isinstance(self._hosted.owner(weight), Conv1D) else part)

    def _experts(self, weight: str) -> Matrix:
        (experts, rows, columns), tags = self._hosted.weights[weight].shape, self._tags[weight][..., 0].tolist()
        if all(tag in self._pieces for own in tags for tag in own):
            names = [[self._pieces[tag].removesuffix(".weight") for tag in own] for own in tags]
            return self._build.matrices([[linear(name, rows // len(own), columns) for name in own] for own in names])
        name = self.stored(weight).name
        parts = stacked(linear(name.removesuffix(".weight"), rows, columns), experts, bare=not name.endswith(".weight"))
        return self._build.matrices([[part] for part in parts])

"""Runs a case on a Triton kernel and on torch's, and says how the results differ."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from greenroom.kernels.gpu import TritonKernels
from greenroom.kernels.gpu.stand_ins import TorchKernels
from greenroom.kernels.interface import Heads, is_out_of_memory
from greenroom.kernels.self_check.cases import Case

_CHANGE_FIRST_ARGUMENT = ("add_norm", "forbid", "penalize")
_LEAST_EPSILON = 2.5e-4  # float32's own is too fine for a long sum
_ROWS_AT_ONCE = 4096


class UncheckedError(Exception):
    """The case could not be run, through no fault of the kernel's."""


def fault_in(kernels: TritonKernels, case: Case) -> str | None:
    """What is wrong with the kernel in this case, if anything. An error from the kernel is such a fault."""
    try:
        expected = _outputs(TorchKernels(kernels.device, torch.float32), case.kernel, case.arguments())
        arguments = case.arguments()
    except RuntimeError as error:
        raise UncheckedError(_first_line(error)) from error
    try:
        actual = _outputs(kernels, case.kernel, arguments)
        del arguments
        for own, theirs in zip(actual, expected, strict=True):
            if difference := _difference(own, theirs, kernels.dtype):
                return difference
        if kernels.batch_invariant and case.last_token:
            alone = _outputs(kernels, case.kernel, case.last_token())[0]
            if not torch.equal(alone, actual[0][-len(alone) :]):
                return "a token's bits depend on its batch"
    except Exception as error:  # Triton's compiler and launcher have no common type
        if is_out_of_memory(error):
            raise UncheckedError(_first_line(error)) from error
        return f"{type(error).__name__}: {_first_line(error)}"
    return None


def _outputs(kernels: Any, kernel: str, arguments: tuple[Any, ...]) -> list[Tensor]:
    """The result's tensors, and those that the kernel changes in place."""

    def tensors() -> Iterator[Tensor]:
        result = getattr(kernels, kernel)(*arguments)
        if result is not None:
            yield from result if isinstance(result, tuple) else [result]
        if kernel in _CHANGE_FIRST_ARGUMENT:
            yield arguments[0]
        if kernel == "rotate_and_store":
            yield from (one.cache for one in arguments if isinstance(one, Heads))

    return list(tensors())


def _difference(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    """Rounding to `dtype` is allowed for. One bound catches a single wrong value, and one a small error in all."""
    if actual.shape != expected.shape:
        return f"its result has the shape {list(actual.shape)}, not {list(expected.shape)}"
    if not actual.is_floating_point():
        return None if torch.equal(actual, expected) else "its result differs from torch's"
    epsilon = max(torch.finfo(dtype).eps, torch.finfo(actual.dtype).eps, _LEAST_EPSILON)
    pieces = (one.reshape(len(one), -1).split(_ROWS_AT_ONCE) for one in (actual, expected))
    for own, theirs in zip(*pieces, strict=True):
        own, theirs = own.float(), theirs.float()
        errors = torch.where(own == theirs, 0, own - theirs).abs_()  # equal infinities are no error
        sizes = theirs.abs().nan_to_num_(posinf=0)
        row_sizes = sizes.amax(1, keepdim=True).clamp_(min=sizes.mean())
        # Written so that NaN fails.
        if not ((errors <= 4 * epsilon * row_sizes).all() and errors.norm() <= 2 * epsilon * sizes.norm()):
            return f"it is off by up to {errors.max():.2g} in values of up to {sizes.max():.2g}"
    return None


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]

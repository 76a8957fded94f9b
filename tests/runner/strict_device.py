"""torch's device "meta", made to object to whatever CUDA would refuse, or would make the host wait for.

A meta tensor has a shape, a type and an offset, but no values. Here it stands for a tensor on a GPU.
"""

import inspect
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from torch import Tensor, distributed
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.offline_gpu import launches_on

aten = torch.ops.aten
COPIES = aten._to_copy.default, aten.copy_.default
INDEXED_READS = aten.index.Tensor, aten._unsafe_index.Tensor
INDEXED_WRITES = aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default
COLLECTIVES = "all_reduce", "all_gather", "broadcast", "send", "recv"
DOWNLOADED_TOKENS = 3, 4, 5  # few, so that the output repeats itself


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def origin_of(tensor):
    return getattr(tensor.untyped_storage(), "origin", None)


def pinned(tensor):
    copy = tensor.clone()
    copy.untyped_storage().origin = "pinned"
    return copy


class StrictDevice(TorchDispatchMode):
    """Objections are `pytest.fail`, which no `except Exception` in the product can swallow.

    `inherent_waits` names the functions within which the host may wait in a step. `waits` has those that did.
    """

    def __init__(self, gpu, inherent_waits=()):
        super().__init__()
        self.gpu = gpu
        self.waits = set()
        self.replays = 0
        self._inherent_waits = set(inherent_waits)
        self._launches = {}
        self._warm_launches = None
        self._within = None  # "a step" or "a capture"
        self._values = torch.Generator().manual_seed(0)

    @contextmanager
    def installed(self):
        event = mock.Mock(query=lambda: True, synchronize=lambda: self._wait("Event.synchronize"))
        stream = mock.Mock(record_event=lambda: event, synchronize=lambda: self._wait("Stream.synchronize"))
        with ExitStack() as stack:
            for context in (
                mock.patch.object(Tensor, "pin_memory", pinned),
                mock.patch.object(torch.cuda, "current_stream", lambda *_: stream),
                mock.patch.object(torch.cuda, "synchronize", lambda *_: self._wait("torch.cuda.synchronize")),
                mock.patch.multiple(distributed, **dict.fromkeys(COLLECTIVES, self._check_collective)),
                # A launch whose first tensor is on the host would go to the interpreter.
                mock.patch("greenroom.kernels.gpu.launch.interpret", self._check_interpreted),
                torch.no_grad(),
            ):
                stack.enter_context(context)
            self._launches = stack.enter_context(launches_on(self.gpu, self._check_launch))
            with self:
                yield self

    def rehearse(self, step):
        step()

    def record(self, step):
        """This and `rehearse` stand in for a `CudaRecorder`. As in a CUDA graph, a replay runs no Python."""

        def replay():
            self.replays += 1
            return result

        if self._warm_launches is not None:
            pytest.fail("A graph is captured after the warm-up")
        with self._inside("a capture"):
            result = step()
        return replay

    def end_warm_up(self):
        assert self._launches, "the warm-up has launched no kernel"
        self._warm_launches = set(self._launches)
        self.replays = 0

    def stepping(self):
        return self._inside("a step")

    def check_nothing_was_compiled(self):
        late = [launch for key, launch in self._launches.items() if key not in self._warm_launches]
        if late:
            pytest.fail("Compiled after the warm-up:\n" + "\n".join(f"{one.name} {one.constants}" for one in late))

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = keywords or {}
        given = list(tensors_in([*arguments, *keywords.values()]))
        on_device = [tensor for tensor in given if tensor.is_meta]
        self._check_origins(op, on_device)
        if op in COPIES:
            result = self._copy(op, arguments, keywords)
        else:
            if on_device:
                self._check_operands(op, arguments, given)
                self._check_reads(op, arguments, keywords)
                if op is aten._local_scalar_dense.default:  # loading may read a value, to check a checkpoint
                    return torch.zeros((), dtype=arguments[0].dtype).item()
            result = op(*arguments, **keywords)
        for tensor in tensors_in([result]):
            if tensor.is_meta and not origin_of(tensor):
                tensor.untyped_storage().origin = "number" if op is aten.scalar_tensor.default else "device"
        return result

    def _check_origins(self, user, tensors):
        """`torch.tensor(data, device=...)` and `x[a_list]` copy from the host with no operation that a mode sees."""
        for tensor in tensors:
            if not origin_of(tensor):
                self._wait(f"a tensor made from Python's data, for {user}")
                tensor.untyped_storage().origin = "device"

    def _check_operands(self, op, arguments, given):
        """CUDA takes a host tensor as an index, which it copies, and as a number that an elementwise kernel reads."""
        on_host = [tensor for tensor in given if tensor.is_cpu]
        if op in INDEXED_READS + INDEXED_WRITES and arguments[0].is_meta:
            value = arguments[2] if op in INDEXED_WRITES else None
            if value is not None and value.is_cpu and value.dim() > 0:
                pytest.fail(f"{op} mixes host and device tensors")
            # In `x[indices] = 1`, the number is made on the device only for "meta". For CUDA it is a host tensor.
            if on_host or (value is not None and origin_of(value) == "number"):
                self._wait(f"{op} with an index or a number from the host")
        elif on_host:
            is_written = op._schema.is_mutable and arguments[0].is_cpu
            takes_numbers = torch.Tag.pointwise in op.tags or op is aten.fill_.Tensor
            if is_written or not takes_numbers or any(tensor.dim() for tensor in on_host):
                pytest.fail(f"{op} mixes host and device tensors")

    def _check_reads(self, op, arguments, keywords):
        if op in INDEXED_READS + INDEXED_WRITES:
            reads = any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(arguments[1]))
        else:
            unknown_shape = torch.Tag.dynamic_output_shape in op.tags and keywords.get("output_size") is None
            reads = unknown_shape or torch.Tag.data_dependent_output in op.tags
        if reads:
            self._wait(f"{op}, which reads the device's values")

    def _copy(self, op, arguments, keywords):
        if op is aten.copy_.default:
            target, source, *rest = arguments
            device, non_blocking = target.device, any(rest) or keywords.get("non_blocking")
        else:
            (source,) = arguments
            device, non_blocking = keywords.get("device") or source.device, keywords.get("non_blocking")
        if source.device.type == device.type:
            return op(*arguments, **keywords)
        if self._within == "a capture":
            pytest.fail(f"A capture copies from {source.device} to {device}, and its replays would not do the same")
        if not non_blocking:
            self._wait(f"a blocking copy from {source.device} to {device}")
        elif op is aten.copy_.default and target.is_cpu and origin_of(target) != "pinned":
            self._wait("a copy to memory that is not pinned")
        elif source.is_cpu and origin_of(source) != "pinned":
            self._wait("a copy from memory that is not pinned")
        if source.is_cpu:
            return op(*arguments, **keywords)
        values = self._made_up(source)
        return target.copy_(values) if op is aten.copy_.default else op(values, **keywords)

    def _made_up(self, tensor):
        """A download's values. Integers are valid tokens, and one draft in three is wrong."""
        choices = torch.randint(len(DOWNLOADED_TOKENS), tensor.shape, generator=self._values)
        return choices == 0 if tensor.dtype is torch.bool else torch.tensor(DOWNLOADED_TOKENS)[choices].to(tensor.dtype)

    def _check_launch(self, name, arguments):
        tensors = list(tensors_in(arguments))
        if any(tensor.is_cpu for tensor in tensors):
            pytest.fail(f"The kernel {name} is given a host tensor")
        self._check_origins(name, tensors)

    def _check_interpreted(self, function, grid, *arguments, **named):
        self._check_launch(function.__name__, arguments)

    def _check_collective(self, *arguments, **_):
        if not all(tensor.is_meta and tensor.is_contiguous() for tensor in tensors_in(arguments)):
            pytest.fail("NCCL is given a host tensor, or one that is not contiguous")

    def _wait(self, cause):
        if not self._within:
            return
        callers, frame = set(), inspect.currentframe()
        while frame:
            callers.add(frame.f_code.co_qualname)
            frame = frame.f_back
        excused = callers & self._inherent_waits
        if not excused or self._within == "a capture":
            pytest.fail(f"The host waits for the device in {self._within}: {cause}")
        self.waits |= excused

    @contextmanager
    def _inside(self, what):
        outer, self._within = self._within, what
        try:
            yield
        finally:
            self._within = outer

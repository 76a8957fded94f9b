"""Moves a worker's share of blocks between its cache and the stores, beside the steps.

A store sees only a staging buffer, never the cache. So a transfer can be given up at any time, each is answered
within a few seconds, and no block is touched after the answer.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import numpy as np
import torch
from torch import Tensor

from greenroom.config import EngineConfig
from greenroom.kernels.interface import Kernels
from greenroom.messages import ModelInfo, Seat, Transfer
from greenroom.runner.copies import upload
from greenroom.runner.store_namespace import namespace_of
from greenroom.shm.ring import RingReader, RingWriter
from greenroom.stores.guard import Guard
from greenroom.stores.host import HostStore
from greenroom.stores.interface import Store, StoreLinks
from greenroom.stores.mooncake import MooncakeStore

STAGING_BYTES = 8 << 20
# A transfer has this long from when the core sent it, and more by its size. Requests wait behind a save,
# so that gets twice this at most.
TRANSFER_SECONDS, LEAST_BYTES_PER_SECOND = 2.0, 100e6
START_SECONDS = 5.0  # that a worker waits for its stores before it starts without them


class Mover:
    def __init__(
        self,
        config: EngineConfig,
        info: ModelInfo,
        kernels: Kernels,
        seat: Seat,
        caches: list[list[Tensor]],
        links: StoreLinks,
    ) -> None:
        """`caches` are each group's layers."""
        self.plans_done = 0
        self._links, self._device = links, kernels.device
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._layers = [[layer.flatten(1).view(torch.int64) for layer in layers] for layers in caches]
        self._block_bytes = sizes = [sum(layer[0].nbytes for layer in layers) for layers in caches]
        size, stores = max([STAGING_BYTES, *sizes]), list[Store]()
        if links.host_memory and any(sizes):
            place = seat.stage * config.tensor_parallel_size + seat.shard
            stores.append(HostStore(links.host_memory, place, config.workers_per_rank, sizes))
        if config.kv_transfer_config:
            namespace = namespace_of(config, info, kernels, seat, caches)
            stores.append(MooncakeStore(config.kv_transfer_config, namespace, size))
        pinned = self._stream is not None
        self._staging = {Guard(store): torch.empty(size, dtype=torch.uint8, pin_memory=pinned) for store in stores}
        for guard in self._staging:
            guard.wait(START_SECONDS)

    @torch.inference_mode()
    def run(self) -> None:
        if self._stream:
            torch.cuda.set_device(self._device)  # each thread has its own
        transfers, answers = RingReader(self._links.transfers), RingWriter(self._links.answers)
        while True:
            transfer = msgspec.msgpack.decode(transfers.receive(), type=Transfer)
            while self.plans_done < transfer.after:  # the core has heard only from the worker that samples
                time.sleep(0.0005)
            size = sum(len(blocks) * size for blocks, size in zip(transfer.blocks, self._block_bytes, strict=True))
            more = min(size / LEAST_BYTES_PER_SECOND, TRANSFER_SECONDS if transfer.kind == "save" else math.inf)
            deadline = transfer.sent + TRANSFER_SECONDS + more
            done = [self._move(transfer, group, deadline).tobytes() for group in range(len(self._layers))]
            answers.send(msgspec.msgpack.encode(done))

    def _move(self, transfer: Transfer, group: int, deadline: float) -> np.ndarray:
        """Which of the group's blocks were found, loaded, or are now in some store."""

        def pieces(missing: np.ndarray, most: int) -> Iterator[tuple[np.ndarray, list[bytes]]]:
            indices = np.flatnonzero(missing)
            for first in range(0, len(indices), most):
                if guard.working and time.monotonic() < deadline:
                    piece = indices[first : first + most]
                    yield piece, [hashes[index] for index in piece]

        hashes, blocks, size = transfer.hashes[group], np.array(transfer.blocks[group]), self._block_bytes[group]
        if not (size and hashes):  # a stage may have no layer of this group
            return np.ones(len(hashes), bool)
        done, saving = np.zeros(len(hashes), bool), transfer.kind == "save"
        for guard, staging in self._staging.items():
            store, here = guard.store, np.zeros_like(done)
            if not (store.saves if saving else store.loads):
                continue
            rows = staging[: len(staging) // size * size].view(-1, size)
            if transfer.kind == "load":
                for piece, own in pieces(~done, len(rows)):
                    here[piece] = guard.call(store.load, group, own, rows[: len(own)].numpy())
                    if here[piece].any():  # what failed is copied too, but its blocks are not published
                        self._scatter(group, blocks[piece], rows[: len(own)])
            else:
                for piece, own in pieces(~here if saving else ~done, len(hashes)):
                    here[piece] = guard.call(store.find, group, own)
            if saving:
                for piece, own in pieces(~here, len(rows)):
                    self._gather(group, blocks[piece], rows[: len(own)])
                    here[piece] = guard.call(store.save, group, own, rows[: len(own)].numpy())
            done |= here
        return done

    def _gather(self, group: int, blocks: np.ndarray, rows: Tensor) -> None:
        with self._beside_the_steps():
            indices = upload(blocks, self._device)
            joined = torch.cat([layer.index_select(0, indices) for layer in self._layers[group]], 1)
            rows.view(torch.int64).copy_(joined, non_blocking=True)

    def _scatter(self, group: int, blocks: np.ndarray, rows: Tensor) -> None:
        with self._beside_the_steps():
            layers, indices = self._layers[group], upload(blocks, self._device)
            joined = rows.view(torch.int64).to(self._device, non_blocking=True)
            for layer, own in zip(layers, joined.split([layer.shape[1] for layer in layers], 1), strict=True):
                layer.index_copy_(0, indices, own)

    @contextmanager
    def _beside_the_steps(self) -> Iterator[None]:
        if self._stream is None:
            yield
        else:
            with torch.cuda.stream(self._stream):
                yield
            self._stream.synchronize()

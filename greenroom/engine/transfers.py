"""The scheduler's side of the KV stores.

A load only fills the prefix cache, while its sequence stays out of the queue; admission then finds what has come,
and computes the rest. A transfer holds its own blocks until all workers have answered, which they do in order and
within seconds. So nothing that happens to a sequence concerns a transfer, and no block has two uses at once.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Literal

from greenroom.engine.cache import KVCache
from greenroom.engine.sequence import Sequence
from greenroom.messages import Transfer


@dataclass(slots=True)
class Job:
    transfer: Transfer
    held: list[list[int]]  # by group
    sequences: list[Sequence] = field(default_factory=list)  # that wait for it
    known: set[tuple[int, int]] = field(default_factory=set)  # a save's groups and blocks, which sequences may share
    hit: int = 0  # blocks that the first of those could skip without it


class Transfers:
    def __init__(self, cache: KVCache) -> None:
        self._cache, self._pools = cache, cache.pools
        cache.on_full_blocks = self._save
        self.held = [Counter[int]() for _ in self._pools]
        self.fetching = 0  # sequences that are out of the queue
        self.counts = Counter[Literal["queries", "hits", "saved", "dropped"]]()
        self._plans_done = 0
        self._saving: Job | None = None
        self._new: list[Job] = []  # not yet tied to a plan
        self._timed: deque[Job] = deque()
        self._unanswered: deque[Job] = deque()
        self._outbox: list[Transfer] = []
        self._loading: dict[bytes, Job] = {}

    @property
    def will_free_blocks(self) -> bool:
        pairs = zip(self._pools, self.held, strict=True)
        return any(pool.holders[block] == count for pool, held in pairs for block, count in held.items())

    def find(self, sequence: Sequence, hit: int) -> bool:
        """Ask, once for each admission, what the stores have beyond `hit`. True if the sequence must wait."""
        if sequence.stored is not None or not (hashes := sequence.hashes[hit : self._cache.most_skipped(sequence)]):
            return False
        job = self._job("find")
        job.transfer.hashes = [hashes] * len(self._pools)
        self.counts["queries"] += len(hashes) * self._cache.block_size
        self._send(job)
        return self._await(job, sequence)

    def load(self, sequence: Sequence, hit: int) -> bool:
        """Fetch what was found, for a sequence that fits. True if it must wait."""
        if not sequence.stored or (goal := self._cache.lookup(sequence, sequence.stored)) <= hit:
            return False
        if other := self._loading.get(sequence.hashes[hit]):
            return self._await(other, sequence)
        job, sequence.stored = self._job("load"), []
        for group, pool in enumerate(self._pools):
            wanted = sequence.hashes[pool.first_visible(goal * self._cache.block_size) : goal]
            self._hold(job, group, [pool.by_hash[one] for one in wanted if one in pool.by_hash])
            job.transfer.hashes[group] = missing = [one for one in wanted if one not in pool.by_hash]
            job.transfer.blocks[group] = blocks = [pool.allocate() for _ in missing]
            self._hold(job, group, blocks)
            pool.release(blocks)  # the hold that came with them
        job.hit, self._loading[sequence.hashes[hit]] = hit, job
        self._new.append(job)
        return self._await(job, sequence)

    def hand_over(self, sequence: Sequence) -> None:
        """Its prompt's saves have been sent, so an empty one is answered after them."""
        job = self._job("save")
        job.sequences.append(sequence)
        self._send(job)

    def follow_plans(self, in_flight: int, done: int = 0) -> None:
        """New transfers wait for the plans in flight, which may have yet to fill their blocks, or still use them."""
        self._plans_done += done
        for job in self._new:
            job.transfer.after = self._plans_done + in_flight
        self._timed += self._new
        self._new, self._saving = [], None
        while self._timed and self._timed[0].transfer.after <= self._plans_done:
            self._send(self._timed.popleft())

    def take(self) -> list[Transfer]:
        outbox, self._outbox = self._outbox, []
        return outbox

    def complete(self, answers: list[list[bytes]]) -> tuple[list[Sequence], list[Sequence]]:
        """Take in each worker's answer to the oldest transfer. Returns who may queue again, and who is handed over."""
        job, by_group = self._unanswered.popleft(), zip(*answers, strict=True)
        transfer, done = job.transfer, [list(map(all, zip(*shares, strict=True))) for shares in by_group]
        if transfer.kind == "find":
            pairs = zip(transfer.hashes, done, strict=True)
            job.sequences[0].stored = [{one for one, found in zip(*pair, strict=True) if found} for pair in pairs]
        elif transfer.kind == "load":
            self._publish(job, done)
        else:
            self.counts.update("saved" if saved else "dropped" for flags in done for saved in flags)
        for pool, held, blocks in zip(self._pools, self.held, job.held, strict=True):
            pool.release(blocks)
            for block in blocks:
                held[block] -= 1
                if not held[block]:
                    del held[block]
        if transfer.kind == "save":
            return [], job.sequences
        self.fetching -= len(job.sequences)
        return [sequence for sequence in job.sequences if not sequence.ended], []

    def _publish(self, job: Job, done: list[list[bool]]) -> None:
        sequence, transfer = job.sequences[0], job.transfer
        depths = {block_hash: depth for depth, block_hash in enumerate(sequence.hashes, 1)}
        for pool, *columns in zip(self._pools, transfer.blocks, transfer.hashes, done, strict=True):
            for block, block_hash, loaded in zip(*columns, strict=True):
                if loaded:
                    pool.publish(block, block_hash, depths[block_hash])
        del self._loading[sequence.hashes[job.hit]]
        self.counts["hits"] += max(0, self._cache.lookup(sequence) - job.hit) * self._cache.block_size

    def _save(self, sequence: Sequence, first: int, end: int) -> None:
        if not self._saving:
            self._saving = self._job("save")
            self._new.append(self._saving)
        transfer = self._saving.transfer
        for group, table in enumerate(sequence.tables):
            saving = self._saving.known
            indices = [index for index in range(first, end) if table[index] and (group, table[index]) not in saving]
            own = {sequence.hashes[index]: table[index] for index in indices}
            saving.update((group, block) for block in own.values())
            transfer.hashes[group] += own
            transfer.blocks[group] += own.values()
            self._hold(self._saving, group, list(own.values()))

    def _job(self, kind: Literal["find", "load", "save"]) -> Job:
        return Job(Transfer(kind, [[] for _ in self._pools], [[] for _ in self._pools]), [[] for _ in self._pools])

    def _hold(self, job: Job, group: int, blocks: list[int]) -> None:
        self._pools[group].hold(blocks)
        self.held[group].update(blocks)
        job.held[group] += blocks

    def _await(self, job: Job, sequence: Sequence) -> bool:
        job.sequences.append(sequence)
        self.fetching += 1
        return True

    def _send(self, job: Job) -> None:
        self._unanswered.append(job)
        self._outbox.append(job.transfer)

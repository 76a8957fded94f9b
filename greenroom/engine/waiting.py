"""The sequences that wait for a seat, and whose turn is next.

Urgency comes first. Then the tenant (an API key) with the fewest seats goes, and among its requests the one with the
fewest. Requests that have equally many go in the order of their arrival, so ordinary load is first come, first served.
"""

import heapq
import itertools
from dataclasses import dataclass, field

from greenroom.engine.sequence import Sequence

# A request's seats are counted in units of this fraction of the rank's. So the few choices of an ordinary request
# run together, and share their prompt's blocks.
_SHARES = 16

Turn = tuple[tuple[bool, int], int, float, int]  # urgency, units of seats, time in the queue, and a tie-breaker


@dataclass(slots=True, eq=False)
class _Tenant:
    seats: int = 0
    last_admission: int = 0
    last_adapter_admission: int = 0
    requests: int = 0
    # Heaps for requests without an adapter and with one. An entry is stale once its request has another turn.
    queues: tuple[list[tuple[Turn, "_Request"]], ...] = field(default_factory=lambda: ([], []))


@dataclass(slots=True, eq=False)
class _Request:
    """All of one request's sequences on this rank, whichever of its prompts they belong to."""

    tenant: _Tenant
    queued_at: float
    sequences: int = 0  # that have not ended
    seats: int = 0
    prefilled: int = 0  # tokens admitted since `queued_at`
    waiting: list[Sequence] = field(default_factory=list)  # a heap, from which ended sequences are dropped lazily
    turn: Turn | None = None  # None while none of its sequences waits


class WaitingQueue:
    def __init__(self, seats: int) -> None:
        self._unit = max(1, seats // _SHARES)
        self._tenants: dict[bytes, _Tenant] = {}
        self._requests: dict[int, _Request] = {}
        self._ticks = itertools.count(1)

    def register(self, sequence: Sequence) -> None:
        """It counts as its request's until `forget`, whether it waits, runs or loads from a store."""
        submit = sequence.request
        if submit.request_id not in self._requests:
            tenant = self._tenants.setdefault(submit.tenant, _Tenant())
            tenant.requests += 1
            self._requests[submit.request_id] = _Request(tenant, submit.arrival)
        self._request_of(sequence).sequences += 1

    def forget(self, sequence: Sequence) -> None:
        """For one that has ended, and has no seat."""
        request = self._request_of(sequence)
        request.sequences -= 1
        self._requeue(request)
        if not request.sequences:
            del self._requests[sequence.request.request_id]
            request.tenant.requests -= 1
            if not request.tenant.requests:
                del self._tenants[sequence.request.tenant]

    def push(self, sequence: Sequence) -> None:
        request = self._request_of(sequence)
        heapq.heappush(request.waiting, sequence)
        if request.waiting[0] is sequence:
            self._requeue(request)

    def heads(self) -> list[Sequence]:
        """The first of each tenant's queues, in the order of their turns."""
        heads = []
        for tenant in self._tenants.values():
            for queue in tenant.queues:
                while queue and queue[0][0] is not queue[0][1].turn:
                    heapq.heappop(queue)
                if queue:
                    turn, request = queue[0]
                    heads.append(((turn[0], tenant.seats, tenant.last_admission, turn), request.waiting[0]))
        return [sequence for _, sequence in sorted(heads)]

    def adapter_turn(self, sequence: Sequence) -> tuple[tuple[bool, int], int, float]:
        """Tenants take turns at adapters' slots, however many seats they have. Lower goes first."""
        tenant = self._request_of(sequence).tenant
        return sequence.urgency, tenant.last_adapter_admission, sequence.request.arrival

    def shortest(self, count: int) -> list[Sequence]:
        """Of each request's next sequence, those with the shortest prompts."""
        firsts = (request.waiting[0] for request in self._requests.values() if request.turn)
        return heapq.nsmallest(count, firsts, key=lambda sequence: len(sequence.request.prompt))

    def remove(self, head: Sequence) -> None:
        request = self._request_of(head)
        if request.waiting[0] is head:
            heapq.heappop(request.waiting)
            self._requeue(request)
        else:  # to make room for it, an earlier sequence of its request was preempted
            request.waiting.remove(head)
            self.reorder(head)

    def reorder(self, sequence: Sequence) -> None:
        """For one whose urgency has changed."""
        request = self._request_of(sequence)
        heapq.heapify(request.waiting)
        self._requeue(request)

    def seat(self, head: Sequence, budget: int, now: float) -> None:
        """Take it out of the queue, to run. `budget` is a step's tokens."""
        request = self._request_of(head)
        request.seats += 1
        request.tenant.seats += 1
        request.tenant.last_admission = next(self._ticks)
        if head.request.adapter:
            request.tenant.last_adapter_admission = request.tenant.last_admission
        # Prompts that want one token each hold few seats, yet take every step. So they queue anew after a step's worth.
        request.prefilled += len(head.tokens) - head.computed
        if request.prefilled >= budget and len(request.waiting) > 1:
            request.prefilled = 0
            request.queued_at = now
        self.remove(head)

    def unseat(self, sequence: Sequence) -> None:
        request = self._request_of(sequence)
        request.seats -= 1
        request.tenant.seats -= 1
        self._requeue(request)

    def debt(self, heads: list[Sequence], running: list[Sequence]) -> tuple[Sequence, Sequence] | None:
        """The first of `heads` that is under its share, and the running sequence that is furthest over its own.

        The heads are equally urgent. After the seat has moved, the head still has no more than the other.
        """
        largest: dict[_Tenant, tuple[int, Sequence]] = {}  # the seats of its largest request, and that one's newest
        for sequence in running:
            request = self._request_of(sequence)
            if request.seats >= largest.get(request.tenant, (0,))[0] and sequence.urgency >= heads[0].urgency:
                largest[request.tenant] = request.seats, sequence
        if not largest:
            return None
        richest = max(largest, key=lambda tenant: tenant.seats)
        for head in heads:
            own = self._request_of(head)
            if richest.seats > own.tenant.seats + 1:
                return head, largest[richest][1]
            if own.tenant in largest and largest[own.tenant][0] > own.seats + self._unit:
                return head, largest[own.tenant][1]
        return None

    def _request_of(self, sequence: Sequence) -> _Request:
        return self._requests[sequence.request.request_id]

    def _requeue(self, request: _Request) -> None:
        """Give it the turn that follows from its seats and its first waiting sequence."""
        waiting = request.waiting
        while waiting and waiting[0].ended:
            heapq.heappop(waiting)
        if not waiting:
            request.turn = None
            return
        place = waiting[0].urgency, request.seats // self._unit, request.queued_at
        if request.turn and request.turn[:3] == place:
            return
        request.turn = *place, next(self._ticks)
        queue = request.tenant.queues[bool(waiting[0].request.adapter)]
        heapq.heappush(queue, (request.turn, request))
        if len(queue) > 2 * request.tenant.requests + _SHARES:
            queue[:] = sorted(entry for entry in queue if entry[0] is entry[1].turn)

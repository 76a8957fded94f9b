"""Decides what each step computes.

There are no phases. A sequence has so many tokens computed out of so many known, and each step spends one token
budget on the difference. Sequences are visited from the most urgent down, and room is taken only from those not
visited yet. So an entry is never withdrawn, and its blocks can be shared at once, even within the same plan.
`waiting.py` says who is admitted next.
"""

from array import array
from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass, field

from greenroom.config import EngineConfig
from greenroom.engine.adapters import AdapterSlots
from greenroom.engine.cache import KVCache
from greenroom.engine.sequence import NO_SLOT, Sequence
from greenroom.engine.speculation import Speculator
from greenroom.engine.transfers import Transfers
from greenroom.engine.waiting import WaitingQueue
from greenroom.messages import Admission, CacheGroup, Extra, FinishReason, Logprobs, Output, Plan, Result, Submit

MUCH_SHORTER = 4  # times, than what is left of a long prompt
OVERTAKING_CANDIDATES = 16  # each costs a look into the prefix cache


@dataclass(slots=True)
class Step:
    budget: int
    scoring_budget: int
    spare: int  # what is left of the budget, besides one token for each running sequence
    seats: int  # for sequences that decode
    drafts: Counter[Sequence]
    tokens: int = 0
    drafted: int = 0
    scores_prompts: bool = False
    admissions: list[Admission] = field(default_factory=list)
    entries: list[int] = field(default_factory=list)
    computed: list[int] = field(default_factory=list)
    told: list[int] = field(default_factory=list)
    yielding: list[tuple[Sequence, int]] = field(default_factory=list)


class Scheduler:
    def __init__(self, config: EngineConfig, groups: list[CacheGroup], speculator: Speculator | None = None) -> None:
        self.cache = KVCache(groups, config.block_size, config.max_num_batched_tokens)
        self.transfers = Transfers(self.cache) if config.has_store else None
        self._speculator, self._adapters = speculator, AdapterSlots(config.adapter_slots)
        self.running: list[Sequence] = []  # by urgency, and then in the order of admission
        self.sequences: dict[int, Sequence] = {}
        self.in_flight: deque[Step] = deque()
        self.preemptions = 0
        self._unscored: set[Sequence] = set()  # those whose prompts' logprobs are yet to come
        self._overtakers: list[Sequence] = []  # running in front of longer prompts, until their own are computed
        self._adapter_slots = config.adapter_slots
        self._queue = WaitingQueue(config.max_num_seqs)
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._by_priority = config.scheduling_policy == "priority"
        self._divisible = config.enable_chunked_prefill and bool(groups)  # without KV, nothing carries over
        self._max_tokens, self._stages = config.max_num_batched_tokens, config.pipeline_parallel_size

    @property
    def waiting(self) -> int:
        return len(self.sequences) - len(self.running)

    def add(self, owner: str, request: Submit) -> None:
        for attempt in request.attempts:
            self.abort(attempt.id)
            sequence = Sequence(owner, request, attempt, request.priority if self._by_priority else 0, attempt.alone)
            self.sequences[attempt.id] = sequence
            self._queue.register(sequence)
            if request.params.prompt_logprobs is not None and not attempt.output:
                self._unscored.add(sequence)
            if self.transfers and self.waiting <= len(self._free_slots):  # ask now, and not a step from now
                sequence.unpack()
                if self.transfers.find(sequence, self.cache.lookup(sequence)):
                    continue
            self._queue.push(sequence)

    def abort(self, sequence_id: int) -> None:
        if sequence := self.sequences.get(sequence_id):
            self._end(sequence)
            self._time_transfers()

    def plan(self, budget: int, now: float, scoring_budget: int | None = None) -> Plan | None:
        """The next step, if there is anything to compute. Earlier plans need not have their results yet.

        `scoring_budget` limits the step from its first prompt with logprobs on, since those tokens take longer.
        """
        if self.waiting:
            self._take_back_a_seat()
        running = self.running
        spare = budget - len(running)
        seats = -(-len(running) // self._stages)
        if (drafts := self._allot_drafts(spare, seats)) is None:
            return None
        step = Step(budget, scoring_budget or budget, spare, seats, drafts)
        self._fill(step, now)
        if self._overtakers:
            self._send_overtakers_back()
        blocks = self.cache.take_changes()
        if step.entries:
            self.in_flight.append(step)
        self._time_transfers()
        if not step.entries:
            return None
        return Plan(
            step.admissions, blocks, *(array("i", own).tobytes() for own in (step.entries, step.computed, step.told))
        )

    def complete(self, result: Result) -> dict[str, list[Output]]:
        """Take in the oldest plan's result, and return what is new for each owner."""
        outputs: dict[str, list[Output]] = {}
        step, speculator = self.in_flight.popleft(), self._speculator
        yielding = step.yielding
        self._time_transfers(done=1)
        if speculator and result.seconds:
            speculator.observe(len(yielding), step.drafted, step.tokens, result.seconds)
        for row, ((sequence, promised), tokens) in enumerate(zip(yielding, result.tokens, strict=True)):
            sequence.promised -= promised
            sequence.computed -= promised - len(tokens)
            if tokens and not sequence.ended:
                if speculator and promised > 1:
                    speculator.note(sequence, promised - 1, len(tokens) - 1)
                output = self._confirm(sequence, tokens, result.logprobs.get(row))
                output.extra = result.extras.get(row)
                outputs.setdefault(sequence.owner, []).append(output)
        self._time_transfers()
        return outputs

    def complete_transfer(self, answers: list[list[bytes]]) -> dict[str, list[Output]]:
        """Take in the workers' answers to the oldest transfer, and return what is new for each owner."""
        assert self.transfers
        fetched, handed_over = self.transfers.complete(answers)
        for sequence in fetched:
            self._queue.push(sequence)
        return {one.owner: [_handed_over(one)] for one in handed_over}

    def _time_transfers(self, done: int = 0) -> None:
        if self.transfers:
            self.transfers.follow_plans(len(self.in_flight), done)

    def _fill(self, step: Step, now: float) -> None:
        """Go through the running sequences, and admit waiting ones in front of those that are less urgent."""
        running = self.running
        index = 0
        head = self._first_waiting()
        while True:
            if head and (index == len(running) or head.urgency < running[index].urgency):
                tried = head
                head = self._first_waiting() if self._admit(step, tried, index, now) else None
                if head and tried.slot == NO_SLOT:  # it has gone to a transfer
                    continue
            if index == len(running):
                return
            sequence = running[index]
            is_long = self._divisible and len(sequence.tokens) - sequence.computed > step.budget
            if head and is_long and self._let_one_past(step, index, now):
                head = self._first_waiting()
                continue
            preemptions = self.preemptions
            if not self._advance(step, sequence) or sequence.alone:
                return
            if head and self.preemptions > preemptions:  # the queue has changed
                head = self._first_waiting()
            index += 1

    def _first_waiting(self) -> Sequence | None:
        return next(iter(self._ready_heads()), None)

    def _ready_heads(self) -> list[Sequence]:
        """The queue's heads, but for those that must wait for an adapter's slot."""
        heads = self._queue.heads()
        if not self._adapter_slots:
            return heads
        adapted = sorted((head for head in heads if head.request.adapter), key=self._queue.adapter_turn)
        # Once one has to wait, so do all whose turn is later.
        first_blocked = bisect_left(adapted, True, key=lambda head: not self._may_have_its_adapter(head, adapted))
        blocked = set(adapted[first_blocked:])
        return [head for head in heads if head not in blocked]

    def _may_have_its_adapter(self, sequence: Sequence, heads: list[Sequence]) -> bool:
        """Not if that leaves no slot for an adapter whose turn is earlier: that slot might never come free."""
        adapter = sequence.request.adapter
        if not adapter:
            return True
        turn = self._queue.adapter_turn(sequence)
        wanted = {adapter, *(head.request.adapter for head in heads if self._queue.adapter_turn(head) < turn)}
        if self._adapters.has_room_for_all(wanted):
            return True
        kept = {one.request.adapter for one in self.running if one.urgency <= sequence.urgency}  # others it may preempt
        return len((wanted | kept) - {""}) <= self._adapter_slots

    def _let_one_past(self, step: Step, index: int, now: float) -> bool:
        """Admit a much shorter prompt in front of `running[index]`, which would take this step and more.

        A prompt is passed by no more tokens than it has. One that shares its prefix is not shorter, and waits for it.
        """
        long = self.running[index]
        passed = [one for one in self.running[index:] if one.computed < len(one.tokens) - 1]
        most_tokens = min(len(one.tokens) - one.overtaken for one in passed or [long])
        most_tokens = min(most_tokens, (len(long.tokens) - long.computed) // MUCH_SHORTER)
        heads = self._queue.heads()
        for short in self._queue.shortest(OVERTAKING_CANDIDATES):
            if short.urgency != long.urgency or short.alone or not self._may_have_its_adapter(short, heads):
                continue
            if not short.tokens:
                short.unpack()
            tokens = len(short.tokens) - self.cache.lookup(short) * self.cache.block_size
            if tokens <= most_tokens and self._admit(step, short, index, now):
                for one in passed:
                    one.overtaken += tokens
                self._overtakers.append(short)
                return True
        return False

    def _send_overtakers_back(self) -> None:
        """Once they decode, they need no place in front. At the back they are the first to go if blocks run out."""
        running = [one for one in self._overtakers if one.slot != NO_SLOT]
        self._overtakers = [one for one in running if one.computed < len(one.tokens)]
        decoding = set(running) - set(self._overtakers)
        self.running.sort(key=lambda one: (one.urgency, one in decoding))

    def _take_back_a_seat(self) -> None:
        """Preempt one sequence that is over its share, if one that is under its own has no room. It resumes later."""
        if self.transfers and (self.transfers.will_free_blocks or self.transfers.fetching):
            return
        ready = [head for head in self._ready_heads() if not head.promised]
        most_urgent = [head for head in ready if head.urgency == ready[0].urgency]
        if debt := most_urgent and self._queue.debt(most_urgent, self.running):
            head, debtor = debt
            if not head.tokens:
                head.unpack()
            if not (self._free_slots and self.cache.fits(head, self.cache.lookup(head))):
                self._preempt(debtor)

    def _allot_drafts(self, spare: int, seats: int) -> Counter[Sequence] | None:
        """None if it is better to wait for the step in flight, and then draft from its tokens."""
        speculator, running = self._speculator, self.running
        if not (speculator and speculator.may_serve(len(running)) and all(one.decoding for one in running)):
            return Counter()
        if self._stages > 1:
            return speculator.allot([sequence for sequence in running if not sequence.promised][:seats], spare)
        blind = speculator.needs_tokens and self.in_flight
        if blind and speculator.patience:
            return None
        drafts = speculator.allot(running, spare)
        return None if blind and drafts else drafts

    def _admit(self, step: Step, sequence: Sequence, index: int, now: float) -> bool:
        """Move a waiting sequence to `running[index]`, if it can start in this step, or to a transfer."""
        transfers = self.transfers
        if transfers and transfers.fetching >= max(1, len(self._free_slots)):  # the slots are spoken for
            return False
        if sequence.promised or step.spare < 1:  # a preempted one waits to hear of its last tokens
            return False
        if not (self._has_slots_for(sequence) or self._may_preempt(sequence, index)):
            return False
        if not sequence.tokens:
            sequence.unpack()
        hit = self.cache.lookup(sequence)
        if transfers and transfers.find(sequence, hit):
            self._queue.remove(sequence)
            return True
        unknown = len(sequence.tokens) - hit * self.cache.block_size
        if not self._divisible and unknown > step.spare:  # it may go over the budget alone, but not over the limit
            if step.admissions or unknown + len(self.running) > self._max_tokens:
                return False
            step.spare = unknown
        while not (self._has_slots_for(sequence) and self.cache.fits(sequence, hit)):
            if not self._may_preempt(sequence, index) or (transfers and transfers.will_free_blocks):
                return False
            self._preempt_last(step)
        if transfers and transfers.load(sequence, hit):
            self._queue.remove(sequence)
            return True
        self.running.insert(index, sequence)
        step.spare -= 1
        step.seats += 1
        sequence.slot, sequence.stored = self._free_slots.pop(), None
        self.cache.attach(sequence, hit)
        self._queue.seat(sequence, step.budget, now)
        if not sequence.admitted:
            sequence.admitted, sequence.cached_tokens = now, min(sequence.computed, sequence.prompt_length)
        step.admissions.append(_admission(sequence, self._adapters.take(sequence.request.adapter)))
        return True

    def _advance(self, step: Step, sequence: Sequence) -> bool:
        """Give a running sequence its share of the step. False if it had to be preempted instead."""
        known = len(sequence.tokens) + sequence.promised
        if known >= sequence.max_length:
            return True
        count, yields = known - sequence.computed, 1
        if self._stages > 1 and count == 1:
            # The first stage hears of a token only from here, so the stages take turns on equal shares of the batch.
            if sequence.promised or not step.seats:
                return True
            step.seats -= 1
            step.computed += (sequence.slot, sequence.computed)
            step.told += (sequence.slot, sequence.computed, sequence.tokens[-1])
        if count > 1:
            if sequence in self._unscored and self._divisible and not step.scores_prompts:
                step.scores_prompts = True
                step.spare = min(step.spare, step.scoring_budget)
            if count - 1 > step.spare:
                count, yields = 1 + max(0, step.spare), 0
            step.spare -= count - 1
        ahead = self._draft(step, sequence) if step.drafts else 0
        end = sequence.computed + count + ahead
        while end > sequence.room and not self.cache.grow(sequence, end):
            if self.transfers and self.transfers.will_free_blocks:
                return True
            if self._preempt_last(step) is sequence:
                return False
        sequence.computed = end
        step.tokens += count + ahead
        step.entries += (sequence.slot, count + ahead, yields + ahead)
        if yields:
            sequence.promised += 1 + ahead
            step.yielding.append((sequence, 1 + ahead))
        if end >= (sequence.published + 1) * self.cache.block_size:
            self.cache.publish(sequence)
        return True

    def _draft(self, step: Step, sequence: Sequence) -> int:
        """Add the sequence's draft to the step, if that preempts nothing. Returns its length."""
        count, first = min(step.drafts[sequence], step.spare), sequence.computed + 1
        if count < 1:
            return 0
        if first + count > sequence.room:
            crowded = any(pool.free <= len(self.running) for pool in self.cache.pools)  # each may need a block
            if crowded or not self.cache.grow(sequence, first + count):
                return 0
        assert self._speculator
        for position, token in enumerate(self._speculator.draft(sequence, count), first):
            step.told += (sequence.slot, position, token)
        step.spare, step.drafted = step.spare - count, step.drafted + count
        return count

    def _has_slots_for(self, sequence: Sequence) -> bool:
        return bool(self._free_slots) and self._adapters.has_room_for(sequence.request.adapter)

    def _confirm(self, sequence: Sequence, tokens: list[int], logprobs: list[Logprobs] | None) -> Output:
        offset = len(sequence.tokens) - sequence.prompt_length
        finish: FinishReason | None = None
        if not sequence.end_ids.isdisjoint(tokens):
            finish, kept = "stop", 1 + next(i for i, token in enumerate(tokens) if token in sequence.end_ids)
            tokens, logprobs = tokens[:kept], logprobs and logprobs[:kept]
        sequence.tokens.extend(tokens)
        if not offset:
            self._unscored.discard(sequence)
        if finish or len(sequence.tokens) >= sequence.max_length:
            self._end(sequence)
            if self.transfers and not finish and offset + len(tokens) < sequence.request.max_tokens:
                self.transfers.hand_over(sequence)
            else:
                finish = finish or "length"
        elif sequence.alone and offset > len(sequence.attempt.output):  # it has got through a prefill and a decode
            sequence.alone = False
            self.running.sort(key=lambda one: one.urgency)
            self._queue.reorder(sequence)
        attempt, queued = sequence.attempt, sequence.admitted - sequence.request.arrival
        return Output(attempt.id, attempt.number, offset, tokens, logprobs, finish, sequence.cached_tokens, queued)

    def _may_preempt(self, sequence: Sequence, index: int) -> bool:
        return index < len(self.running) and sequence.urgency < self.running[-1].urgency

    def _preempt_last(self, step: Step) -> Sequence:
        sequence = self.running[-1]
        self._preempt(sequence)
        step.spare += 1
        step.drafts.pop(sequence, None)  # it may be admitted again in this step, with more than one token to compute
        return sequence

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self._queue.push(sequence)
        self.preemptions += 1

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        del self.sequences[sequence.attempt.id]
        if sequence.slot != NO_SLOT:
            self._vacate(sequence)
        self._queue.forget(sequence)
        self._unscored.discard(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._queue.unseat(sequence)
        self.cache.detach(sequence)
        self._adapters.release(sequence.request.adapter)
        self._free_slots.append(sequence.slot)
        sequence.slot = NO_SLOT


def _handed_over(sequence: Sequence) -> Output:
    attempt, offset = sequence.attempt, len(sequence.tokens) - sequence.prompt_length
    return Output(attempt.id, attempt.number, offset, [], None, None, 0, 0.0, Extra(handed_over=True))


def _admission(sequence: Sequence, adapter_slot: int) -> Admission:
    request, attempt = sequence.request, sequence.attempt
    return Admission(
        sequence.slot, attempt.id, sequence.alone, sequence.tokens.tobytes(), sequence.prompt_length,
        sequence.computed, attempt.seed, request.params, request.end_ids, request.guide, request.adapter, adapter_slot,
    )  # fmt: skip

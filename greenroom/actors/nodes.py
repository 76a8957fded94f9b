"""A supervisor's dealings with the other nodes. Each keeps its own ranks alive; the head only lists them all."""

import asyncio
import ipaddress
import itertools
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import zmq
from msgspec.structs import replace

from greenroom.actors.base import TICK_SECONDS
from greenroom.actors.board import Board
from greenroom.actors.mailbox import Mailbox
from greenroom.actors.network import Link, Network, tcp_address
from greenroom.actors.unit import NODE
from greenroom.config import EngineConfig
from greenroom.errors import ConfigError, GreenroomError
from greenroom.logs import log
from greenroom.messages import ActorStatus, Blame, Command, Message, ModelInfo, NodeReport, Refusal, Reply, Roster

SILENT_TICKS = 5


class Owner(Protocol):
    def own_actors(self) -> list[ActorStatus]: ...

    def announce(self) -> None: ...

    def broadcast(self, message: Message) -> None: ...

    def fail(self, error: BaseException) -> None: ...

    def obey(self, command: Command, mailbox: Mailbox, sender: str) -> None: ...


class Nodes(ABC):
    def __init__(self, owner: Owner, config: EngineConfig, model: ModelInfo, board: Board, network: Network) -> None:
        self.owner, self.config, self.model, self.board, self.network = owner, config, model, board, network
        self.name = f"{network.host}/{config.local_ranks.start}"

    @abstractmethod
    def actors(self) -> list[ActorStatus]:
        """The other nodes'."""

    @abstractmethod
    def publish(self) -> None:
        """Tell the others of this node's actors."""

    @abstractmethod
    def pass_on(self, blame: Blame) -> None: ...

    @abstractmethod
    def tick(self) -> None: ...

    async def restart(self) -> None:  # noqa: B027 (only the head does)
        """The other nodes' ranks."""

    def own_actors(self) -> list[ActorStatus]:
        return [replace(actor, node=self.name) for actor in self.owner.own_actors()]


@dataclass
class Node:
    report: NodeReport
    sender: str
    silent_ticks: int = 0


class Head(Nodes):
    def __init__(self, owner: Owner, config: EngineConfig, model: ModelInfo, board: Board, network: Network) -> None:
        super().__init__(owner, config, model, board, network)
        self._nodes: dict[str, Node] = {}
        self._lost: list[ActorStatus] = []
        self._rivals: dict[str, float] = {}  # since when each node has claimed ranks that are taken
        self._replies: dict[str, asyncio.Future[str | None]] = {}
        self._mailbox = Mailbox(self._receive)
        try:
            log.info("Nodes join at %s", network.listen(self._mailbox, config.data_parallel_rpc_port))
        except zmq.ZMQError as error:
            raise ConfigError(f"Cannot listen on --data-parallel-rpc-port: {error}") from None
        if ipaddress.ip_address(network.host).is_loopback:
            log.warning("Only this machine can reach that; give its IP address as --data-parallel-address")

    def actors(self) -> list[ActorStatus]:
        return [*(actor for node in self._nodes.values() for actor in node.report.actors), *self._lost]

    def publish(self) -> None:
        self.pass_on(Roster("serving", self.own_actors() + self.actors()))

    def pass_on(self, message: Message, but: str = "") -> None:
        for node in self._nodes.values():
            if node.sender != but:
                self._mailbox.send(message, node.sender)

    def tick(self) -> None:
        for key, node in list(self._nodes.items()):
            node.silent_ticks += 1
            if node.silent_ticks >= SILENT_TICKS:
                reason = f"its node was silent for {SILENT_TICKS} s"
                log.warning("Lost %s: %s", _ranks(node.report), reason)
                self._lost += (
                    replace(one, state="down", pid=None, last_death=reason)
                    for one in node.report.actors
                    if one.role == "engine"
                )
                del self._nodes[key]
                self._answer(key, reason)
                for rank in node.report.ranks:
                    self.board.forget_rank(rank)
                self.owner.announce()

    async def restart(self) -> None:
        for key in list(self._nodes):
            if node := self._nodes.get(key):
                self._replies[key] = asyncio.get_running_loop().create_future()
                sent = self._mailbox.send(Command(0, None), node.sender)
                if error := await self._replies[key] if sent else "its node cannot be reached":
                    raise GreenroomError(f"Restarting {_ranks(node.report)}: {error}")

    def _receive(self, message: Message, sender: str) -> None:
        match message:
            case NodeReport():
                self._take(message, sender)
            case Blame() if any(node.sender == sender for node in self._nodes.values()):
                self.owner.broadcast(message)
                self.pass_on(message, but=sender)
            case Reply(_, error):
                self._answer(sender.partition("#")[0], error)

    def _take(self, report: NodeReport, sender: str) -> None:
        known = self._nodes.get(report.node)
        if not (known or self._admit(report, sender)):
            return
        self._nodes[report.node] = Node(report, sender)
        if report.metrics:
            self.board.metrics[-1, report.ranks] = np.frombuffer(report.metrics).reshape(len(report.ranks), -1)
        if known and known.sender != sender:
            self._answer(report.node, "the link to its node broke")
        if not known or (known.report.actors, known.sender) != (report.actors, sender):
            self.owner.announce()

    def _admit(self, report: NodeReport, sender: str) -> bool:
        own, taken = (
            self.model.identity,
            [self.config.local_ranks, *(node.report.ranks for node in self._nodes.values())],
        )
        problems = [
            f"its {name} is {report.identity.get(name)}, and the head's is {own.get(name)}"
            for name in own | report.identity
            if own.get(name) != report.identity.get(name)
        ]
        if report.max_len < self.model.max_len:
            problems.append(f"it takes {report.max_len} tokens, and the head {self.model.max_len}; set --max-model-len")
        if not problems and (clash := set(report.ranks).intersection(itertools.chain(*taken))):
            waited = time.monotonic() - self._rivals.setdefault(report.node, time.monotonic())
            if waited < 3 * SILENT_TICKS * TICK_SECONDS:  # it may be the successor of one that has just died
                return False
            problems.append(f"another node has rank {min(clash)}")
        self._rivals.pop(report.node, None)
        if problems:
            log.warning("Refused the node with %s: %s", _ranks(report), "; ".join(problems))
            self._mailbox.send(Refusal("; ".join(problems)), sender)
            return False
        log.info("The node with %s has joined", _ranks(report))
        self._lost = [actor for actor in self._lost if actor.rank not in report.ranks]
        return True

    def _answer(self, node: str, error: str | None) -> None:
        if (reply := self._replies.pop(node, None)) and not reply.done():
            reply.set_result(error)


class Joiner(Nodes):
    """Its ranks run on whether the head is there or not."""

    def __init__(self, owner: Owner, config: EngineConfig, model: ModelInfo, board: Board, network: Network) -> None:
        super().__init__(owner, config, model, board, network)
        self._others: list[ActorStatus] = []
        self._complaint = ""
        self._address, self._joined, self._ticks = (
            tcp_address(config.data_parallel_address, config.data_parallel_rpc_port),
            False,
            0,
        )
        self._link = Link(network, self._address, NODE, self._receive, "head", self._link_changed)

    def actors(self) -> list[ActorStatus]:
        return self._others

    def publish(self) -> None:
        ranks, model = list(self.config.local_ranks), self.model
        metrics = self.board.metrics[-1, ranks].tobytes() if self.config.headless else b""
        self._link.send(NodeReport(NODE, model.identity, model.max_len, ranks, self.own_actors(), metrics))

    def pass_on(self, blame: Blame) -> None:
        self._link.send(blame)

    def tick(self) -> None:
        self.publish()
        self._ticks += 1
        why = "it hangs up, as it does on another --data-parallel-key" if self._link.refusals else "no answer"
        if not self._link.linked and self._ticks >= SILENT_TICKS and why != self._complaint:
            self._complaint = why
            log.warning("Waiting for the head at %s: %s", self._address, why)

    def _link_changed(self) -> None:
        if self._joined and not self._link.linked:
            log.warning("Lost the head")
            self._joined, self._others, self._ticks, self._complaint = False, [], 0, ""
        self.owner.announce()

    def _receive(self, message: Message, sender: str) -> None:
        match message:
            case Roster(_, actors):
                if not self._joined:
                    log.info("Joined the head at %s", self._address)
                others = [actor for actor in actors if actor.node != self.name]
                self._joined, changed, self._others = True, others != self._others, others
                if changed:
                    self.owner.announce()
            case Blame():
                self.owner.broadcast(message)
            case Command():
                self.owner.obey(message, self._link, "")
            case Refusal(reason):
                self.owner.fail(ConfigError(f"The head refused this node: {reason}"))


def _ranks(report: NodeReport) -> str:
    return f"rank {report.ranks[0]}" if len(report.ranks) == 1 else f"ranks {report.ranks[0]} to {report.ranks[-1]}"

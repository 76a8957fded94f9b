"""Where things are in a schema: what a `$ref` points to, and how a refusal names a place."""

from functools import cached_property, reduce
from typing import Any, NamedTuple
from urllib.parse import urldefrag, urljoin

from greenroom.frontend.formats.schemas import PLACE_KEYWORD, Schema, pointer_below, target
from greenroom.frontend.json_schema.keywords import FORMS

ROOT_ADDRESS = "https://schema.invalid/"  # only for `urljoin` to resolve against: nothing is ever fetched


class Place(NamedTuple):
    tool: str = ""
    pointer: str = "#"

    def below(self, *steps: str | int) -> "Place":
        return Place(self.tool, reduce(pointer_below, steps, self.pointer))

    def of(self, node: Schema) -> "Place":
        """The place that a tool's part is labelled with, or else this one."""
        match node.get(PLACE_KEYWORD):
            case [str(tool), str(pointer)]:
                return Place(tool, pointer)
        return self

    def __str__(self) -> str:
        return f"{self.pointer} of the tool {self.tool[:80]!r}" if self.tool else self.pointer


class SchemaError(Exception):
    """A refusal that no loosening would avoid."""

    def __init__(self, keyword: str, place: Place, reason: str) -> None:
        super().__init__(f"`{keyword}` at {place} {reason}")
        self.place = place


class Index(NamedTuple):
    named: dict[str, Schema]  # by address, with the anchor if it has one
    addresses: dict[int, str]  # by each object's `id()`: what its references are relative to
    places: dict[int, Place]  # likewise


class References:
    def __init__(self, root: Schema) -> None:
        self._root = root

    def target(self, node: Schema) -> Any:
        """What the node's `$ref` points to, or None."""
        reference = node["$ref"]
        index = self._index
        if not isinstance(reference, str):
            return None
        address, fragment = urldefrag(_joined(index.addresses.get(id(node), ROOT_ADDRESS), reference))
        if fragment and not fragment.startswith("/"):
            return index.named.get(f"{address}#{fragment}")
        found = target(f"#{fragment}", index.named[address]) if address in index.named else None
        # Generators give parts an `$id`, and still point from the top.
        return target(reference, self._root) if found is None else found

    def resolved(self, node: Any) -> Any:
        """What a node that is only a reference stands for, and else the node itself."""
        seen = set()
        while isinstance(node, dict) and node.keys() & FORMS.keys() == {"$ref"} and id(node) not in seen:
            seen.add(id(node))
            node = self.target(node)
        return node

    def is_loop(self, node: Any) -> bool:
        """Whether its `$ref` leads only to other references, for ever."""
        seen = set()
        while isinstance(node, dict) and "$ref" in node and id(node) not in seen:
            seen.add(id(node))
            node = self.target(node)
        return id(node) in seen

    def place(self, node: Any, otherwise: Place) -> Place:
        return self._index.places.get(id(node), otherwise)

    @cached_property
    def _index(self) -> Index:
        index = Index({ROOT_ADDRESS: self._root}, {}, {})
        nodes: list[tuple[Any, str, Place]] = [(self._root, ROOT_ADDRESS, Place())]
        for node, address, place in nodes:  # grows on the way
            if isinstance(node, dict):
                place = place.of(node)
                if isinstance(name := node.get("$id", node.get("id")), str):
                    index.named.setdefault(_joined(address, name).removesuffix("#"), node)
                    address = urldefrag(_joined(address, name)).url
                if isinstance(anchor := node.get("$anchor"), str):
                    index.named[f"{address}#{anchor}"] = node
                index.addresses[id(node)] = address
                index.places[id(node)] = place
            children = node.items() if isinstance(node, dict) else enumerate(node)
            nodes += [(child, address, place.below(key)) for key, child in children if isinstance(child, dict | list)]
        return index


def _joined(address: str, reference: str) -> str:
    if reference.startswith("#"):  # `urljoin` would lose a `urn:` address
        return address + reference
    try:
        return urljoin(address, reference)
    except ValueError:
        return address + "/malformed"

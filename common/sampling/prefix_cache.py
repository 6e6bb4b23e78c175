"""Which tokens are cached, as a prefix tree. Each has a slot, at which every layer keeps its key and its value."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..dataset.packing import Indices

_NONE = np.empty(0, dtype=np.int64)


@dataclass(eq=False)
class Node:
    """Tokens that follow each other without a branch."""

    tokens: Indices
    slots: Indices
    parent: "Node | None" = None
    start: int = 0  # the first token's position
    is_computed: bool = False
    users: int = 0  # the open answers whose tokens pass through it
    children: dict[int, "Node"] = field(default_factory=dict)  # by their first token

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def upwards(self) -> Iterator["Node"]:
        """Itself and its ancestors, without the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent

    def path(self) -> list["Node"]:
        return list(self.upwards())[::-1]


class PrefixCache:
    """At most `capacity` tokens. When it is full, the branches that have been unused the longest go.

    A recurrent model can go on only from a node whose state is kept. `most_states` are, and 0 means that it has none.
    """

    def __init__(self, capacity: int, most_states: int = 0) -> None:
        self.root = Node(_NONE, _NONE, is_computed=True)
        self._is_free, self._free_count = np.ones(capacity, dtype=np.bool_), capacity
        self._unused: dict[Node, None] = {}  # oldest first, and so each after its descendants
        self._most_states = most_states
        self._states: dict[Node, Any] = {}  # oldest first

    def hold(self, tokens: Indices) -> Node | None:
        """The node at which these tokens end, kept until its `release`. None if its new tokens have no room."""
        node = self._hold_longest_match(self.root, tokens)
        if node.stop == len(tokens):
            return node
        slots = self.take_slots(len(tokens) - node.stop)
        if slots is None:
            self.release(node)
            return None
        node = self._attach(node, tokens[node.stop :], slots)
        node.users = 1
        return node

    def extend(self, held: Node, token: int, users: int, slot: int) -> Node:
        """Moves so many of a node's users on by a token, which the coming pass computes. Returns the node that it ends.

        The slot is freed if the tree has that token already.
        """
        tokens, slots = np.array([token]), np.array([slot])
        if token in held.children:
            node = self.split(held.children[token], 1)
            self._unused.pop(node, None)
            self.free(slots)
        elif held.parent and held.users == users and not held.children and held not in self._states:
            held.tokens, held.slots = np.append(held.tokens, tokens), np.append(held.slots, slots)
            return held
        else:
            node = self._attach(held, tokens, slots)
        node.users += users
        node.is_computed = True
        return node

    def release(self, held: Node) -> None:
        for node in held.upwards():
            node.users -= 1
            if node.users == 0 and node.is_computed:
                self._unused[node] = None
            elif node.users == 0:
                self._remove(node)

    def take_slots(self, count: int) -> Indices | None:
        """The lowest that are free, so that the layers' buffers grow only as far as needed."""
        if count > self._free_count and count > self._free_count + sum(len(node.slots) for node in self._unused):
            return None
        while count > self._free_count:
            self._remove(next(iter(self._unused)))
        first = int(self._is_free.argmax())
        slots = np.arange(first, first + count)
        if self._is_free[first : first + count].sum() < count:
            slots = np.flatnonzero(self._is_free)[:count].copy()
        self._is_free[slots] = False
        self._free_count -= count
        return slots

    def first_to_compute(self, held: Node) -> Node | None:
        """The highest node that must be computed before a token can follow `held`, if any must."""
        first = None
        for node in held.upwards():
            can_go_on = node in self._states if self._most_states else node.is_computed
            if can_go_on:
                break
            first = node
        return first

    def split(self, node: Node, length: int) -> Node:
        """Returns a new parent with the node's first tokens. The node keeps the rest, and stays where it ends."""
        if length >= len(node.tokens):
            return node
        assert node.parent
        upper = Node(node.tokens[:length].copy(), node.slots[:length].copy(), node.parent, node.start)
        upper.is_computed, upper.users = node.is_computed, node.users
        node.parent.children[int(node.tokens[0])] = upper
        node.tokens, node.slots = node.tokens[length:].copy(), node.slots[length:].copy()
        node.parent, node.start = upper, upper.stop
        upper.children[int(node.tokens[0])] = node
        return upper

    def state_at(self, node: Node) -> Any:
        """The recurrent layers' states after the node, or None at the root."""
        if node in self._states:
            self._states[node] = self._states.pop(node)
        return self._states.get(node)

    def keep_state(self, node: Node, state: Any) -> None:
        self._states.pop(node, None)
        self._states[node] = state
        if len(self._states) > self._most_states:
            del self._states[next(iter(self._states))]

    def _hold_longest_match(self, node: Node, tokens: Indices) -> Node:
        while len(tokens) and (child := node.children.get(int(tokens[0]))):
            length = min(len(child.tokens), len(tokens))
            differences = np.flatnonzero(child.tokens[:length] != tokens[:length])
            node = self.split(child, int(differences[0]) if len(differences) else length)
            node.users += 1
            self._unused.pop(node, None)
            tokens = tokens[len(node.tokens) :]
        return node

    def _attach(self, parent: Node, tokens: Indices, slots: Indices) -> Node:
        node = parent.children[int(tokens[0])] = Node(tokens.copy(), slots, parent, parent.stop)
        return node

    def _remove(self, leaf: Node) -> None:
        assert leaf.parent and not leaf.children
        del leaf.parent.children[int(leaf.tokens[0])]
        self._unused.pop(leaf, None)
        self._states.pop(leaf, None)
        self.free(leaf.slots)

    def free(self, slots: Indices) -> None:
        self._is_free[slots] = True
        self._free_count += len(slots)

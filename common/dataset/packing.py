"""Prefix-tree packing: a step's sequences become trees, in which a shared beginning stands once.

A tree is laid out depth first. Token q may attend to token k exactly when k <= q < subtree_ends[k].
"""

import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .conversation import TokenSequence

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Pack:
    input_ids: Indices
    positions: Indices  # each token's depth
    subtree_ends: Indices
    # Labels are pairs, sorted by node, since a node that several sequences share can have several targets.
    label_nodes: Indices
    label_targets: Indices

    def __len__(self) -> int:
        return len(self.input_ids)

    def blocks(self, size: int) -> Iterator[tuple[slice, Indices]]:
        """Spans of queries, each with the keys that it can see: its first token's ancestors, and the span itself."""
        for start in range(0, len(self), size):
            stop = min(start + size, len(self))
            yield slice(start, stop), np.flatnonzero(self.subtree_ends[:stop] > start)

    def label_chunks(self, size: int) -> Iterator[tuple[slice, Indices, Indices]]:
        """Spans of `labelled_nodes`, each with its labels as rows within the span, and their targets."""
        nodes, rows = np.unique(self.label_nodes, return_inverse=True)
        for start in range(0, len(nodes), size):
            first, last = np.searchsorted(rows, [start, start + size])
            yield slice(start, start + size), rows[first:last] - start, self.label_targets[first:last]

    @property
    def labelled_nodes(self) -> Indices:
        return np.unique(self.label_nodes)


# What a rank computes while it has nothing to train, so that it takes part in every gather.
EMPTY_PACK = Pack(*(np.array(values, dtype=np.int64) for values in ([0], [0], [1], [], [])))
EMPTY_SEQUENCE = TokenSequence.of([0, 0], [False, False])


def deal(sequences: Sequence[TokenSequence], hands: int) -> list[list[TokenSequence]]:
    """Shares of about equal work. Sequences with a common beginning stay together as far as that allows."""
    ordered = _depth_first(sequences)
    inputs = [_inputs(sequence) for sequence in ordered]
    added = [len(ids) - (number and _shared_length(inputs[number - 1], ids)) for number, ids in enumerate(inputs)]

    def cut(limit: int) -> list[list[TokenSequence]]:
        shares: list[list[TokenSequence]] = []
        load = limit + 1
        for sequence, ids, new_tokens in zip(ordered, inputs, added, strict=True):
            load += new_tokens
            if load > limit:
                shares.append([])
                load = len(ids)
            shares[-1].append(sequence)
        return shares

    limits = range(max(map(len, inputs), default=0), sum(added) + 1)
    shares = cut(limits[bisect_left(limits, True, key=lambda limit: len(cut(limit)) <= hands)])
    return shares + [[] for _ in range(hands - len(shares))]


def pack_sequences(sequences: Sequence[TokenSequence], max_tokens: int) -> list[Pack]:
    """Trees of at most `max_tokens` each; a longer sequence gets one to itself."""
    groups: list[list[tuple[TokenSequence, int]]] = []
    size = 0
    for sequence in _depth_first(sequences):
        inputs = _inputs(sequence)
        shared = _shared_length(_inputs(groups[-1][-1][0]), inputs) if groups else 0
        if not groups or (shared < len(inputs) and size + len(inputs) - shared > max_tokens):
            groups.append([])
            size = shared = 0
        groups[-1].append((sequence, shared))
        size += len(inputs) - shared
    return [_build_tree(group) for group in groups]


def saved_by_sharing(steps: Iterable[Sequence[TokenSequence]]) -> float:
    """The share of tokens that need not be computed, if each step fits one pack."""
    apart = together = 0
    for sequences in steps:
        apart += sum(len(sequence) - 1 for sequence in sequences)
        together += sum(map(len, pack_sequences(sequences, max_tokens=sys.maxsize)))
    return 1 - together / apart if apart else 0.0


def trial_tree(vocabulary: int) -> tuple[Pack, NDArray[np.int32]]:
    """A small tree with two branches, and the tokens on the way to its last node."""
    stem, *branches = np.random.default_rng(0).integers(vocabulary, size=(3, 6)).tolist()
    sequences = [TokenSequence.of(stem + branch, [False] + [True] * 11) for branch in sorted(branches)]
    return pack_sequences(sequences, max_tokens=64)[0], sequences[1].input_ids[:-1]


def why_trial_failed(difference: float, precision: str) -> str | None:
    """By the logits' relative error. Rounding stays far below the bound, and a misplaced token does not."""
    if difference <= (1e-3 if precision == "fp32" else 0.15):
        return None
    return f"on a trial tree its logits differed from the reference by {difference:.1%}"


def _depth_first(sequences: Sequence[TokenSequence]) -> list[TokenSequence]:
    """Sorted, each sequence shares the most with the one before it, and the order is that of their tree."""
    return sorted((s for s in sequences if s.trained.any()), key=lambda s: _inputs(s).astype(">u4").tobytes())


def _inputs(sequence: TokenSequence) -> NDArray[np.int32]:
    """The last target, and whatever follows it, predicts nothing and need not be computed."""
    return sequence.input_ids[: np.flatnonzero(sequence.trained)[-1]]


def _shared_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _build_tree(group: list[tuple[TokenSequence, int]]) -> Pack:
    total = sum(len(_inputs(sequence)) - shared for sequence, shared in group)
    input_ids, positions, subtree_ends = (np.empty(total, dtype=np.int64) for _ in range(3))
    label_nodes, label_targets = [], []
    path = np.empty(0, dtype=np.int64)  # the nodes of the sequence before
    size = 0
    for sequence, shared in group:
        inputs = _inputs(sequence)
        new_nodes = np.arange(size, size + len(inputs) - shared)
        input_ids[new_nodes] = inputs[shared:]
        positions[new_nodes] = np.arange(shared, len(inputs))
        size += len(new_nodes)
        path = np.concatenate([path[:shared], new_nodes])
        subtree_ends[path] = size
        targets = np.flatnonzero(sequence.trained)
        label_nodes.append(path[targets - 1])
        label_targets.append(sequence.input_ids[targets])
    nodes, target_ids = np.concatenate(label_nodes), np.concatenate(label_targets).astype(np.int64)
    order = np.argsort(nodes, kind="stable")
    return Pack(input_ids, positions, subtree_ends, nodes[order], target_ids[order])

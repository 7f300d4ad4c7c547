"""Compiles a split pattern into two transition tables, which need no branches or backtracking.

A backward pass records, at each byte, the nodes of the pattern from which a match can still be
completed. A forward pass then takes the highest-priority transition that is known to succeed,
which is the path that a backtracking engine finds. Each pass is one table lookup per byte.
"""

from collections.abc import Hashable
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
import tokenizers

from distpack.kernels.cache import load_or_build_arrays
from distpack.tokenizer.pre_tokenization import character_sets
from distpack.tokenizer.pre_tokenization.patterns import (
    MATCH_NODE,
    Node,
    UnsupportedPipelineError,
    parse_pattern,
)
from distpack.tokenizer.pre_tokenization.text_batch import FIRST_SEPARATOR

# The low bits of a forward state.
STARTS_WORD, SELECTED = 1, 2
_FIRST_CLASS = 0xC0
_AFTER_SEPARATOR, _IN_GAP = -1, -2  # forward positions outside a match; a gap is unmatched text

# The spans whose forward states have the SELECTED bit.
type SpanSelector = Literal["nothing", "gaps", "matches"]


class Automaton(NamedTuple):
    """Tables are indexed by `state << 8 | input`, and start in state 0.

    The backward table reads bytes, with each lead byte replaced by `lead_classes[code point]`. The
    forward table reads backward states.
    """

    lead_classes: np.ndarray
    backward: np.ndarray
    forward: np.ndarray


def _build_character_classes(atoms: list[str]) -> tuple[np.ndarray, list[frozenset[str]]]:
    """Group the code points that match the same `atoms` into classes.

    Return the class index of each code point, and the atoms that each class matches.
    """
    if len(atoms) > 62:
        raise UnsupportedPipelineError("a pattern with too many distinct atoms")
    atom_masks = sum(
        character_sets.build_membership_mask(atom).astype(np.int64) << i
        for i, atom in enumerate(atoms)
    )
    distinct_masks, class_indices = np.unique(atom_masks, return_inverse=True)
    if len(distinct_masks) > FIRST_SEPARATOR - _FIRST_CLASS:
        raise UnsupportedPipelineError("a pattern with too many character classes")
    classes = [
        frozenset(atom for i, atom in enumerate(atoms) if mask >> i & 1) for mask in distinct_masks
    ]
    return class_indices, classes


def _list_transitions(
    nodes: list[Node], node_index: int, atoms: frozenset[str], depth: int = 0
) -> list[int | None]:
    """Return the nodes reached by consuming a character that matches `atoms`, in priority order.

    None represents ending the match before the character.
    """
    node = nodes[node_index]
    if depth > len(nodes):
        raise UnsupportedPipelineError("a repeated group that can match the empty string")
    if node.node_type == "match":
        return [None]
    if node.node_type == "consume":
        return [node.next_node] if node.atom in atoms else []
    if node.node_type == "fork":
        return [
            *_list_transitions(nodes, node.next_node, atoms, depth + 1),
            *_list_transitions(nodes, node.alternative_node, atoms, depth + 1),
        ]
    is_satisfied = (node.atom in atoms) == (node.node_type == "lookahead")
    return _list_transitions(nodes, node.next_node, atoms, depth + 1) if is_satisfied else []


def _intern_state(states: list[Any], state: Hashable, max_state_count: int = 256) -> int:
    """Return the index of `state` in `states`, appending it if it is absent."""
    if state not in states:
        states.append(state)
    if len(states) > max_state_count:
        raise UnsupportedPipelineError("a pattern with too many automaton states")
    return states.index(state)


def _build_tables(pattern: str, selector: SpanSelector) -> dict[str, np.ndarray]:
    nodes, start_node = parse_pattern(pattern)
    all_atoms = sorted({node.atom for node in nodes if node.atom})
    class_indices, classes = _build_character_classes(all_atoms)
    positions = [_AFTER_SEPARATOR, _IN_GAP]
    for node in nodes:
        if node.node_type == "consume":
            _intern_state(positions, node.next_node, max_state_count=64)
    inner_nodes = positions[2:]
    class_transitions = [
        {index: _list_transitions(nodes, index, atoms) for index in {*inner_nodes, start_node}}
        for atoms in classes
    ]
    can_match_empty = any(None in transitions[start_node] for transitions in class_transitions)
    if start_node == MATCH_NODE or can_match_empty:
        raise UnsupportedPipelineError("a pattern that can match the empty string")

    def encode_forward_state(position: int, starts_word: bool) -> int:
        span_type = "gaps" if position == _IN_GAP else "matches"
        is_selected = selector == span_type and position != _AFTER_SEPARATOR
        return positions.index(position) << 2 | is_selected * SELECTED | starts_word * STARTS_WORD

    def compute_backward_state(
        transitions: dict[int, list[int | None]], next_viable_nodes: frozenset[int]
    ) -> Hashable:
        """Return the state at a character: the viable nodes, and each position's forward state."""
        viable_targets = {
            index: [target for target in targets if target is None or target in next_viable_nodes]
            for index, targets in transitions.items()
        }
        start_targets = viable_targets[start_node]
        forward_states = []
        for position in positions:
            targets = viable_targets.get(position)
            if targets and targets[0] is not None:
                forward_states.append(encode_forward_state(targets[0], False))
            elif start_targets and start_targets[0] is not None:
                forward_states.append(encode_forward_state(start_targets[0], True))
            else:
                forward_states.append(encode_forward_state(_IN_GAP, position != _IN_GAP))
        viable_nodes = frozenset(index for index in inner_nodes if viable_targets[index])
        return viable_nodes, tuple(forward_states)

    accepting_nodes = frozenset(
        index for index in inner_nodes if None in _list_transitions(nodes, index, frozenset())
    )
    unchanged_states = tuple(encode_forward_state(position, False) for position in positions)
    separator_states = (encode_forward_state(_AFTER_SEPARATOR, True),) * len(positions)
    backward_states: list[Any] = [(accepting_nodes, separator_states)]
    backward, forward = np.zeros((2, 256, 256), np.uint8)
    # A worklist: `_intern_state` appends to `backward_states` during the iteration.
    for state_index, (viable_nodes, forward_states) in enumerate(backward_states):
        states_by_class = [
            _intern_state(backward_states, compute_backward_state(transitions, viable_nodes))
            for transitions in class_transitions
        ]
        continuation_byte_state = _intern_state(backward_states, (viable_nodes, unchanged_states))
        backward[state_index, :0x80] = np.array(states_by_class)[class_indices[:0x80]]
        backward[state_index, 0x80:_FIRST_CLASS] = continuation_byte_state
        backward[state_index, _FIRST_CLASS : _FIRST_CLASS + len(classes)] = states_by_class
        forward[: 4 * len(positions), state_index] = np.repeat(forward_states, 4)
    lead_classes = (class_indices + _FIRST_CLASS).astype(np.uint8)
    return {"lead_classes": lead_classes, "backward": backward.ravel(), "forward": forward.ravel()}


@cache
def compile_pattern(pattern: str, selector: SpanSelector) -> Automaton:
    key = f"{tokenizers.__version__} {selector} {pattern}"
    return Automaton(**load_or_build_arrays(key, lambda: _build_tables(pattern, selector)))

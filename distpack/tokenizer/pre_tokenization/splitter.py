"""Runs a compiled split pattern over a batch, in time linear in its bytes."""

from collections.abc import Iterator

import numpy as np

from distpack.kernels.arithmetic import ceil_div
from distpack.kernels.intrinsics import (
    copy_32_bytes,
    count_bits,
    count_trailing_zeros,
    ix,
    match_64_bytes,
)
from distpack.kernels.jit import inlined, kernel
from distpack.kernels.ragged import BufferPool
from distpack.tokenizer.pre_tokenization import text_batch
from distpack.tokenizer.pre_tokenization.automaton import (
    SELECTED,
    STARTS_WORD,
    Automaton,
    SpanSelector,
    compile_pattern,
)
from distpack.tokenizer.pre_tokenization.text_batch import (
    FIRST_SEPARATOR,
    Spans,
    TextBatch,
    decode_character,
    iter_windows,
)

# Each table lookup depends on the previous one, so a block is run as eight interleaved lanes.
_LANE_BYTES = 448
_BLOCK_BYTES = 8 * _LANE_BYTES


@inlined
def _classify_bytes(
    data: np.ndarray, size: int, lead_classes: np.ndarray, symbols: np.ndarray
) -> None:
    for block_start in range(0, size, 64):
        copy_32_bytes(data, block_start, symbols, block_start)
        copy_32_bytes(data, block_start + 32, symbols, block_start + 32)
        mask = match_64_bytes(data, block_start, 0xC0, 0xC0)
        mask ^= match_64_bytes(data, block_start, FIRST_SEPARATOR, FIRST_SEPARATOR)
        while mask:
            position = block_start + count_trailing_zeros(mask)
            if position < size:
                symbols[ix(position)] = lead_classes[ix(decode_character(data, position)[0])]
            mask &= mask - ix(1)


@inlined
def _advance_state(
    table: np.ndarray, state: int, inputs: np.ndarray, states: np.ndarray, position: int
) -> int:
    state = np.int64(table[ix(state << 8 | inputs[ix(position)])])  # type: ignore[assignment]
    states[ix(position)] = state
    return state


@inlined
def _run_block(
    table: np.ndarray,
    state: int,
    inputs: np.ndarray,
    states: np.ndarray,
    block_start: int,
    step: int,
) -> int:
    """Run `table` from `block_start` in the direction `step`, and return the last state.

    Each lane starts speculatively in state 0. It is then rerun from its actual start state until
    the two runs converge, which typically takes one or two bytes.
    """
    stride = step * _LANE_BYTES
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = 0
    for i in range(_LANE_BYTES):
        position = block_start + step * i
        s0 = _advance_state(table, s0, inputs, states, position)
        s1 = _advance_state(table, s1, inputs, states, position + stride)
        s2 = _advance_state(table, s2, inputs, states, position + 2 * stride)
        s3 = _advance_state(table, s3, inputs, states, position + 3 * stride)
        s4 = _advance_state(table, s4, inputs, states, position + 4 * stride)
        s5 = _advance_state(table, s5, inputs, states, position + 5 * stride)
        s6 = _advance_state(table, s6, inputs, states, position + 6 * stride)
        s7 = _advance_state(table, s7, inputs, states, position + 7 * stride)
    for lane_index in range(8):
        lane_start = block_start + lane_index * stride
        for i in range(_LANE_BYTES):
            speculative_state = states[lane_start + step * i]
            state = _advance_state(table, state, inputs, states, lane_start + step * i)
            if state == speculative_state:
                break
        state = states[lane_start + stride - step]
    return state


@kernel
def _run_backward_pass(
    automaton: Automaton,
    window: TextBatch,
    state: int,
    backward_states: np.ndarray,
    symbols: np.ndarray,
) -> int:
    """Fill `backward_states`, from `state` at the end of `window`. Return the final state."""
    block_count = (window.size + _BLOCK_BYTES - 1) // _BLOCK_BYTES
    _classify_bytes(window.data, window.size, automaton.lead_classes, symbols)
    for block in range(block_count, 0, -1):
        state = _run_block(
            automaton.backward, state, symbols, backward_states, block * _BLOCK_BYTES - 1, -1
        )
    return state


@kernel
def _find_boundaries(
    automaton: Automaton,
    size: int,
    state: int,
    backward_states: np.ndarray,
    states: np.ndarray,
    boundaries: np.ndarray,
) -> int:
    """Fill `states` with forward states and `boundaries` with word starts. Return their count."""
    word_count = 0
    for block in range(0, size, _BLOCK_BYTES):
        state = _run_block(automaton.forward, state, backward_states, states, block, 1)
        for position in range(block, min(block + _BLOCK_BYTES, size), 64):
            mask = match_64_bytes(states, position, STARTS_WORD, STARTS_WORD)
            if size - position < 64:
                mask &= (ix(1) << ix(size - position)) - ix(1)
            write_index, word_count = word_count, word_count + count_bits(mask)
            while mask:
                # Writing past the last boundary is cheaper than a branch for each one.
                for i in range(12):
                    boundaries[ix(write_index + i)] = position + count_trailing_zeros(mask)
                    mask &= mask - ix(1)
                write_index += 12
    boundaries[word_count] = size
    return word_count


@kernel
def _filter_spans(
    states: np.ndarray, first_state: int, boundaries: np.ndarray, selected_bit: int, out: Spans
) -> int:
    """Copy the spans that have `selected_bit`. A span that starts before 0 has `first_state`."""
    span_count = 0
    for i in range(len(boundaries) - 1):
        out.starts[ix(span_count)], out.ends[ix(span_count)] = boundaries[i], boundaries[i + 1]
        state = np.int64(states[ix(boundaries[i])]) if boundaries[i] >= 0 else first_state
        span_count += state & SELECTED == selected_bit
    return span_count


class Splitter:
    """Splits text into the matches of a pattern and the gaps between them.

    Results are stored in buffers that the next call reuses.
    """

    def __init__(self, pattern: str, selector: SpanSelector = "nothing") -> None:
        self._automaton = compile_pattern(pattern, selector)
        self._has_selector = selector != "nothing"
        self._buffers = BufferPool()

    def iter_spans(self, batch: TextBatch, selected: bool = False) -> Iterator[Spans]:
        """Yield the spans that the selector selects if `selected`, or else all other spans.

        Each item has the spans that end in one window. Both automata carry their state across
        windows, so the result is independent of the window size. Separators are never selected.
        """
        window_bytes = ceil_div(text_batch.WINDOW_BYTES, _BLOCK_BYTES) * _BLOCK_BYTES
        windows = list(iter_windows(batch, window_bytes))
        buffer_size = min(batch.size, window_bytes) + _BLOCK_BYTES
        automaton, get_buffer = self._automaton, self._buffers.get_buffer
        backward_states = get_buffer("backward_states", buffer_size, np.uint8)
        states = get_buffer("states", buffer_size, np.uint8)
        buffer = get_buffer("boundaries", buffer_size, np.int64)
        end_states = [0]  # the backward state at the end of each window, last window first
        for _, window in windows[:0:-1]:
            end_states.append(
                _run_backward_pass(automaton, window, end_states[-1], backward_states, states)
            )
        state = open_span_state = 0  # the open span is the last one of the previous window
        for offset, window in windows:
            _run_backward_pass(automaton, window, end_states.pop(), backward_states, states)
            word_count = _find_boundaries(
                automaton, window.size, state, backward_states, states, buffer[1:]
            )
            boundaries = buffer[int(offset == 0) : word_count + 1 + (not end_states)]
            starts, ends = boundaries[:-1], boundaries[1:]
            if self._has_selector:
                starts, ends = (get_buffer(name, len(ends), np.int64) for name in ("start", "end"))
                out = Spans(batch.data, starts, ends)
                count = _filter_spans(states, open_span_state, boundaries, SELECTED * selected, out)
                starts, ends = starts[:count], ends[:count]
            state, open_span_start = int(states[window.size - 1]), int(boundaries[-1])
            if 0 <= open_span_start < window.size:
                open_span_state = int(states[open_span_start])
            if offset:
                starts, ends = starts + offset, ends + offset
            yield Spans(batch.data, starts, ends)
            buffer[0] = open_span_start - window.size

"""Greedy decoding of several sequences, through the names of a step function's tensors."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from distpack.errors import DistpackError

INACTIVE_POSITION = -1  # the position of a sequence that a step must skip

Tensors = dict[str, Any]


@dataclass(frozen=True)
class SeqIo:
    """The names of one sequence's tensors in a decode step.

    Args:
        position: The position of the sequence's input token, or -1 if the sequence is inactive.
        logits: The logits that the step produces for the sequence.
        next: A view of the sequence's element of the shared token tensor.
    """

    position: str
    logits: str
    next: str


@dataclass(frozen=True)
class StepIo:
    """The names of all tensors in a decode step.

    Args:
        token: The input tokens, one for each sequence.
        position: As in `SeqIo`, for the first sequence.
        logits: As in `SeqIo`, for the first sequence.
        next: As in `SeqIo`, for the first sequence.
        more: The names for the other sequences.
    """

    token: str
    position: str
    logits: str
    next: str
    more: Sequence[SeqIo] = ()

    @property
    def sequences(self) -> list[SeqIo]:
        return [SeqIo(self.position, self.logits, self.next), *self.more]

    @classmethod
    def for_batch(cls, size: int) -> StepIo:
        """Return distinct names for `size` sequences.

        Raises:
            DistpackError: If `size` is less than 1.
        """
        if size < 1:
            raise DistpackError(f"size must be at least 1, got {size!r}.")
        more = tuple(SeqIo(f"position.{i}", f"logits.{i}", f"next.{i}") for i in range(1, size))
        return cls("token", "position", "logits", "next", more)


def _check_arguments(io: StepIo, prompts: Sequence[Sequence[int]]) -> None:
    if len(prompts) != len(io.sequences):
        raise DistpackError(
            f"prompts must have one entry for each of the {len(io.sequences)} sequences of io, got "
            f"{len(prompts)}."
        )
    for index, prompt in enumerate(prompts):
        if not len(prompt):
            raise DistpackError(f"prompts[{index}] is empty. Give it at least one token.")
    names = [io.token, *(name for sequence in io.sequences for name in astuple(sequence))]
    if len(set(names)) < len(names):
        duplicate = max(names, key=names.count)
        raise DistpackError(f"io uses the name {duplicate!r} twice. Give each tensor its own.")


def greedy_decode(
    step: Callable[[Tensors], Mapping[str, Any] | None],
    io: StepIo,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    eos: int | Collection[int] = (),
) -> list[list[int]]:
    """Continue each prompt with the most likely token at every step.

    Args:
        step: Receives the tensors by name. For each sequence b whose position is not -1, it reads
            `token[b]` and sets or returns that sequence's logits. If `step.prefill` exists, it
            first receives all prompts without their last tokens.
        io: The names of the tensors.
        prompts: The token ids of each prompt.
        max_new_tokens: The maximum length of a continuation.
        eos: The token id or ids that end a continuation.

    Returns:
        Each prompt's continuation, up to and including an `eos` token.

    Raises:
        DistpackError: If a prompt is empty, or `io` has duplicate names or another batch size.
    """
    _check_arguments(io, prompts)
    sequences = io.sequences
    stop_ids = set(np.ravel(list(eos) if isinstance(eos, Collection) else eos))
    token = np.zeros(len(sequences), np.int64)
    tensors: Tensors = {io.token: token}

    def run_step(positions: list[int]) -> None:
        for index, (names, position) in enumerate(zip(sequences, positions)):
            tensors[names.position] = np.array([max(position, INACTIVE_POSITION)])
            tensors[names.next] = token[index : index + 1]
        tensors.update(step(tensors) or {})

    def load_prompt_tokens(offset_from_end: int) -> list[int]:
        positions = [len(prompt) - offset_from_end for prompt in prompts]
        token[:] = [prompt[max(position, 0)] for prompt, position in zip(prompts, positions)]
        return positions

    if hasattr(step, "prefill"):
        step.prefill([list(prompt[:-1]) for prompt in prompts])
    else:
        for offset_from_end in range(max(map(len, prompts)), 1, -1):
            run_step(load_prompt_tokens(offset_from_end))
    positions = load_prompt_tokens(1)
    continuations: list[list[int]] = [[] for _ in sequences]
    for _ in range(max_new_tokens):
        if max(positions) == INACTIVE_POSITION:
            break
        run_step(positions)
        for index, names in enumerate(sequences):
            if positions[index] != INACTIVE_POSITION:
                token[index] = next_id = int(tensors[names.logits].argmax())
                continuations[index].append(next_id)
                is_finished = next_id in stop_ids
                positions[index] = INACTIVE_POSITION if is_finished else positions[index] + 1
    return continuations

"""A transformers model as a decode step, and the `distpack generate` command."""

from collections.abc import Iterator
from contextlib import suppress
from inspect import signature
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from distpack.errors import DistpackError
from distpack.loading.dataset import PackedDataset
from distpack.loading.decoding import INACTIVE_POSITION, StepIo, Tensors, greedy_decode
from distpack.loading.model_traits import (
    find_transformers_model,
    has_recurrent_layers,
    read_model_traits,
)
from distpack.tokenizer.files import load_tokenizer

_CACHE_ARGUMENTS = "cache", "past_key_values", "cache_params", "state"


class _DecodeState:
    """The cache and the token history of the sequences that share one forward pass."""

    def __init__(self, model: Any, sequence_count: int, is_padded: bool) -> None:
        self._model, self._is_padded = model, is_padded
        inner_model = find_transformers_model(model)
        self._parameters = signature(inner_model.forward).parameters
        self._position_offset = read_model_traits(inner_model).position_offset
        self._cache_name = next((x for x in _CACHE_ARGUMENTS if x in self._parameters), "")
        self._cache = None
        self._token_ids = self._positions = np.zeros((sequence_count, 0), np.int64)

    @torch.no_grad()
    def extend(self, token_ids: np.ndarray, positions: np.ndarray) -> torch.Tensor:
        """Append tokens to each sequence, and return the logits after the last of them."""
        self._token_ids = np.hstack([self._token_ids, token_ids])
        self._positions = np.hstack([self._positions, positions])
        if self._cache is None:  # the first call, or a model that returns no cache
            token_ids, positions = self._token_ids, self._positions
        arrays = {"input_ids": token_ids}
        if "position_ids" in self._parameters:
            arrays["position_ids"] = np.maximum(positions, 0) + self._position_offset
        if self._is_padded:
            arrays["attention_mask"] = (self._positions != INACTIVE_POSITION).astype(np.int64)
        inputs = {name: torch.tensor(a, device=self._model.device) for name, a in arrays.items()}
        if self._cache_name:
            inputs |= {self._cache_name: self._cache, "use_cache": True}
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = 1
        outputs = self._model(**inputs)
        self._cache = getattr(outputs, self._cache_name, None)
        return outputs.logits[:, -1]


class TransformersStep:
    """A step function for `greedy_decode` that runs a causal transformers model with its cache.

    Attention models decode all sequences in one left-padded batch. Padding would enter the state
    of a recurrent model, and shift the positions of a model without `position_ids`, so those
    decode each sequence separately.

    Args:
        model: A causal language model.
        io: The names of the tensors, as passed to `greedy_decode`.

    Raises:
        DistpackError: If `model` is not a transformers model.
    """

    def __init__(self, model: Any, io: StepIo) -> None:
        self._model, self._io = model, io
        inner_model = find_transformers_model(model)
        takes_positions = "position_ids" in signature(inner_model.forward).parameters
        self._is_padded = takes_positions and not has_recurrent_layers(inner_model)
        indices = list(range(len(io.sequences)))
        self._groups = [indices] if self._is_padded else [[index] for index in indices]
        self.prefill([[] for _ in indices])

    def prefill(self, prompts: list[list[int]]) -> None:
        """Discard the cache, and fill a new one with the token ids in `prompts`."""
        self._states = [_DecodeState(self._model, len(g), self._is_padded) for g in self._groups]
        for group, state in zip(self._groups, self._states):
            if width := max(len(prompts[index]) for index in group):
                pad_counts = np.array([width - len(prompts[index]) for index in group])
                token_ids = [[0] * n + list(prompts[index]) for n, index in zip(pad_counts, group)]
                positions = np.maximum(np.arange(width) - pad_counts[:, None], INACTIVE_POSITION)
                state.extend(np.array(token_ids, np.int64), positions)

    def __call__(self, tensors: Tensors) -> Tensors:
        sequences, logits = self._io.sequences, dict[str, torch.Tensor]()
        positions = np.array([tensors[names.position] for names in sequences])
        for group, state in zip(self._groups, self._states):
            if (positions[group] != INACTIVE_POSITION).any():
                rows = state.extend(tensors[self._io.token][group, None], positions[group])
                logits |= {sequences[index].logits: row for index, row in zip(group, rows)}
        return logits


class _Example(NamedTuple):
    prompt: list[int]
    continuation: list[int]  # the trained tokens that follow the prompt


def _iter_examples(dataset: PackedDataset, max_text_prompt_length: int) -> Iterator[_Example]:
    """A chat's prompt is everything before its first trained token; a text's is its start."""
    for row in map(dataset.__getitem__, range(len(dataset))):
        offsets = np.cumsum(row["seq_lengths"])[:-1]
        is_trained = row.get("labels", row["input_ids"]) >= 0
        if "branch_ids" in row:
            is_trained &= row["branch_ids"] <= 0
        for ids, flags in zip(np.split(row["input_ids"], offsets), np.split(is_trained, offsets)):
            start = int(np.argmax(flags)) or min(max_text_prompt_length, len(ids) // 2)
            continuation = ids[start:][np.logical_and.accumulate(flags[start:])]
            if start and len(continuation):
                yield _Example(ids[:start].tolist(), continuation.tolist())


def _find_end_of_turn_ids(backend_tokenizer: Any, turn: list[int]) -> list[int]:
    """Return the control tokens that close a trained turn. They often differ from EOS."""
    added_tokens, stop_ids = backend_tokenizer.get_added_tokens_decoder(), list[int]()
    for token_id in reversed(turn):
        if backend_tokenizer.decode([token_id], False).isspace():
            continue
        # Before the last control token, a non-special one such as </tool_call> is content.
        if token_id not in added_tokens or (stop_ids and not added_tokens[token_id].special):
            break
        stop_ids.append(token_id)
    return stop_ids


def _load_model(name: str, dataset: PackedDataset) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
        )
    except (OSError, ValueError) as error:
        raise DistpackError(
            f"Cannot load the model {name!r}: {str(error).splitlines()[0]} Give the directory or "
            "hub id of a causal model with safetensors weights."
        ) from None
    vocab = dataset.tokenizer.backend_tokenizer.get_vocab()
    is_compatible = max(vocab.values()) < model.get_input_embeddings().num_embeddings
    with suppress(DistpackError):  # a checkpoint need not have a tokenizer
        is_compatible &= load_tokenizer(name).backend_tokenizer.get_vocab().items() <= vocab.items()
    if not is_compatible:
        raise DistpackError(
            f"--model {name!r} has another vocabulary than these rows. Pack with its tokenizer."
        )
    return model


def generate_lines(
    output: str, model: str, prompts: int, prompt_tokens: int, new_tokens: int
) -> Iterator[str]:
    """Yield the output of `distpack generate`. The parameters are that command's options."""
    if prompts < 1:
        raise DistpackError(f"--prompts must be at least 1, got {prompts}.")
    train_dataset = PackedDataset(output)
    dataset = train_dataset.validation_dataset or train_dataset
    backend_tokenizer = dataset.tokenizer.backend_tokenizer
    loaded_model = _load_model(model, dataset)
    if dataset is train_dataset:
        yield "There is no validation split, so these prompts are from the train split."
    max_length = getattr(loaded_model.config, "max_position_embeddings", None) or np.inf
    candidates = _iter_examples(dataset, prompt_tokens)
    examples = list(
        islice((x for x in candidates if len(x.prompt) + new_tokens <= max_length), prompts)
    )
    if not examples:
        raise DistpackError(
            f"No prompt leaves room for --new-tokens {new_tokens} in the model's context. Lower it."
        )
    stop_ids = np.ravel(loaded_model.generation_config.eos_token_id).tolist()
    stop_ids.append(
        backend_tokenizer.token_to_id(dataset.tokenizer.special_tokens_map.get("eos_token", ""))
    )
    if dataset.task in ("chat", "preference"):
        for example in examples:
            stop_ids += _find_end_of_turn_ids(backend_tokenizer, example.continuation)
    io = StepIo.for_batch(len(examples))
    prompt_ids = [example.prompt for example in examples]
    step = TransformersStep(loaded_model, io)
    for example, generated in zip(
        examples, greedy_decode(step, io, prompt_ids, new_tokens, stop_ids)
    ):
        yield ""
        expected = example.continuation[:new_tokens]
        for label, ids in (("prompt", example.prompt), ("model", generated), ("true", expected)):
            yield f"{label:>6}: " + backend_tokenizer.decode(ids, False).replace("\n", "\\n")

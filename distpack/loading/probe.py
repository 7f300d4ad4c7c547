"""Finds out, by running a model, which layouts are correct for it.

A layout must pass two checks on a small batch of random tokens:

- Agreement: each sequence's logits equal those of the sequence alone.
- Isolation: replacing the tokens of other sequences leaves those logits unchanged. Both runs have
  the same shapes, so rounding cancels, and this finds leaks that bfloat16 noise would hide.

The `padded` layout runs first, and its errors calibrate the tolerances for the other layouts. The
number of forward passes does not depend on any measured error, because under FSDP every pass is a
collective operation.
"""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from distpack.formats.chunks import IGNORE_INDEX
from distpack.loading.external_rows import build_view
from distpack.loading.layouts import SHARED_PROMPT_LAYOUTS, Layout, build_inputs
from distpack.loading.losses import select_logits
from distpack.loading.model_traits import (
    ModelTraits,
    find_transformers_model,
    read_attention_patterns,
)
from distpack.loading.padded_layout import PaddedLayout
from distpack.loading.view import TrainingView

# The segment lengths of each sequence of each row. Several segments are a prompt and its answers.
_PLAIN_ROWS = [[[7], [13], [5]], [[11], [9]]]
_SHARED_PROMPT_ROWS = [[[3, 4, 4], [7, 6, 6]], [[2, 9, 3]]]
_WINDOW = 4  # shorter than the probe's sequences, so that a lost window changes their logits
_NOISE_MARGIN = 4
_MIN_TOLERANCE = 1e-5
_MIN_PADDED_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ProbeResult:
    traits: ModelTraits
    # By (layout, has_shared_prompts): why the layout failed, or None if it passed.
    failures: dict[tuple[Layout, bool], str | None]


class _Errors(NamedTuple):
    agreement: float
    isolation: float


def _strip_wrappers(model: Any) -> Any:
    """Remove DDP, which would communicate, and `torch.compile`. FSDP and PEFT have to run."""
    while True:
        if isinstance(model, DistributedDataParallel | DataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model._orig_mod
        else:
            return model


def _reshard_parameters(model: Any) -> None:
    """FSDP2 keeps gathered parameters after a forward pass, where an optimizer would find them."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


@contextmanager
def evaluation_mode(model: Any) -> Iterator[None]:
    """Disable dropout and gradients, then restore the mode of each module separately."""
    training_modules = [module for module in model.modules() if module.training]
    try:
        for module in training_modules:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training_modules:
            module.training = True


@contextmanager
def _configure_for_probe(model: Any, config: Any, device: torch.device) -> Iterator[None]:
    """Disable dropout, gradients and compilation, narrow the windows, and restore everything."""
    with ExitStack() as stack:
        stack.callback(_reshard_parameters, model)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        is_accelerator = device.type not in ("cpu", "meta")
        device_options = {"device_type": device.type} if is_accelerator else {}
        stack.enter_context(torch.random.fork_rng([device] * is_accelerator, **device_options))
        stack.enter_context(evaluation_mode(model))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(vars(config).update, dict(vars(config)))
        for name in ("sliding_window", "attention_chunk_size"):
            if (getattr(config, name, None) or 0) > _WINDOW:
                setattr(config, name, _WINDOW)
        yield


def _compute_relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    scale = (expected - expected.mean(-1, keepdim=True)).norm()
    return float((actual - expected).norm() / scale)


def describe_exception(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0].removesuffix(".")
    return f"the model raised {type(error).__name__}: {first_line}"


class _Probe:
    def __init__(self, model: Any, traits: ModelTraits, device: Any, config: Any) -> None:
        self._model, self.traits, self._device = model, traits, device
        self._vocab_size, self._has_cache = config.vocab_size, hasattr(config, "use_cache")
        self._generator = np.random.default_rng(0)
        self.epsilon = 0.0  # of the least precise dtype that a layer has produced

    def record_precision(self, module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            self.epsilon = max(self.epsilon, torch.finfo(output.dtype).eps)

    def _sample_ids(self, count: int) -> np.ndarray:
        # Special tokens are at either end of a vocabulary.
        return self._generator.integers(self._vocab_size // 4, self._vocab_size * 3 // 4 + 1, count)

    def _run_alone(self, token_ids: np.ndarray, **arguments: Any) -> Any:
        if self._has_cache:
            arguments["use_cache"] = False
        return self._model(input_ids=torch.tensor(token_ids[None]).to(self._device), **arguments)

    def _get_logits_alone(self, token_ids: np.ndarray) -> torch.Tensor:
        # Prompt tuning puts virtual tokens in front.
        return self._run_alone(token_ids)[0][0, -len(token_ids) :].float()

    def measure_direction(self) -> bool:
        """Set `is_causal`. Return whether the logits depend on other tokens at all."""
        token_ids, other_ids = self._sample_ids(12), self._sample_ids(12)
        logits = self._get_logits_alone(token_ids)
        new_past = self._get_logits_alone(np.append(other_ids[:6], token_ids[6:]))
        new_future = self._get_logits_alone(np.append(token_ids[:6], other_ids[6:]))
        past_effect = _compute_relative_error(new_past[6:], logits[6:])
        future_effect = _compute_relative_error(new_future[:6], logits[:6])
        if not past_effect > _MIN_TOLERANCE:
            return False
        self.traits = replace(self.traits, is_causal=future_effect < past_effect / _NOISE_MARGIN)
        return True

    def measure_loss_convention(self) -> None:
        """Set `shifts_labels` and `uses_num_items_in_batch`, if the model computes a loss."""
        token_ids = self._sample_ids(12)
        logits = self._get_logits_alone(token_ids)
        # Two labels for the last column, which its own logits and those of the column before it
        # rank most differently. The difference of their losses shows which logits the model used,
        # and cancels any auxiliary loss.
        contrast = logits[-1] - logits[-2]
        first_id, second_id = contrast.argmax(), contrast.argmin()
        shifted_gap, unshifted_gap = (logits[-2:, first_id] - logits[-2:, second_id]).tolist()

        def compute_loss(label_id: torch.Tensor, **arguments: Any) -> float:
            labels = torch.full((1, len(token_ids)), IGNORE_INDEX, device=self._device)
            labels[0, -1] = label_id
            return float(self._run_alone(token_ids, labels=labels, **arguments).loss)

        with suppress(TypeError, AttributeError):  # it has no loss, or rejects the argument
            gap = compute_loss(second_id) - compute_loss(first_id)
            shifts_labels = not abs(gap - unshifted_gap) < abs(gap - shifted_gap)
            self.traits = replace(self.traits, shifts_labels=shifts_labels)
            # A least likely token costs at least log(vocab_size), far more than any auxiliary loss.
            least_likely_id = logits[-2 if shifts_labels else -1].argmin()
            divided_loss = compute_loss(least_likely_id, num_items_in_batch=10**6)
            is_divided = divided_loss < np.log(self._vocab_size) / 2
            self.traits = replace(self.traits, uses_num_items_in_batch=bool(is_divided))

    def _build_views(self, has_shared_prompts: bool) -> tuple[TrainingView, TrainingView]:
        """Return a view, and a copy with other tokens in each row's first sequence or answer."""
        rows, altered_rows = [], []
        for sequences in _SHARED_PROMPT_ROWS if has_shared_prompts else _PLAIN_ROWS:
            lengths = list(map(sum, sequences))
            row: dict[str, Any] = {
                "input_ids": self._sample_ids(sum(lengths)),
                "seq_lengths": lengths,
            }
            is_altered = np.arange(sum(lengths)) < lengths[0]
            if has_shared_prompts:
                branch_ids = np.concatenate([np.repeat([-1, 0, 1], s) for s in sequences])
                row["branch_ids"], is_altered = branch_ids, branch_ids == 0
            altered_ids = np.where(is_altered, self._sample_ids(sum(lengths)), row["input_ids"])
            rows.append(row)
            altered_rows.append({**row, "input_ids": altered_ids})
        return build_view(rows), build_view(altered_rows)

    def _get_logits(self, view: TrainingView, layout: Layout, indices: np.ndarray) -> torch.Tensor:
        batch = build_inputs(view, layout, self.traits).to(self._device)
        logits = self._model(**batch)[0][:, -batch["input_ids"].shape[1] :]
        return select_logits(view, logits, indices).float()

    def find_failures(
        self, layouts: Sequence[Layout], has_shared_prompts: bool
    ) -> dict[Layout, str | None]:
        view, altered_view = self._build_views(has_shared_prompts)
        padded_layout = PaddedLayout(view)
        padded_ids = padded_layout.pad(view.token_ids, -1)
        alone = [self._get_logits_alone(row[row >= 0]) for row in padded_ids]
        token_indices = np.flatnonzero(view.kinds)
        padded_logits = torch.nn.utils.rnn.pad_sequence(alone, batch_first=True)
        expected = select_logits(view, padded_logits, token_indices)
        is_changed = (view.token_ids != altered_view.token_ids).ravel()
        is_altered_segment = np.logical_or.reduceat(is_changed, view.segments.starts)
        is_unaltered = ~view.expand_segments(is_altered_segment).ravel()[token_indices]

        def measure_errors(layout: Layout) -> _Errors:
            actual = self._get_logits(view, layout, token_indices)
            altered = self._get_logits(altered_view, layout, token_indices)
            return _Errors(
                _compute_relative_error(actual, expected),
                _compute_relative_error(altered[is_unaltered], actual[is_unaltered]),
            )

        def judge_errors(errors: _Errors, tolerances: _Errors) -> str | None:
            if not errors.isolation <= tolerances.isolation:
                return f"other sequences change a sequence's logits by {errors.isolation:.1e}"
            if not errors.agreement <= tolerances.agreement:
                return f"logits differ from those of each sequence alone by {errors.agreement:.1e}"
            return None

        noise = measure_errors("padded")
        max_noise = max(_MIN_PADDED_TOLERANCE, 32 * self.epsilon)
        failures: dict[Layout, str | None] = {
            "padded": judge_errors(noise, _Errors(max_noise, max_noise))
        }
        if failures["padded"]:
            noise = _Errors(0, 0)
        tolerances = _Errors(
            max(_MIN_TOLERANCE, _NOISE_MARGIN * max(noise.agreement, self.epsilon)),
            max(_MIN_TOLERANCE, _NOISE_MARGIN * noise.isolation),
        )
        for layout in layouts:
            try:
                failures[layout] = judge_errors(measure_errors(layout), tolerances)
            except Exception as error:  # models reject unsupported inputs with any exception type
                failures[layout] = describe_exception(error)
        return failures


def probe_model(model: Any, traits: ModelTraits, packed_layouts: Sequence[Layout]) -> ProbeResult:
    """Check `padded` and each of `packed_layouts`, leaving the model and the RNGs unchanged.

    An exception propagates if the model cannot run unpacked input, as with FlashAttention on CPU.
    """
    inner_model = find_transformers_model(model)
    config, embeddings = inner_model.config.get_text_config(), inner_model.get_input_embeddings()
    model, device = _strip_wrappers(model), next(embeddings.parameters()).device
    failures: dict[tuple[Layout, bool], str | None] = {}
    with _configure_for_probe(model, config, device), ExitStack() as hooks:
        narrow_traits = replace(traits, patterns=read_attention_patterns(config))
        probe = _Probe(model, narrow_traits, device, config)
        if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            probe.epsilon = torch.finfo(torch.float16).eps  # TF32 has the same mantissa
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_hook(probe.record_precision))
        if not probe.measure_direction():
            reason = "the model's logits do not depend on context, so a leak cannot be detected"
            failures = {(layout, s): reason for layout in packed_layouts for s in (False, True)}
            return ProbeResult(traits, failures | {("padded", False): None, ("padded", True): None})
        probe.measure_loss_convention()
        layouts_by_sharing = {False: packed_layouts}
        if probe.traits.is_causal:
            layouts_by_sharing[True] = [x for x in packed_layouts if x in SHARED_PROMPT_LAYOUTS]
        for has_shared_prompts, layouts in layouts_by_sharing.items():
            for layout, failure in probe.find_failures(layouts, has_shared_prompts).items():
                failures[layout, has_shared_prompts] = failure
    return ProbeResult(replace(probe.traits, patterns=traits.patterns), failures)

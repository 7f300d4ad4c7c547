"""Global batches in a seeded order, resumable with any world size and any batch size.

An epoch visits the shards in one seeded order and each shard's rows in another, so that only one
or two shards are in use at a time. That order depends on the seed and the epoch alone, and a
global batch is a slice of it. A position in training is therefore an epoch and a row offset.

One of several ranks reads only its own rows. What it must know about the others' rows, their
attention costs and their counts in the loss, comes from the row indexes of the shards.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from distpack.errors import DistpackError
from distpack.kernels.arithmetic import ceil_div
from distpack.kernels.hashing import derive_seed, permute_indices
from distpack.kernels.ragged import lengths_to_offsets
from distpack.loading.arguments import check_integer, check_type
from distpack.loading.dataset import PackedDataset
from distpack.loading.masking import get_mask_token_id
from distpack.loading.objectives import Canaries, Masking, Objective, resolve_objective
from distpack.loading.ports import PADDING_ROW_INDEX
from distpack.loading.ranks import assign_rows_to_ranks, detect_rank
from distpack.loading.view import GlobalBatch, TrainingView

_SEED_LIMIT = 2**62


def _identity(batch: Any) -> Any:
    return batch


class Loader:
    """Yields this rank's rows of each global batch, as a `TrainingView` or `collate`'s result.

    Every rank gets the same number of rows and steps; padding rows make up any difference. One
    loop over the loader is a pass of `epochs` epochs. It starts at `step` and runs to the end of
    the current pass, and looping again gives the next pass. `loader[step]` is any single step.

    Args:
        dataset: A `PackedDataset`, or the directory or URI of a finished output.
        global_batch_size: The number of rows in one optimizer step, over all ranks.
        split: `"train"` or `"validation"`. The default is the dataset's split, or `"train"`.
        rank: This process's data-parallel rank. The default comes from torch's process group or
            torchrun's `RANK`, and is 0 without either.
        world_size: The number of data-parallel ranks, with the same source for its default.
        loss_scale: A factor on the loss. If both `rank` and `world_size` are detected, the default
            is the world size, which cancels the gradient averaging of DDP and FSDP. Otherwise it
            is 1, and the losses of the ranks add up to the loss of the global batch.
        balance: Whether to equalize attention cost between ranks. If false, each rank gets a
            consecutive slice of the global batch.
        epochs: The number of epochs in one pass.
        seed: The seed of the row order and of masking.
        shuffle: Whether to shuffle the shards and their rows in each epoch.
        objective: Loss coefficients that override the defaults of the task.
        masking: Enables masked training.
        canaries: The validation rows and bounds for `check_canaries`.
        collate: A function applied to each view, usually a `Collator`.
        workers: The number of torch `DataLoader` processes that prepare batches.

    Raises:
        DistpackError: If an argument is out of range, or the output has no rows in `split`.
    """

    rank: int
    world_size: int

    def __init__(
        self,
        dataset: PackedDataset | str | os.PathLike[str],
        global_batch_size: int,
        *,
        split: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        loss_scale: float | None = None,
        balance: bool = True,
        epochs: int = 1,
        seed: int = 0,
        shuffle: bool = True,
        objective: Objective | None = None,
        masking: Masking | None = None,
        canaries: Canaries | None = None,
        collate: Callable[[TrainingView], Any] = _identity,
        workers: int = 0,
    ) -> None:
        self._batch_size = check_integer("global_batch_size", global_batch_size, 1)
        self._worker_count = check_integer("workers", workers, 0)
        self._seed = check_integer("seed", seed, 0)
        epochs = check_integer("epochs", epochs, 1)
        if seed >= _SEED_LIMIT:
            raise DistpackError(f"seed must be less than 2**62, got {seed}.")
        if loss_scale is not None and not 0 < loss_scale < np.inf:
            raise DistpackError(f"loss_scale must be positive and finite, got {loss_scale!r}.")
        self._detects_rank = rank is None and world_size is None
        self._loss_scale = loss_scale
        self._set_rank(rank, world_size)
        if not isinstance(dataset, PackedDataset):
            dataset = PackedDataset(dataset, split or "train")
        elif split not in (None, dataset.split):
            dataset = PackedDataset(dataset.location, split)
        self.dataset = dataset
        self._objective = resolve_objective(objective, dataset.task, masking)
        if masking:
            get_mask_token_id(masking, dataset)
        check_type("canaries", canaries, Canaries | None, "a distpack.Canaries")
        self._masking, self._canaries = masking, canaries or Canaries()
        self._shuffle, self._balance, self._collate = shuffle, balance, collate
        self.steps_per_epoch = ceil_div(len(dataset), self._batch_size)
        self._steps_per_pass = epochs * self.steps_per_epoch
        self.step = 0
        # After a change of batch size, the batches of one epoch start this many rows later.
        self._row_shift_by_epoch: dict[int, int] = {}

    def _set_rank(self, rank: int | None, world_size: int | None) -> None:
        if rank is None or world_size is None:
            detected_rank, detected_world_size = detect_rank()
            world_size = detected_world_size if world_size is None else world_size
            if rank is None:
                rank = detected_rank if world_size == detected_world_size else 0
        self.world_size = check_integer("world_size", world_size, 1)
        if not isinstance(rank, Integral) or not 0 <= rank < world_size:
            raise DistpackError(
                f"rank must be in [0, {world_size}) for world_size={world_size}, got {rank!r}."
            )
        self.rank = int(rank)

    def _refresh_rank(self) -> None:
        """Notice a process group that was initialized after the loader was created."""
        if self._detects_rank and self.world_size == 1:
            self._set_rank(None, None)

    def __len__(self) -> int:
        return self._steps_per_pass

    def _get_pass_end(self) -> int:
        return (self.step // self._steps_per_pass + 1) * self._steps_per_pass

    def _locate_step(self, step: int) -> tuple[int, int]:
        """Return the epoch of `step`, and the offset of its first row in that epoch's order."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        return epoch, step_in_epoch * self._batch_size + self._row_shift_by_epoch.get(epoch, 0)

    def _skip_empty_step(self, step: int) -> int:
        """Return `step`, or the next one if a row shift has left `step` without rows."""
        return step + (self._locate_step(step)[1] >= len(self.dataset))

    def _get_row_indices(self, epoch: int, row_offset: int) -> np.ndarray:
        offsets = np.arange(row_offset, min(row_offset + self._batch_size, len(self.dataset)))
        if not self._shuffle:
            return offsets
        row_counts = self.dataset.shard_row_counts
        shard_count = len(row_counts)
        shard_order = permute_indices(
            np.arange(shard_count), shard_count, derive_seed(self._seed, epoch)
        )
        visit_offsets, shard_offsets = (
            lengths_to_offsets(row_counts[shard_order]),
            lengths_to_offsets(row_counts),
        )
        visits, row_indices = np.searchsorted(visit_offsets, offsets, "right") - 1, []
        for visit in range(visits[0], visits[-1] + 1):
            shard_index = shard_order[visit]
            indices_in_shard = permute_indices(
                offsets[visits == visit] - visit_offsets[visit],
                int(row_counts[shard_index]),
                derive_seed(self._seed, epoch, shard_index),
            )
            row_indices.append(shard_offsets[shard_index] + indices_in_shard)
        return np.concatenate(row_indices)

    def _select_rank_rows(self, batch: GlobalBatch, costs: np.ndarray | None = None) -> np.ndarray:
        rows_per_rank = ceil_div(self._batch_size, self.world_size)
        if self._balance and self.world_size > 1 and rows_per_rank > 1:
            costs = batch.scan_rows() if costs is None else costs
            ranks = assign_rows_to_ranks(costs, self.world_size, rows_per_rank)
            row_indices = batch.row_indices[ranks == self.rank]
        else:
            row_indices = batch.row_indices[self.rank * rows_per_rank :][:rows_per_rank]
        return np.append(row_indices, np.full(rows_per_rank - len(row_indices), PADDING_ROW_INDEX))

    def _build_rank_view(self, batch: GlobalBatch) -> TrainingView:
        # The count of masked tokens depends on the tokens of the whole global batch.
        if self.world_size == 1 or self._masking or not self.dataset.has_row_indexes:
            return TrainingView(batch, self._select_rank_rows(batch))
        costs, *term_counts = self.dataset.read_row_counts(batch.row_indices)
        autoregressive_count, retention_count, branch_count = np.sum(term_counts, axis=1)
        batch.denominators = np.array([autoregressive_count, 0, retention_count, branch_count])
        row_indices = self._select_rank_rows(batch, costs)
        batch.fetched_rows = self.dataset.read_rows(row_indices[row_indices != PADDING_ROW_INDEX])
        return TrainingView(batch, row_indices)

    def __getitem__(self, step: int) -> Any:
        self._refresh_rank()
        step = range(self._get_pass_end())[step] if step < 0 else step
        epoch, row_offset = self._locate_step(step)
        if row_offset >= len(self.dataset):
            raise IndexError(f"step {step} has no rows since global_batch_size changed")
        batch = GlobalBatch(
            self.dataset,
            self._get_row_indices(epoch, row_offset),
            self._objective,
            self._masking,
            self._canaries,
            epoch=epoch,
            step=step,
            seed=self._seed,
            loss_scale=self._loss_scale or (self.world_size if self._detects_rank else 1),
        )
        return self._collate(self._build_rank_view(batch))

    def __iter__(self) -> Iterator[Any]:
        self._refresh_rank()
        pass_steps = range(self.step, self._get_pass_end())
        steps = (step for step in pass_steps if self._skip_empty_step(step) == step)
        batches: Any = map(self.__getitem__, steps)
        if self._worker_count:
            from torch.utils.data import DataLoader

            batches = DataLoader(
                self, None, sampler=steps, num_workers=self._worker_count, collate_fn=_identity
            )
        next_step = pass_steps.start
        for batch in batches:
            self.step = next_step = self._skip_empty_step(next_step + 1)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch yielded. It is the same on every rank.

        The position is `step` batches of `global_batch_size` rows. In the epoch in which the batch
        size changed, it may not be a whole number of batches, and is then given in batches of 1.
        """
        step, batch_size = self.step, self._batch_size
        epoch, row_offset = self._locate_step(step)
        if row_offset % batch_size:
            step, batch_size = epoch * len(self.dataset) + row_offset, 1
        return {
            "step": step,
            "dataset": self.dataset.fingerprint,
            "global_batch_size": batch_size,
            "seed": self._seed,
            "shuffle": self._shuffle,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the first row that `state` has not consumed.

        Args:
            state: A result of `state_dict()`, from any world size and global batch size.

        Raises:
            DistpackError: If `state` has another dataset, seed or shuffle setting, or is invalid.
        """
        current_state = self.state_dict()
        for name in ("dataset", "seed", "shuffle"):
            if state.get(name) != current_state[name]:
                raise DistpackError(
                    f"The state is of another {name} ({state.get(name)!r}, not "
                    f"{current_state[name]!r}), so rows would be repeated or skipped. Resume with "
                    f"the same {name}."
                )
        step = check_integer("The state's step", state.get("step"), 0)
        batch_size = check_integer(
            "The state's global_batch_size", state.get("global_batch_size"), 1
        )
        epoch, step_in_epoch = divmod(step, ceil_div(len(self.dataset), batch_size))
        step_in_epoch, row_shift = divmod(step_in_epoch * batch_size, self._batch_size)
        self.step = epoch * self.steps_per_epoch + step_in_epoch
        self._row_shift_by_epoch = {epoch: row_shift}

"""Measures rank balance, and the isolation and speed of each collator layout on a GPU.

python -m benchmarks.training balance OUT    # OUT is packed with --seq-len 32768
python -m benchmarks.training layouts OUT... # needs a GPU; text or preference outputs
"""

import argparse
import sys
import time
from itertools import islice
from statistics import mean
from types import SimpleNamespace
from typing import Any

import numpy as np

import distpack
from distpack.kernels.arithmetic import ceil_div

HIDDEN_SIZE = 4096  # of the cost model: a sequence of n tokens costs 6 · hidden · n + n²
# The layouts to time under each attention implementation.
LAYOUTS = {
    "flash_attention_3": ("cu_seqlens", "padded"),
    "flex_attention": ("positions", "flex"),
    "sdpa": ("positions", "mask", "padded"),
}


def report_balance(output: str, batch_count: int = 20) -> None:
    """Print the slowest rank's cost over the mean cost, averaged over full global batches."""
    dataset = distpack.PackedDataset(output)
    print(f"{len(dataset):,} rows of {dataset.seq_len:,} tokens")
    print("| Ranks | Rows per rank | Attention, before | after | Whole step, before | after |")
    for world_size, rows_per_rank in ((8, 2), (8, 4), (8, 8), (64, 4)):
        batch_size, ratios = world_size * rows_per_rank, {}
        for balance in (False, True):
            costs = []  # indexed by rank, step and cost model
            for rank in range(world_size):
                options = {"rank": rank, "world_size": world_size, "balance": balance}
                loader = distpack.Loader(dataset, batch_size, **options)
                views = islice(loader, min(batch_count, len(dataset) // batch_size))
                lengths = [view.roster_rows["length"] for view in views]
                costs.append([(n @ n, n @ n + 6 * HIDDEN_SIZE * n.sum()) for n in lengths])
            ratios[balance] = (np.max(costs, axis=0) / np.mean(costs, axis=0)).mean(axis=0)
        cells = [f"{ratios[balance][index]:.2f}" for index in (0, 1) for balance in (False, True)]
        print(f"| {world_size} | {rows_per_rank} | {' | '.join(cells)} |", flush=True)


def install_torch_flash_attention() -> None:
    """Serve transformers' FlashAttention path with the FlashAttention kernels built into torch."""
    import transformers.modeling_utils  # noqa: F401 (it looks for the real package on import)
    from torch.nn.attention.varlen import varlen_attn
    from torch.nn.functional import scaled_dot_product_attention

    def attend(q: Any, k: Any, v: Any, softmax_scale: Any = None, causal: bool = False) -> Any:
        inputs = (tensor.transpose(1, 2) for tensor in (q, k, v))
        options = {"is_causal": causal, "scale": softmax_scale}
        return scaled_dot_product_attention(*inputs, **options).transpose(1, 2)

    def attend_varlen(
        q: Any,
        k: Any,
        v: Any,
        cu_seqlens_q: Any,
        cu_seqlens_k: Any,
        max_seqlen_q: int,
        max_seqlen_k: int,
        softmax_scale: Any = None,
        causal: bool = False,
    ) -> Any:
        lengths = cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k)
        window = (-1, 0) if causal else (-1, -1)
        return varlen_attn(q, k, v, *lengths, scale=softmax_scale, window_size=window)

    sys.modules["flash_attn_interface"] = SimpleNamespace(  # type: ignore[assignment]
        flash_attn_func=attend,
        flash_attn_varlen_func=attend_varlen,
        flash_attn_with_kvcache=None,
        __spec__=None,
    )


def build_model(dataset: Any) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=ceil_div(len(dataset.non_special_token_mask), 128) * 128,
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=12,
        num_attention_heads=16,
        max_position_embeddings=dataset.seq_len,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def run_step(model: Any, collator: Any, view: Any) -> None:
    batch = collator(view).to("cuda")
    batch.pop("labels", None)
    distpack.loss(view, model(**batch).logits, reference_free=True).backward()


def measure_leak(model: Any, collator: Any, view: Any) -> float:
    """Return the largest change in other logits when each row's first sequence is replaced.

    In preference rows, the first answer of every record is replaced instead.
    """
    import torch

    from distpack.loading.losses import select_logits

    is_replaced = view.branch_ids == 0
    if not is_replaced.any():
        is_replaced = view.expand_sequences(view.roster_rows["start"] == 0, False)
    other_indices = np.flatnonzero((view.kinds > 0) & ~is_replaced)
    assert len(other_indices)
    logits = []
    for _ in range(2):
        with torch.no_grad():
            outputs = model(**collator(view).to("cuda"))
        logits.append(select_logits(view, outputs.logits, other_indices))
        view.token_ids[is_replaced] = 11
    return float((logits[0] - logits[1]).abs().max())


def report_layouts(output: str, batch_size: int = 2, step_count: int = 12) -> None:
    """Time collation, forward and backward passes. Each batch runs once untimed, to compile."""
    import torch

    dataset = distpack.PackedDataset(output)
    model, loader = build_model(dataset), distpack.Loader(dataset, batch_size)
    token_count = mean(int((loader[step].kinds > 0).sum()) for step in range(step_count))
    print(f"{output}: {dataset.task}, {batch_size} rows of {dataset.seq_len:,} tokens")
    print("| Implementation | Layout | Default | Leak | Tokens per second | Peak GiB |")
    for implementation, layouts in LAYOUTS.items():
        model.config._attn_implementation = implementation
        default_layout = distpack.Collator(model).get_layout(loader[0])
        for layout in layouts:
            if dataset.has_shared_prompts and layout in ("cu_seqlens", "positions"):
                continue
            collator = distpack.Collator(model, attention=layout)
            for _ in range(2):
                torch.cuda.reset_peak_memory_stats()
                start_time = time.perf_counter()
                for step in range(step_count):
                    run_step(model, collator, loader[step])
                torch.cuda.synchronize()
                seconds = (time.perf_counter() - start_time) / step_count
            peak_gib = torch.cuda.max_memory_allocated() / 2**30
            view = next(view for view in loader if len(view.roster_rows) > batch_size)
            loader.step = 0
            print(
                f"| `{implementation}` | `{layout}` | {'yes' if layout == default_layout else ''} "
                f"| {measure_leak(model, collator, view):g} | {token_count / seconds:,.0f} "
                f"| {peak_gib:.1f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=["balance", "layouts"])
    parser.add_argument("outputs", nargs="+", metavar="OUT", help="finished outputs")
    arguments = parser.parse_args()
    if arguments.benchmark == "layouts":
        import torch
        import transformers

        print(torch.cuda.get_device_name(), torch.__version__, transformers.__version__)
        install_torch_flash_attention()
    for output in arguments.outputs:
        (report_balance if arguments.benchmark == "balance" else report_layouts)(output)


if __name__ == "__main__":
    main()

"""Runs the programs of docs/trainers.md unchanged, and records their optimizer steps.

Usage, in a directory prepared by test_trainers.py: python -m loading.recipe_runner ranks|ray
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch.nn.utils import parameters_to_vector
from torch.optim.optimizer import register_optimizer_step_pre_hook

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a local directory of this name is loaded
PAGE = Path(__file__).parents[2] / "docs/trainers.md"
TRAINER_RECIPES = ["Trainer", "Trainer with load_dataset", "SFTTrainer", "DPO with PackedTrainer"]
INTERRUPTED_STEP = 2


class Interruption(Exception):
    pass


def run_recipe(heading):
    section = PAGE.read_text("utf-8").split(f"\n## {heading}\n")[1]
    scope = {"__name__": "__main__"}
    exec(re.search(r"```python\n(.*?)```", section, re.S)[1], scope)
    return scope


def record_steps(path, interrupted_step=None):
    """Save the weights and the gradient of each optimizer step, on rank 0."""
    steps = []

    def record_step(optimizer, *_):
        if len(steps) == interrupted_step:
            raise Interruption
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        parameters.sort(key=lambda parameter: parameter.ndim)  # Trainer groups them by decay
        gradient = parameters_to_vector(parameter.grad for parameter in parameters)
        steps.append((parameters_to_vector(parameters).detach(), gradient))
        if torch.distributed.get_rank() == 0:
            torch.save(steps, path)

    return register_optimizer_step_pre_hook(record_step)


def use_file_store(directory):
    """Rendezvous through a file, because torch's TCP store listens on every interface."""
    initialize = torch.distributed.init_process_group

    def initialize_once(*_, **__):
        if not torch.distributed.is_initialized():
            rank = int(os.environ["RANK"])
            initialize("gloo", f"file://{directory}/store", rank=rank, world_size=2)

    torch.distributed.init_process_group = initialize_once


def disable_gradient_clipping():
    """Clipping would hide a gradient that is wrong by a constant factor."""
    from transformers import Trainer

    train = Trainer.train

    def train_without_clipping(self):
        self.args.max_grad_norm = 0
        return train(self)

    Trainer.train = train_without_clipping


def measure_wrapped_models():
    """Return the layout and gradient of a preference step, with the model in DDP and in FSDP2."""
    from support.models import build_tiny_model
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    import distpack

    results = {}
    for wrapper in ("ddp", "fsdp", "explicit ranks"):
        model, options, factor = build_tiny_model("Gemma 3").train(), {}, 1
        if wrapper == "fsdp":
            for module in (*model.model.layers, model):
                fully_shard(module)
        else:
            model = torch.nn.parallel.DistributedDataParallel(model)
        if wrapper == "explicit ranks":
            options, factor = {"rank": torch.distributed.get_rank(), "world_size": 2}, 2
        collator = distpack.Collator(model)
        parameters = list(model.parameters())
        assert all(isinstance(p, DTensor) == (wrapper == "fsdp") for p in parameters)
        view = distpack.Loader("out/preference", 3, shuffle=False, **options)[0]
        for micro_batch in view.split(1):
            logits = model(**collator(micro_batch)).logits
            (factor * distpack.loss(micro_batch, logits, reference_free=True)).backward()
        gradients = [p.grad.full_tensor() if wrapper == "fsdp" else p.grad for p in parameters]
        results[wrapper] = collator.get_layout(view), parameters_to_vector(gradients)
    return results


def evaluate_packed_trainer():
    """Return `eval_loss` on 25 rows, of which Accelerate repeats 5 to fill the last batch."""
    from support.models import build_tiny_model
    from transformers import TrainingArguments

    import distpack

    arguments = TrainingArguments("out/evaluation", per_device_eval_batch_size=3)
    trainer = distpack.PackedTrainer(build_tiny_model("Gemma 3"), arguments)
    return trainer.evaluate(distpack.PackedDataset("out/text"))["eval_loss"]


def run_on_ranks():
    use_file_store(Path.cwd())
    torch.distributed.init_process_group()
    destroy_process_group = torch.distributed.destroy_process_group
    torch.distributed.destroy_process_group = lambda: None  # the recipes share one group
    disable_gradient_clipping()
    torch.save(measure_wrapped_models(), f"wrapped{os.environ['RANK']}.pt")
    for name, step in (("interrupted", INTERRUPTED_STEP), ("resumed", None), ("finished", None)):
        with record_steps(f"{name}.pt", step), suppress(Interruption):
            run_recipe("torchrun with resume")
        torch.distributed.barrier()
    for heading in TRAINER_RECIPES:
        with record_steps(f"{heading}.pt"):
            run_recipe(heading)
    torch.save(evaluate_packed_trainer(), f"evaluation{os.environ['RANK']}.pt")
    destroy_process_group()


def run_on_ray():
    import ray
    from ray.train.torch import TorchTrainer

    directory, initialize_trainer = Path.cwd(), TorchTrainer.__init__

    def train_and_record(train_function, config):
        os.chdir(directory)
        with record_steps(directory / "Ray Train.pt"):
            train_function(config)

    def initialize_recording_trainer(self, train_function, **options):
        initialize_trainer(self, lambda config: train_and_record(train_function, config), **options)

    TorchTrainer.__init__ = initialize_recording_trainer
    # As in `use_file_store`, avoid the TCP store. This function is sent to each worker.
    backend_module = sys.modules["ray.train.torch.config"]
    set_up_group = backend_module._setup_torch_process_group

    def set_up_group_with_file_store(**options):
        set_up_group(**{**options, "init_method": f"file://{directory}/ray-store"})

    backend_module._setup_torch_process_group = set_up_group_with_file_store
    ray.init(num_cpus=2, include_dashboard=False)
    scope = run_recipe("Ray Data")
    stored_rows = [
        {k: list(map(int, v)) for k, v in row.items()} for row in scope["dataset"].take_all()
    ]
    torch.save((stored_rows, scope["losses"]), "Ray Data.pt")
    run_recipe("Ray Train")
    ray.shutdown()


if __name__ == "__main__":
    {"ranks": run_on_ranks, "ray": run_on_ray}[sys.argv[1]]()

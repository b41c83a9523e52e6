"""`fastnlp-ds train`: an ordinary fastNLP script, with a run file's options in place of its constants."""

from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from fastNLP import TorchGradClipCallback, TorchWarmupCallback, Trainer
from torch import nn
from torch.utils.data import DataLoader

import fastnlp_ds
from fastnlp_ds import messages
from fastnlp_ds.callbacks import PreemptionCallback, ThroughputCallback
from fastnlp_ds.checkpoint import claims
from fastnlp_ds.commands.train.callbacks import SMALLER_IS_BETTER, KeepBest, KeepNewest
from fastnlp_ds.commands.train.data import Data, load, open_task
from fastnlp_ds.commands.train.output import Output
from fastnlp_ds.commands.train.ranks import Ranks
from fastnlp_ds.commands.train.run_file import Run
from fastnlp_ds.commands.train.tasks.task import Task
from fastnlp_ds.distributed import collectives

_MOST_ROWS_TO_EVALUATE = 32  # on a rank at a time
_POINTS_OF_A_CURVE = 20  # at least


def train(run: Run) -> None:
    """Start the run, or resume it, or report it if it has finished. All that can be checked is, before weights load."""
    ranks = Ranks(run)
    task, sources = open_task(run)
    data = load(task, sources)
    output = Output(task.run, sources, task.base.whole)
    if (metrics := output.metrics()) is not None:
        messages.info("This run has finished already.")
        _report(output, metrics)
        return
    ranks.join()
    with claims.OWN.held():
        checkpoint = collectives.share(collectives.on_rank_zero(output.begin))
        model = _model(task, ranks)
        best = KeepBest(task, output)
        trainer = _trainer(task, data, model, ranks, output, best)
        trainer.run(resume_from=checkpoint, num_eval_sanity_batch=0)
        if not len(data.evaluate):
            best.save(trainer, {})
        if best.metrics is None:
            raise ValueError(f"No evaluation gave a finite {task.run.metric}. Lower learning_rate, in another output.")
        collectives.on_rank_zero(output.finish)
    messages.info("The run has finished, so its checkpoints are deleted.")
    _report(output, best.metrics)


def _model(task: Task, ranks: Ranks) -> nn.Module:
    base = task.base
    outline = base.without_weights()
    is_sharded = ranks.must_shard(base, outline.num_parameters())
    torch.manual_seed(task.run.seed)
    with fastnlp_ds.sharded_init(ranks.device, ranks.options) if is_sharded else nullcontext():
        return task.model(base.network(*ranks.dtypes_for(base), base.heads_of(outline)))


def _trainer(task: Task, data: Data, model: nn.Module, ranks: Ranks, output: Output, best: KeepBest) -> Any:
    run = task.run
    total = data.steps.total
    callbacks = [
        TorchWarmupCallback(run.warmup if run.warmup < 1 else run.warmup / max(total, 2), "linear"),
        *([TorchGradClipCallback(run.max_grad_norm)] if run.max_grad_norm else []),
        best,
        KeepNewest(output.checkpoints, run.save_every),
        PreemptionCallback(),
        ThroughputCallback(
            min(max(total // _POINTS_OF_A_CURVE, 1), 50),
            jsonl=output.log,
            tensorboard=output.tensorboard if find_spec("tensorboard") else None,
        ),
    ]
    evaluation = {}
    if len(data.evaluate):
        every = run.evaluate_every or data.steps.per_pass

        def is_due(trainer: Any) -> bool:
            return bool(trainer.global_forward_batches % every == 0 or trainer.global_forward_batches == total)

        size = min(run.batch_size, _MOST_ROWS_TO_EVALUATE)
        evaluation = {
            "evaluate_dataloaders": DataLoader(data.evaluate, size, collate_fn=task.collate),
            "evaluate_every": is_due if run.steps or run.evaluate_every else -1,
            "metrics": {"dev": task.metric()},
            "monitor": f"{run.metric}#dev",
            "larger_better": run.metric not in SMALLER_IS_BETTER,
        }
    return Trainer(
        model,
        DataLoader(data.train, batch_sampler=data.steps, collate_fn=task.collate),
        _optimizer(run, model),
        driver="torch",
        device=ranks.device,
        deepspeed_kwargs=ranks.options,
        n_epochs=run.epochs or 1,
        callbacks=callbacks,
        **evaluation,
    )


def _optimizer(run: Run, model: nn.Module) -> torch.optim.Optimizer:
    """Biases and the scales of norms do not decay."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [each for each in trained if each.ndim > 1], "weight_decay": run.weight_decay},
        {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0.0},
    ]
    kinds: dict[str, Any] = {"adamw": torch.optim.AdamW, "adafactor": torch.optim.Adafactor, "sgd": torch.optim.SGD}
    optimizer: torch.optim.Optimizer = kinds[run.optimizer](
        [each for each in groups if each["params"]], run.learning_rate
    )
    return optimizer


def _report(output: Output, metrics: dict[str, Any]) -> None:
    scores = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items() if name != "step")
    lines = {"Model:": f"{output.folder}, from step {metrics['step']}"}
    messages.table(lines | {"Scores:": scores} if scores else lines)

"""Sequence and tensor parallelism for one model: what is refused, what is split, and a trial of the result."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fastnlp_ds import messages, overrides
from fastnlp_ds.config.options import Options
from fastnlp_ds.distributed import collectives
from fastnlp_ds.hf import tensor_plan
from fastnlp_ds.hf.models import reads_one_text, transformers_models
from fastnlp_ds.hf.trial import attempt, few_tokens, leaving_no_trace
from fastnlp_ds.nn.spread import SpreadLayer
from fastnlp_ds.parallel import sequence, tensor
from fastnlp_ds.training.forward_pass import forward_pass
from fastnlp_ds.training.setup import activation_checkpointing
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers

if TYPE_CHECKING:
    from fastnlp_ds.training.runtime import Runtime

_TRIAL_TOKENS = 17  # which no number of ranks divides


@dataclass(frozen=True)
class Split:
    """How `size` ranks share the work on one batch: by the `plan` of its weights, or the sequences of its `stacks`."""

    size: int = 1
    plan: tensor_plan.Plan = field(default_factory=dict)
    stacks: list[sequence.Stack] = field(default_factory=list)

    @classmethod
    def of(cls, model: nn.Module, optimizer: Optimizers | None, options: Options) -> "Split":
        """What the options ask for. Raises if the model or the optimizer cannot have it."""
        if (size := options.ranks_per_batch) == 1:
            return cls()
        if spread := [path or "the model" for path, module in model.named_modules() if isinstance(module, SpreadLayer)]:
            raise ValueError(
                f"{messages.some(spread)} is a MoE or a ShardedEmbedding, which spreads itself over the ranks. Leave "
                f"sequence_parallel and tensor_parallel out."
            )
        if options.sequence_parallel > 1:
            return cls(size, stacks=sequence.stacks_of(model, size))
        plan = tensor_plan.plan_for(model, size)
        tensor.check_optimizers(model, tensor_plan.dims_of(plan), optimizer, "tensor_parallel")
        return cls(size, plan=plan)

    @property
    def name(self) -> str:
        """The option that asks for it."""
        return f"{'tensor' if self.plan else 'sequence'}_parallel={self.size}"

    def tile(self, recomputed: list[nn.Module], device: torch.device) -> None:
        """Under sequence parallelism, have the layers that are recomputed run their MLP in tiles."""
        for layer in (layer for stack in self.stacks for layer in stack.layers):
            if layer in recomputed or getattr(layer, "gradient_checkpointing", False):
                activation_checkpointing.tile_mlp(layer, device)

    def check_by_trial(self, runtime: "Runtime") -> None:
        """Raise unless each model gives the same states for a few tokens, split and whole. Collective."""
        planned = (m for m in transformers_models(runtime.model) if not self.plan.keys().isdisjoint(m.modules()))
        stacks = {stack.model: stack for stack in self.stacks}
        for model in (*stacks, *planned):
            if not reads_one_text(model):
                continue
            problem = _difference(runtime, model)
            if not problem and model in stacks and not sequence.has_split_each_layer(stacks[model]):
                problem = "not all its layers use Transformers' attention interface"
            if problem := next(filter(None, collectives.gather(problem)), None):
                instead = sequence.INSTEAD if self.stacks else tensor_plan.INSTEAD
                raise ValueError(f"{type(model).__name__} cannot run with {self.name}: {problem}. {instead}")


def _difference(runtime: "Runtime", model: Any) -> str | None:
    ids = few_tokens(model, _TRIAL_TOKENS, runtime.device)

    def states(_: Any) -> torch.Tensor | str:
        return attempt(lambda: model.base_model(input_ids=ids, use_cache=False)[0])

    with overrides.evaluation_mode(model), leaving_no_trace(runtime.device):
        with runtime.access.user_code(runtime):
            expected = runtime.precision.applied(states, runtime.device)(None)
        found = forward_pass(runtime, states, None)
    if isinstance(expected, str):
        return f"a trial on input_ids alone fails, so nothing shows that it would be right ({expected})"
    if isinstance(found, str):
        return f"a trial on a few tokens fails ({found})"
    share = 0.1 if runtime.precision.is_coarse(runtime.device) else 1e-3
    error = (found.float() - expected.float()).norm(dim=-1) if found.shape == expected.shape else None
    if error is None or (error > share * expected.float().norm(dim=-1)).any():
        return "a trial on a few tokens gives other results than the whole model"
    return None

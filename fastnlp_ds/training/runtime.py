"""Everything that a driver runs with: the engine, the spread layers, the precision and the step."""

import functools
import gc
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.config.presets import Config
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed import collectives
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.hf import quantized, tensor_plan
from fastnlp_ds.hf.experts import stacked_weights
from fastnlp_ds.nn.spread import SpreadLayer
from fastnlp_ds.parallel import tensor
from fastnlp_ds.parallel.batch_group import BatchGroup
from fastnlp_ds.parallel.layers import SpreadLayers
from fastnlp_ds.training import partial_copies, torch_patches
from fastnlp_ds.training.chunks.cutter import Cutter
from fastnlp_ds.training.freezing import Freezing
from fastnlp_ds.training.full_tensors.sources import runtime_of
from fastnlp_ds.training.full_tensors.user_code import Access, aliases_of
from fastnlp_ds.training.optimizers import methods, state
from fastnlp_ds.training.padding.unpadding import Unpadding
from fastnlp_ds.training.precision import Precision
from fastnlp_ds.training.rows.budget import Budget
from fastnlp_ds.training.setup.splitting import Split
from fastnlp_ds.training.step import Step
from fastnlp_ds.training.trial.runs import Trial
from fastnlp_ds.zero import build, copies, packed
from fastnlp_ds.zero.engine import Zero
from fastnlp_ds.zero.forward import Call
from fastnlp_ds.zero.layout import Layout
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers
from fastnlp_ds.zero.sharding import Sharding
from fastnlp_ds.zero.stages import stage_of
from fastnlp_ds.zero.state import EngineState
from fastnlp_ds.zero.views.model_views import ModelViews

_ENGINE_METHODS = ("backward", "save_checkpoint", "load_checkpoint", "save_16bit_model")


class Runtime:
    """A model in an engine. Without an optimizer it has no `step`. Use `build` or `adopt` to make one."""

    def __init__(
        self, zero: Zero, layers: SpreadLayers, views: ModelViews, config: Config, job: Job, split: Split
    ) -> None:
        self.zero = zero  # another takes its place when more parameters are to be trained
        self.layers = layers
        self.views = views
        self.config = config
        self.split = split
        self.model = zero.model
        self.optimizer = zero.optimizers

        self.job = job
        self.mesh = job.mesh
        self.device = job.device
        self.accelerator = job.accelerator
        self.supervisor = job.supervisor
        self.group = BatchGroup(job, split.size)
        self.access = Access.of(job)
        self.calls = self.access.calls

        self.precision = Precision(self.engine.get_data_types()[0], Precision.of(config).autocast)
        self.precision.of_layers = quantized.compute_dtypes(self.model)
        self.trial: Trial | None = None  # while the code that is running is a trial's
        self.budget = Budget(self)
        self.cutter = Cutter(self)
        self.unpadding = Unpadding(self)
        self.step = Step(self) if zero.inner else None
        self._on_release = [self.precision.mark_buffers(self.model), *partial_copies.guard_experts(self.model, layers)]
        self._on_release += state.show_whole(self)
        self._unguard_optimizers = methods.take_over(self)
        self.freezing = Freezing(self)
        self.released = False
        self.fault: str | None = None  # why the model can no longer be trained or saved
        self.stop_tokens: dict[int, None] = {}  # with which the answers of the training data end, in order
        self._reached: set[torch.Tensor] = set()
        self._drivers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._show_to_user()
        torch_patches.install()
        self.calls.register(self)

    def _show_to_user(self) -> None:
        self.views.bind(self.zero)
        self.access.add(self)
        copies.install(self.model, partial_copies.leave_out_ours)
        for name in _ENGINE_METHODS:  # which a callback may call
            method = getattr(self.engine, name)
            vars(self.engine)[name] = functools.partial(self.access.call_paused, f"engine.{name}", method)
        if self.sliced_by:
            refuse = functools.partial(_refuse_engines_files, self.sliced_by)
            vars(self.engine).update(dict.fromkeys(_ENGINE_METHODS[1:], refuse))

    @property
    def sliced_by(self) -> str:
        """The option that leaves each rank only a slice of some weights, if one does."""
        return "tensor_parallel" if self.split.plan else "expert_parallel" if self.layers.stacked else ""

    @property
    def engine(self) -> Any:
        """DeepSpeed's engine."""
        return self.zero.engine

    @property
    def sharding(self) -> Sharding:
        """How the engine's stage shards the tensors."""
        return self.zero.sharding

    @property
    def state(self) -> EngineState:
        """The engine's weights and optimizer state."""
        return self.zero.state

    def require_step(self) -> Step:
        """The step. Raises if there is no optimizer."""
        if self.step is None:
            raise RuntimeError("This driver was set up without an optimizer. Call set_optimizers before setup.")
        return self.step

    def layout(self, parameter: nn.Parameter) -> Layout:
        """Where a parameter's weight, gradient and optimizer state lie."""
        return self.zero.layout(parameter)

    @property
    def reached(self) -> set[torch.Tensor]:
        """The parameters that in PyTorch would have a `.grad` between steps."""
        return self.step.gradients.present if self.step else self._reached

    @property
    def has_gradients(self) -> bool:
        """Whether gradients are waiting for a step."""
        return self.step is not None and self.step.pending

    @property
    def is_updating(self) -> bool:
        """Whether an optimizer step is under way, or was interrupted."""
        return self.step is not None and self.step.updating

    @classmethod
    def build(
        cls,
        model: nn.Module,
        optimizer: Optimizers | None,
        config: Config,
        job: Job,
        split: Split,
        expert_parallel: int | None,
    ) -> "Runtime":
        """Spread the model's layers, and put it into a new engine. Collective."""
        precision = Precision.of(config)
        undo = packed.take_over(model, job.device)
        packed.replace_forwards(model, shards_weights=stage_of(config).sharding.shards_weights)
        spread = {p for layer in model.modules() if isinstance(layer, SpreadLayer) for p in layer.parameters()}
        spread.update(tensor_plan.dims_of(split.plan), stacked_weights(model) if (expert_parallel or 1) > 1 else ())
        views = ModelViews.take_from(model, job.device, spread)
        aliases = aliases_of(model.parameters(), job.device)
        layers = SpreadLayers(model, optimizer, stage_of(config), precision.dtype, job, expert_parallel)
        if "buffer_dtype" not in config.get("data_types", {}):
            precision.cast_buffers(model)
        for buffer in model.buffers():  # the engine only broadcasts parameters
            buffer.data = collectives.from_rank_zero(buffer.data, job.device)
        slices = tensor.slices_for(split.plan, BatchGroup(job, split.size)) | layers.slices
        start = build.prepare_model(model, optimizer, config, job, slices, views)
        zero = build.build(model, optimizer, config, job, layers.order, start)
        runtime = cls(zero, layers, views, config, job, split)
        runtime.on_release(undo)
        runtime.access.follow_aliases(aliases, runtime)
        return runtime

    @classmethod
    def adopt(cls, given: Any, job: Job) -> "Runtime":
        """Take over an engine that the user initialised."""
        zero, config = build.adopt(given, job)
        layers = SpreadLayers(nn.Module(), None, zero.stage, torch.float32, job)
        return cls(zero, layers, ModelViews(), config, job, Split())

    @staticmethod
    def holding(model: nn.Module) -> list["Runtime"]:
        """The runtimes that hold any of the model's parameters."""
        return list(filter(None, dict.fromkeys(map(runtime_of, model.parameters()))))

    def rebuild(self, enrolled: set[nn.Parameter]) -> None:
        """Move into an engine that also trains the newly trainable parameters, and `enrolled`. Collective."""
        with self.require_step().changing_engines():
            start = build.take_apart(self.zero, enrolled)
            self.zero = build.build(self.model, self.optimizer, self.config, self.job, self.layers.order, start)
        self._show_to_user()
        gc.collect()  # the old engine's tensors

    def configure(self, config: Config) -> None:
        """Apply the keys that a Trainer can still change once the engine exists."""
        self.config = config
        self.zero.set_batch(config)

    @property
    def runs_alone(self) -> bool:
        """Whether a pass now needs no other rank."""
        return self.zero.sharding.is_whole and not self.layers and self.group.size == 1

    def prepared(self, call: Call) -> Call:
        """`call`, made to run in this precision, and together with the ranks that share its batch."""
        applied = self.precision.applied(call, self.job.device)
        if self.split.plan and collectives.alone():
            raise RuntimeError("With tensor_parallel no rank can run the model alone. Run it on every rank.")
        if self.group.size == 1 or collectives.alone():
            return applied

        def together(batch: Any) -> Any:
            with self.group.in_pass(batch):
                return applied(batch)

        return together

    def share_batch(self, batch: Any, *, in_step: bool) -> Any:
        """The batch of this rank's group, as its leader has collated it. `in_step` says that all ranks are here."""
        if self.group.size == 1 or collectives.alone() or self.access.in_user_code or self.trial:
            return batch
        with self.access.paused("the fetching of a batch" if in_step else None):
            return self.group.share(batch)

    def note_fault(self, reason: str) -> None:
        """Refuse all further passes and saves, for this reason."""
        self.fault = reason

    def check_health(self) -> None:
        """Raise if there has been such a fault."""
        if self.fault:
            raise RuntimeError(self.fault)

    def check_edits(self) -> None:
        """Raise unless the ranks hold the same model. Collective."""
        self.check_health()
        if collectives.maximum([bool(self.state.edited())]) == [1]:
            self.state.check_edits()
        self.views.check()

    def trained_groups(self) -> list[list[nn.Parameter]]:
        """For each of the optimizer's groups, the model's parameters that it steps."""
        groups = self.optimizer.param_groups if self.optimizer else []
        return [[p for p in group["params"] if self.sharding.trains_any([p])] for group in groups]

    def on_release(self, undo: Iterable[Callable[[], Any]]) -> None:
        """Call these functions when the model is given back."""
        self._on_release += undo

    def release(self, *, keep_optimizer_state: bool) -> None:
        """Give back an ordinary model on the CPU with its fp32 weights, and an ordinary optimizer. Collective."""
        self._reached = self.reached
        self.step = None
        self.zero.destroy(keep_optimizer_state=keep_optimizer_state)
        Precision(torch.float32).cast_buffers(self.model.to(CPU))
        self.layers.release(keep_optimizer_state=keep_optimizer_state)
        self.views.restore(self.optimizer or (), self.device)
        for module in self.model.modules():
            overrides.remove_forwards(vars(module))
        for callback in (*self._on_release, *self._unguard_optimizers):
            callback()
        self.released = True

    def belong_to(self, driver: Any) -> None:
        """Free the engine by itself once this driver, and any other that was named, has gone."""
        if driver not in self._drivers:
            self._drivers.add(driver)
            weakref.finalize(driver, _on_driver_gone, weakref.ref(self), os.getpid()).atexit = False

    def retire(self) -> None:
        """Keep only the weights, and the optimizer's state for as long as the user keeps that. No rank takes part."""
        reached = self.reached
        with torch._C.DisableTorchFunction():
            if not self.released and self.zero.retire():
                self._reached = reached
                self.step = None
                while self._unguard_optimizers:
                    self._unguard_optimizers.pop()()
                if self.optimizer:
                    self.optimizer.hold_weakly()


def _refuse_engines_files(option: str, /, *_: Any, **__: Any) -> None:
    raise RuntimeError(f"With {option}, DeepSpeed's own files would hold slices. Use trainer.save_checkpoint.")


def _on_driver_gone(reference: "weakref.ref[Runtime]", pid: int) -> None:
    if (runtime := reference()) and os.getpid() == pid and not list(runtime._drivers):
        runtime.retire()

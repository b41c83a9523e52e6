"""A DeepSpeed engine behind an interface that is the same at every stage: forward, backward, update, and its end."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from fastnlp_ds import overrides
from fastnlp_ds.config.presets import Config
from fastnlp_ds.devices.accelerator import CPU
from fastnlp_ds.distributed.job import Job
from fastnlp_ds.tensors import map_tensors, moved, on_raw, raw
from fastnlp_ds.zero import attributes, retirement
from fastnlp_ds.zero.forward import Call, call_through, user_model
from fastnlp_ds.zero.layout import Layout, layout_of
from fastnlp_ds.zero.optimizer import whole_states
from fastnlp_ds.zero.optimizer.inner_optimizer import InnerOptimizer, Update
from fastnlp_ds.zero.optimizer.state_view import own_state, showing_own_state, views_of
from fastnlp_ds.zero.patches import autograd_grad, grown_scale
from fastnlp_ds.zero.patches.gradient_order import Gate
from fastnlp_ds.zero.patches.speed import second_norm, throughput_timer, unfused_step
from fastnlp_ds.zero.patches.stage3.unchecked_paths import Lockstep
from fastnlp_ds.zero.stage3.sharding import ParameterSharding
from fastnlp_ds.zero.stages import STAGES
from fastnlp_ds.zero.state import EngineState

_METHODS_ON_SHARDS = (  # of an engine, which a script may call
    *("save_checkpoint", "load_checkpoint", "save_16bit_model", "module_state_dict", "load_module_state_dict"),
    *("_zero3_consolidated_16bit_state_dict", "offload_states", "reload_states", "empty_partition_cache", "destroy"),
)
_LOSS_SCALE_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Zero:
    """An engine, with the objects that read and steer it. Without an optimizer it has no `inner` and no `reducer`.

    :param own_scaler: the loss scaler for fp16 autocast. The engine does not know of it, and so does not unscale.
    :param on_destroy: functions that clean up after it.
    :param adopted: whether the user initialised the engine.
    """

    def __init__(
        self,
        engine: Any,
        inner: InnerOptimizer | None,
        job: Job,
        *,
        gate: Gate | None = None,
        own_scaler: Any = None,
        on_destroy: Sequence[Callable[[], None]] = (),
        adopted: bool = False,
    ) -> None:
        self.engine = engine
        self.inner = inner
        self.own_scaler = own_scaler
        self.on_destroy = on_destroy
        self.adopted = adopted
        self.is_retired = False
        self._module = engine.module  # the user's model, or fastNLP's wrapper around it
        self.model = user_model(engine)
        self.device: torch.device = engine.device
        self.optimizers = inner.user if inner else None
        self.stage = STAGES[engine.zero_optimization_stage()]
        sharding = self.sharding = self.stage.sharding(engine)
        for parameter in sharding.parameters:
            self.layout(parameter).attach()
        self.state = EngineState(self)
        self.lockstep = None
        if isinstance(sharding, ParameterSharding) and job.mesh.size > 1:
            self.lockstep = Lockstep(sharding.zero, sharding.hooks, engine.module, job)
            sharding.gathering.announce = self.lockstep.note_gathering
        self.reducer = self.stage.reducer(sharding, self.model, gate) if inner else None
        held = inner.user.by_parameter() if inner else {}
        self.unstepped = [] if adopted else [p for p in self.model.parameters() if p not in held]  # in no optimizer
        self._is_differentiating = False
        autograd_grad.mute_backward_hooks(engine, lambda: self._is_differentiating)
        self._step: Any = engine.step  # DeepSpeed's own. `Step` puts its `run` in that place
        for name in _METHODS_ON_SHARDS:
            vars(engine)[name] = on_raw(getattr(engine, name))
        if inner and sharding.zero is not inner:
            sharding.zero.zero_grad = on_raw(sharding.zero.zero_grad)
            if sharding.replicated:
                unfused_step.step_all_at_once(sharding.zero, inner)
            else:
                second_norm.use_known_norm(sharding.zero, inner)
                grown_scale.update_scale_last(sharding.zero)
        throughput_timer.switch_off_unless_wanted(engine)
        if inner:
            inner.bind(sharding)
            engine._config.gradient_clipping = sharding.zero.clip_grad = 0.0  # `Gradients` does all the clipping

    def layout(self, parameter: nn.Parameter) -> Layout:
        """Where a parameter's weight, gradient and optimizer state lie in this engine."""
        layout = layout_of(parameter)
        if layout.zero is not self or not layout.is_trained:  # a frozen one may have been resized
            layout.bind(self)
        return layout

    def set_batch(self, config: Config) -> None:
        """Follow the accumulation and the global batch, which a Trainer can change once the engine exists."""
        self.engine._config.gradient_accumulation_steps = config["gradient_accumulation_steps"]
        self.engine._config.train_batch_size = config["train_batch_size"]

    def note_held(self, held: Container[nn.Parameter]) -> None:
        """Note which parameters the optimizers hold, after a group was added."""
        self.unstepped = [parameter for parameter in self.unstepped if parameter not in held]

    def without_unstepped(self) -> AbstractContextManager[None]:
        """A block in which the parameters that no optimizer steps are frozen. They would pile up gradients."""
        return attributes.requiring_grad(dict.fromkeys(self.unstepped, False))

    def forward(self, call: Call, batch: Any) -> Any:
        """Run `call(batch)` under the engine's hooks, which at stage 3 gather each module's weights."""
        with self.without_unstepped(), self.sharding.running("forward"):
            outputs = call_through(self.engine, call, batch)
        if self.lockstep:
            self.lockstep.end_of_forward()
        return outputs

    def backward(self, loss: torch.Tensor, *, retain_graph: bool = False) -> None:
        """Add a loss's gradients to those since the last step. At stages 2 and 3 they are averaged on the way."""
        assert self.reducer is not None
        with self.without_unstepped():
            self.reducer.backward(loss, self.loss_scale, retain_graph=retain_graph)

    @on_raw
    def update(self, update: Update, lr_kwargs: Any = None) -> bool:
        """Take DeepSpeed's step, and return False if that was skipped for an overflow.

        It unscales the gradients, puts them on the fp32 masters, and calls `InnerOptimizer.step`. That calls `step()`
        on the user's optimizers, while each parameter's `.data` and `.grad` are this rank's piece of those.
        """
        assert self.inner is not None
        try:
            with ExitStack() as stack:
                stack.enter_context(showing_own_state(self.inner.spread))
                stack.enter_context(self.inner.stepping(update))
                stack.enter_context(overrides.attribute(self.engine, "enable_backward_allreduce", False))
                if not update.advances_schedule:
                    stack.enter_context(overrides.attribute(self.engine, "lr_scheduler", None))
                self._step(lr_kwargs)
        finally:
            self.engine._running_engine_step = False
        applied = bool(self.engine.was_step_applied())
        if self.own_scaler:
            self.own_scaler.update_scale(not applied)
        return applied

    @contextmanager
    def on_trial(self, kept: Container[nn.Module]) -> Iterator[None]:
        """A block for passes that the engine does not see. Backward may only go through the `kept` modules."""
        with ExitStack() as stack:
            stack.enter_context(self.without_unstepped())
            if self.lockstep:
                stack.enter_context(self.lockstep.evaluating())
            if isinstance(self.sharding, ParameterSharding):
                stack.enter_context(self.sharding.gathering.on_trial(kept))
            yield

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Surround torch.autograd.grad on the outputs of a forward pass."""
        with overrides.attribute(self, "_is_differentiating", True), self.sharding.running("backward", again=True):
            yield

    @property
    def _scaler(self) -> Any:
        zero = self.sharding.zero
        return self.own_scaler or getattr(zero, "loss_scaler", None) or getattr(zero, "loss_scale_config", None)

    @property
    def scales_loss(self) -> bool:
        """Whether gradients are computed in fp16, where skipped steps are the usual way to find the loss scale."""
        return bool(self.own_scaler or self.engine.fp16_enabled())

    @property
    def loss_scale(self) -> float:
        """The factor by which fp16 training multiplies the loss, and otherwise 1."""
        return float(self._scaler.cur_scale) if self.scales_loss else 1.0

    @property
    def gradient_scale(self) -> float:
        """The factor that is in the gradients. The user's own engine may have a scaler for autocast instead."""
        scaler = self.engine.torch_autocast_z0_gradscaler or getattr(
            self.sharding.zero, "torch_autocast_gradscaler", None
        )
        return float(scaler.get_scale()) if scaler else self.loss_scale

    def counters(self) -> dict[str, Any]:
        """The engine's own state, apart from tensors."""
        engine = self.engine
        own = self.own_scaler
        dynamic = own.dynamic if own else engine.fp16_enabled() and engine.dynamic_loss_scale()
        return {
            "counts": {name: getattr(engine, name) for name in ("global_steps", "global_samples", "skipped_steps")},
            "loss_scale": {name: getattr(self._scaler, name) for name in _LOSS_SCALE_FIELDS} if dynamic else None,
            "scheduler": engine.lr_scheduler.state_dict() if engine.lr_scheduler else None,
        }

    def set_counters(self, saved: dict[str, Any]) -> None:
        """Restore those of the saved counters that this engine has."""
        now = self.counters()
        vars(self.engine).update(saved["counts"])
        if saved["loss_scale"] and now["loss_scale"]:
            vars(self._scaler).update(saved["loss_scale"])
        if saved["scheduler"] and now["scheduler"]:
            self.engine.lr_scheduler.load_state_dict(saved["scheduler"])

    def destroy(self, *, keep_optimizer_state: bool) -> None:
        """Give back an ordinary model with the trained fp32 weights, and an ordinary optimizer. Collective."""
        wholes = self.state.whole_weights(lambda parameter: layout_of(parameter).is_in_engine)
        weights = {parameter: whole.to(CPU, copy=True) for parameter, whole in wholes}
        states = {}
        if self.optimizers and keep_optimizer_state:
            found = whole_states.gather(self, lambda parameter: layout_of(parameter).is_in_engine)
            states = {parameter: map_tensors(state, lambda t: t.to(CPU, copy=True)) for parameter, state in found}
            states |= {parameter: moved(state, CPU) for parameter, state in whole_states.take_edits(self).items()}
        for view in views_of(self.optimizers or ()):
            view.remove()
        self.shut_down()
        for parameter, values in weights.items():
            parameter.data = values.float() if values.is_floating_point() else values
            attributes.strip_parameter(parameter)
        attributes.strip(self._module)
        for parameter, optimizer in self._held().items():
            if states.get(parameter):
                optimizer.state[parameter] = states[parameter]
        self._drop_engine()
        self.sharding.forget_blocks()
        for callback in self.on_destroy:
            callback()

    def _held(self) -> dict[nn.Parameter, torch.optim.Optimizer]:
        return self.optimizers.by_parameter() if self.optimizers else {}

    def shut_down(self) -> None:
        """Take the engine's hooks off the model, and drop the gradients and the optimizer state of its blocks."""
        self.sharding.untrack()
        self._unhook()
        if isinstance(self.sharding, ParameterSharding):
            self.sharding.gathering.hooks.destroy()
        for parameter, optimizer in self._held().items():
            if parameter in self.sharding.pieces:
                own_state(optimizer).pop(parameter, None)

    def _unhook(self) -> None:
        if self.reducer:
            for handle in self.reducer.handles:
                handle.remove()
        if not self.is_retired:
            retirement.destroy_engine(self.engine)
        with raw():
            for parameter in self.sharding.parameters:
                parameter.grad = None
                attributes.forget_optimizer(parameter)

    def retire(self) -> bool:
        """Free the engine, and keep what `destroy` needs. No other rank takes part. Returns False if it cannot be."""
        if self.inner is None or self.adopted or any(map(self.sharding.on_disk, self.sharding.blocks)):
            return False
        self._unhook()
        self._drop_engine()
        self.forget_engine()
        return True

    def forget_engine(self) -> None:
        """Let go of what is left of an engine that was destroyed or retired."""
        if self.engine is not None:
            retirement.empty_engine(self.engine)
        self.engine = None

    def _drop_engine(self) -> None:
        if not self.is_retired:
            self.state.read_optimizer_through(retirement.free_buffers(self.sharding, self.inner, self.reducer))
        self.is_retired = True
        self.inner = self.reducer = self._step = None

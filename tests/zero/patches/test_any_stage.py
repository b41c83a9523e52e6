"""The faults that the files in zero/patches work around. Each test fails once DeepSpeed has fixed its fault."""

import functools
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import groups
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import bare
from tests.support.bare import WIDTH, Layers, are_close, fixed

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
LINEAR = functools.partial(nn.Linear, WIDTH, WIDTH)


def count_shared_memory_builds():
    bare.assert_unpatched()
    builder = get_accelerator().create_op_builder("ShareMemCommBuilder")
    with (
        mock.patch.dict(deepspeed.ops.__compatible_ops__, {builder.NAME: True}),
        mock.patch.object(type(builder), "load", return_value=None) as load,
    ):
        deepspeed.init_distributed("gloo")
    return load.call_count


@pytest.mark.slow
def test_shared_memory(cpu_ranks):
    """Joining CPU ranks compiles a shared-memory operator, before anything has asked for it."""
    [num_builds] = cpu_ranks.run(1, count_shared_memory_builds)
    assert num_builds > 0, fixed("shared_memory")


def reduces_in_the_default_group():
    bare.join()
    group = bare.new_engine(Layers(), 2).optimizer.dp_process_group
    assert dist.get_process_group_ranks(group) == [0, 1]
    return group is None or group is dist.group.WORLD


@pytest.mark.slow
def test_world_group(cpu_ranks):
    """An engine reduces in a second group of all ranks, which has a timeout and buffers of its own."""
    assert not any(cpu_ranks.run(2, reduces_in_the_default_group)), fixed("world_group")


def differentiate(model):
    """The gradient of a model's output with respect to its input."""
    x = bare.batch(0).requires_grad_()
    return torch.autograd.grad(model(x).sum(), x)[0]


def differentiate_through_engine(stage):
    bare.join()
    engine = bare.new_engine(bare.seeded(LINEAR), stage, config={"gradient_accumulation_steps": 4})
    return differentiate(engine)


@pytest.mark.parametrize("effect", ["refused", "rescaled", "reduced"])
@pytest.mark.slow
def test_autograd_grad(cpu_ranks, effect):
    """torch.autograd.grad passes for a backward pass. Stage 0 refuses it, stage 1 rescales it, and stage 2 reduces."""
    if effect == "refused":
        [error] = cpu_ranks.run(1, bare.error_of, differentiate_through_engine, 0)
        assert "Direct calls to tensor.backward() are not supported" in error, fixed("autograd_grad")
    elif effect == "rescaled":
        [gradient] = cpu_ranks.run(1, differentiate_through_engine, 1)
        right = differentiate(bare.seeded(LINEAR))
        assert are_close(gradient, right / 4), fixed("autograd_grad")
    else:
        [error] = cpu_ranks.run(1, bare.error_of, differentiate_through_engine, 2)
        assert error.startswith("IndexError"), fixed("autograd_grad")  # it has no bucket to reduce


def error_with_own_experts():
    """The second layer is each rank's own expert, and is marked as DeepSpeed marks its own."""
    bare.join()
    groups._create_expert_and_data_parallel(2)
    model = Layers()
    shared, expert = model.parameters()
    expert.allreduce = False
    expert.group_name = "ep_size_2"
    parameter_groups = [{"params": [shared]}, {"params": [expert], "moe": True, "name": "ep_size_2"}]
    return bare.error_of(bare.train_step, bare.new_engine(model, 2, groups=parameter_groups))


@pytest.mark.slow
def test_foreign_experts(cpu_ranks):
    """Without a layer of DeepSpeed's own MoE class, the optimizer is given no expert groups to reduce in."""
    error = cpu_ranks.run(2, error_with_own_experts)[0]
    assert "'NoneType' object is not subscriptable" in error, fixed("foreign_experts")


def freeze_between_two_passes(engine):
    engine.backward(engine(dist.get_rank()))
    engine.module.layers[0].requires_grad_(False)
    engine.backward(engine(dist.get_rank()))
    engine.step()


@pytest.mark.parametrize(("stage", "zero"), [(0, {}), (2, OFFLOAD), (3, {})], ids=["0", "2 with offload", "3"])
@pytest.mark.slow
def test_frozen_gradients(cpu_ranks, stage, zero):
    """What a parameter got before it was frozen is left unaveraged at stage 0, and dropped at the other stages."""
    gradients = cpu_ranks.run(2, bare.gradients, Layers, stage, freeze_between_two_passes, zero=zero)[0]
    right = bare.plain_gradients(Layers, [0, 1])
    assert are_close(gradients["layers.1.weight"], 2 * right["layers.1.weight"])
    unaveraged = bare.plain_gradients(Layers, [0])["layers.0.weight"]
    wrong = unaveraged if stage == 0 else torch.zeros(WIDTH, WIDTH)
    assert not are_close(wrong, right["layers.0.weight"])
    assert are_close(gradients["layers.0.weight"], wrong), fixed("frozen_gradients")


class Summed(nn.Module):
    """Autograd gives its two weights views of one gradient."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.randn(WIDTH * WIDTH))
        self.second = nn.Parameter(torch.randn(WIDTH * WIDTH))

    def forward(self, rank):
        weight = self.first.view(WIDTH, WIDTH) + self.second.view(WIDTH, WIDTH)
        return (bare.batch(rank) @ weight).tanh().sum()


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.core("stage", [2])
def test_shared_gradients(cpu_ranks, stage):
    """A gradient that no bucket can hold is reduced in place, which spoils another that has the same memory.

    On three ranks each weight has two owners, whose slices are sent together. A slice that is sent alone is averaged
    on every rank, and so comes out right the second time too.
    """
    right = bare.plain_gradients(Summed, [0, 1, 2])
    in_bucket = cpu_ranks.run(3, bare.gradients, Summed, stage)[0]
    in_place = cpu_ranks.run(3, bare.gradients, Summed, stage, zero={"reduce_bucket_size": WIDTH**2 - 1})[0]
    assert are_close(in_bucket, right)
    assert not are_close(in_place, right), fixed("shared_gradients")


def step_without_gradients():
    bare.join()
    return bare.error_of(bare.new_engine(Layers(), 1).step)


@pytest.mark.parametrize("missing", ["one on each rank", "all"])
@pytest.mark.slow
def test_missing_gradients(cpu_ranks, missing):
    """Stage 1 adds up whichever gradients the ranks happen to have, and lacks its buckets on a rank that has none."""
    if missing == "all":
        [error] = cpu_ranks.run(1, step_without_gradients)
        assert error.startswith("IndexError"), fixed("missing_gradients")
    else:
        build = functools.partial(Layers, paths=[[0], [1]])
        gradients = cpu_ranks.run(2, bare.gradients, build, 1)[0]
        right = bare.plain_gradients(build, [0, 1])
        both = right["layers.0.weight"] + right["layers.1.weight"]
        assert are_close(gradients["layers.0.weight"], both), fixed("missing_gradients")


@pytest.mark.parametrize("paths", [[[0], [1]], [[0, 1], [1, 0]]], ids=["other layers", "another order"])
@pytest.mark.slow
def test_gradient_order(cpu_ranks, paths):
    """Stage 2 pairs the ranks' gradients in the order in which they come, and so adds one layer's to another's."""
    build = functools.partial(Layers, paths=paths)
    gradients = cpu_ranks.run(2, bare.gradients, build, 2)[0]
    first = bare.plain_gradients(build, [0])["layers.0.weight"]
    second = bare.plain_gradients(build, [1])["layers.1.weight"]
    mixed = (first + second) / 2
    assert not are_close(mixed, bare.plain_gradients(build, [0, 1])["layers.0.weight"])
    assert are_close(gradients["layers.0.weight"], mixed), fixed("gradient_order")


def count_offload_costs():
    bare.join()
    engine = bare.new_engine(Layers(), 2, zero=OFFLOAD)
    zero = engine.optimizer
    with mock.patch.object(zero, "_restore_cpu_offload_grad_to_gpu", wraps=zero._restore_cpu_offload_grad_to_gpu) as up:
        bare.train_step(engine)
    buffers = [buffer for buffer in zero.accumulated_grads_in_cpu if buffer is not None]
    return {"second buffers": len(buffers), "gradients sent up": up.call_count}


@pytest.mark.parametrize("cost", ["second buffers", "gradients sent up"])
@pytest.mark.slow
def test_offloaded_gradients(cpu_ranks, cost):
    """Stage 2 accumulates offloaded gradients in a second buffer, and at the step sends each up to the card again."""
    [counts] = cpu_ranks.run(1, count_offload_costs)
    assert counts[cost] > 0, fixed("offloaded_gradients")


def gradients_in_fp16(stage, loss_scale):
    get_accelerator().is_fp16_supported = lambda: True  # it is only slow on a CPU that has no instructions for it
    return bare.gradients(Layers, stage, config={"fp16": {"enabled": True, "loss_scale": loss_scale}})


def test_unscaled_loss(cpu_ranks):
    """In fp16, stage 0 divides the gradients by the loss scale, and never multiplies the loss by it."""
    right = bare.plain_gradients(Layers, [0])
    [at_stage_1] = cpu_ranks.run(1, gradients_in_fp16, 1, loss_scale=4)
    [at_stage_0] = cpu_ranks.run(1, gradients_in_fp16, 0, loss_scale=4)
    assert are_close(at_stage_1, right, tolerance=0.01)
    wrong = {name: gradient / 4 for name, gradient in right.items()}
    assert are_close(at_stage_0, wrong, tolerance=0.01), fixed("unscaled_loss")


def last_step_as_the_scale_grows(stage):
    get_accelerator().is_fp16_supported = lambda: True
    bare.join()
    fp16 = {"enabled": True, "initial_scale_power": 2, "loss_scale_window": 1}
    engine = bare.new_engine(bare.seeded(Layers), stage, config={"fp16": fp16})
    engine.optimizer.param_groups[0]["lr"] = 0.0
    bare.train_step(engine)
    before, scale = bare.weights_of(engine.module), engine.optimizer.loss_scale
    engine.optimizer.param_groups[0]["lr"] = 1.0
    bare.train_step(engine)
    assert engine.optimizer.loss_scale == 2 * scale
    return {name: before[name] - weight for name, weight in bare.weights_of(engine.module).items()}


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.slow
def test_grown_scale(cpu_ranks, stage):
    """A step at which the loss scale doubles takes half the gradient."""
    [found] = cpu_ranks.run(1, last_step_as_the_scale_grows, stage)
    wrong = {name: gradient / 2 for name, gradient in bare.plain_gradients(Layers, [0]).items()}
    assert are_close(found, wrong, tolerance=0.01), fixed("grown_scale")


class Operators(TorchDispatchMode):
    """Notes each operator that runs in a block, with the type and the size of the first tensor that it is given."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if tensors:
            self.seen.add((operator.name(), tensors[0].dtype, tensors[0].numel()))
        return operator(*args, **(kwargs or {}))


def operators_of_a_step(stage):
    bare.join()
    engine = bare.new_engine(Layers(), stage)
    with Operators() as operators:
        bare.train_step(engine)
    return operators.seen


@pytest.mark.parametrize(
    ("stage", "operator", "dtype", "numel"),
    [
        pytest.param(2, "c10d::allreduce_", torch.float32, 2 * WIDTH**2, id="all-reduce of a whole bucket"),
        pytest.param(3, "c10d::_reduce_scatter_base_", torch.float32, WIDTH**2, id="reduce-scatter"),
        pytest.param(3, "c10d::_allgather_base_", torch.float32, WIDTH**2, id="all-gather"),
    ],
)
@pytest.mark.slow
def test_cpu_collectives(cpu_ranks, stage, operator, dtype, numel):
    """CPU ranks use operators that copy or send more than they need: gloo's collectives."""
    seen = cpu_ranks.run(2, operators_of_a_step, stage)[0]
    assert (operator, dtype, numel) in seen, fixed("cpu_collectives")

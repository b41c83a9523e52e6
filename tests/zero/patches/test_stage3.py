"""The faults that the files in zero/patches/stage3 work around. Each test fails once DeepSpeed has fixed its fault."""

import argparse
import functools
import os
import re
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import parameter_offload, partitioned_param_coordinator
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from tests.support import bare
from tests.support.bare import WIDTH, Layers, are_close, fixed

FREED_WEIGHT = re.compile(r"size of tensor [ab] \(0\)")  # in torch's error for a weight that has no elements


def error_of_a_step(build):
    bare.join()
    return bare.error_of(bare.train_step, bare.new_engine(build(), 3))


def devices_asked_for():
    """The indices of the devices that DeepSpeed names, on a rank whose own is 5. On the CPU they all mean the same."""
    bare.join()
    assert os.environ["LOCAL_RANK"] == "0"
    accelerator = get_accelerator()
    accelerator.current_device = lambda: 5
    with mock.patch.object(accelerator, "device_name", wraps=accelerator.device_name) as at_start:
        engine = bare.new_engine(Layers(), 3, args=argparse.Namespace(device_rank=5))
    with mock.patch.object(accelerator, "device_name", wraps=accelerator.device_name) as in_training:
        bare.train_step(engine)
    return {
        "at the start": {str(index) for call in at_start.call_args_list for index in call.args},
        "in training": {str(index) for call in in_training.call_args_list for index in call.args},
    }


@pytest.mark.parametrize("when", ["at the start", "in training"])
@pytest.mark.slow
def test_local_rank(cpu_ranks, when):
    """Stage 3 takes LOCAL_RANK for the index of the device, even if the engine was given another."""
    [indices] = cpu_ranks.run(1, devices_asked_for)
    assert "5" in indices["at the start"]
    assert "0" in indices[when], fixed("stage3/local_rank")


@dataclass
class Output:
    hidden: torch.Tensor


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, container):
        return container(hidden=x * self.weight)


class WithOutput(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.container = container
        self.scaling = Scaling()

    def forward(self, rank):
        output = self.scaling(bare.batch(rank).requires_grad_(), self.container)
        hidden = output["hidden"] if self.container is dict else output.hidden
        return hidden.sum()


@pytest.mark.slow
def test_dataclass_outputs(cpu_ranks):
    """A module that returns a dataclass does not get its weights back for backward."""
    assert cpu_ranks.run(1, error_of_a_step, functools.partial(WithOutput, dict)) == [""]
    [error] = cpu_ranks.run(1, error_of_a_step, functools.partial(WithOutput, Output))
    assert FREED_WEIGHT.search(error), fixed("stage3/dataclass_outputs")


def weights_around_a_lookup():
    """An embedding's weight before a lookup, after it in plain PyTorch, and after it at stage 3."""
    bare.join()
    build = functools.partial(nn.Embedding, 3, WIDTH, max_norm=0.1)
    plain = bare.seeded(build)
    sharded = bare.seeded(build)
    before = bare.weights_of(plain)
    plain(torch.arange(3))
    bare.new_engine(sharded, 3)(torch.arange(3))
    return before, bare.weights_of(plain), bare.weights_of(sharded)


@pytest.mark.slow
def test_lost_edits(cpu_ranks):
    """What a module writes into its own weight, as an embedding with `max_norm` does, is lost when that is freed."""
    before, right, after = cpu_ranks.run(2, weights_around_a_lookup)[0]  # on one rank the shard is the weight itself
    assert not are_close(right, before)
    assert are_close(after, before), fixed("stage3/lost_edits")


class Functions(TorchFunctionMode):
    """Notes the names of the functions that `__torch_function__` sees in a block."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.add(function.__name__)
        return function(*args, **(kwargs or {}))


def is_linear_seen():
    with Functions() as functions:
        nn.Linear(WIDTH, WIDTH)(bare.batch(0))
    return "linear" in functions.seen


def is_linear_seen_before_and_after_an_engine():
    bare.join()
    before = is_linear_seen()
    engine = bare.new_engine(Layers(), 3)
    bare.train_step(engine)
    return before, is_linear_seen()


@pytest.mark.slow
def test_global_linear(cpu_ranks):
    """Stage 3 replaces torch's `linear` for every model in the process, by one that `__torch_function__` misses."""
    [(before, after)] = cpu_ranks.run(1, is_linear_seen_before_and_after_an_engine)
    assert before
    assert not after, fixed("stage3/global_linear")


def error_with_a_new_head():
    bare.join()
    engine = bare.new_engine(Layers(), 3)
    bare.train_step(engine)
    engine.module.head = nn.Linear(WIDTH, WIDTH)
    return bare.error_of(bare.train_step, engine)


@pytest.mark.slow
def test_new_parameters(cpu_ranks):
    """Stage 3 takes every parameter for a sharded one, and fails on a head that was added since, even if unused."""
    [error] = cpu_ranks.run(1, error_with_a_new_head)
    assert "'Parameter' object has no attribute 'ds_" in error, fixed("stage3/new_parameters")


def is_model_on_the_stack(after):
    bare.join()
    model = Layers()
    engine = bare.new_engine(model, 3)
    if after == "a step":
        bare.train_step(engine)
    else:
        assert bare.error_of(engine, rank=2).startswith("IndexError")  # that rank has no path
        engine.destroy()
    return model in parameter_offload.FWD_MODULE_STACK


@pytest.mark.parametrize("after", ["a step", "an error in forward"])
@pytest.mark.slow
def test_module_stack(cpu_ranks, after):
    """A global stack keeps the model alive until its engine is destroyed, and for ever after an error in forward."""
    [is_kept] = cpu_ranks.run(1, is_model_on_the_stack, after)
    assert is_kept, fixed("stage3/module_stack")


OTHER_LAYERS = functools.partial(Layers, paths=[[0], [1]])


def loss_on_own_path():
    """The loss, or None if DeepSpeed refuses."""
    bare.join()
    engine = bare.new_engine(bare.seeded(OTHER_LAYERS), 3)
    try:
        return engine(dist.get_rank()).detach()
    except RuntimeError:
        return None


def test_unchecked_paths(cpu_ranks):
    """Two ranks in different modules of one size compute with a half of each module's weight, and get no error."""
    loss = cpu_ranks.run(2, loss_on_own_path)[0]
    model = bare.seeded(OTHER_LAYERS).requires_grad_(False)
    right = model(0)
    model.layers[0].weight[WIDTH // 2 :] = model.layers[1].weight[WIDTH // 2 :]
    mixed = model(0)
    assert not are_close(mixed, right)
    assert loss is not None and are_close(loss, mixed), fixed("stage3/unchecked_paths")


class WithLSTM(nn.Module):
    """Its two weights have one size, so that a mix-up gives wrong values and does not hang."""

    def __init__(self, lengths):
        super().__init__()
        self.lengths = lengths
        self.lstm = nn.LSTM(WIDTH, WIDTH, bias=False)

    def forward(self, rank):
        sequences = pack_sequence([bare.batch(rank, length) for length in self.lengths[rank]])
        _, (hidden, _) = self.lstm(sequences)
        return hidden.sum()


def order_of_gradients(model, rank):
    order = []
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    model(rank).backward()
    return order


@pytest.mark.slow
def test_rnn_order(cpu_ranks):
    """Stage 3 reduces an RNN's gradients as they come. That order depends on the lengths, so ranks mix them up."""
    build = functools.partial(WithLSTM, lengths=[[3, 3], [3, 2]])
    if order_of_gradients(build(), 0) == order_of_gradients(build(), 1):
        pytest.skip("This build of torch gives an LSTM's gradients in one order for both batches.")
    right = bare.plain_gradients(build, [0, 1])
    in_one_bucket = cpu_ranks.run(2, bare.gradients, build, 3)[0]
    one_by_one = cpu_ranks.run(2, bare.gradients, build, 3, zero={"reduce_bucket_size": 1})[0]
    assert are_close(in_one_bucket, right)
    assert not are_close(one_by_one, right), fixed("stage3/rnn_order")


class CheckpointedTwice(nn.Module):
    def __init__(self, use_reentrant):
        super().__init__()
        self.use_reentrant = use_reentrant
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, rank):
        x = bare.batch(rank).requires_grad_()
        for _ in range(2):
            x = checkpoint(self.layer, x, use_reentrant=self.use_reentrant).tanh()
        return x.sum()


@pytest.mark.slow
def test_second_gradient(cpu_ranks):
    """Stage 3 fails if a parameter in its bucket gets another gradient, as from a second reentrant checkpoint."""
    assert cpu_ranks.run(1, error_of_a_step, functools.partial(CheckpointedTwice, use_reentrant=False)) == [""]
    [error] = cpu_ranks.run(1, error_of_a_step, functools.partial(CheckpointedTwice, use_reentrant=True))
    assert error.startswith("AssertionError"), fixed("stage3/second_gradient")


class Recomputed(nn.Module):
    """With `runs_on`, its recomputation goes on past the end of the module whose backward began it."""

    def __init__(self, runs_on):
        super().__init__()
        self.runs_on = runs_on
        self.layer = nn.Linear(WIDTH, WIDTH)

    def block(self, x):
        hidden = self.layer(x)
        if self.runs_on:
            x.square()
        return hidden

    def forward(self, rank):
        return checkpoint(self.block, bare.batch(rank).requires_grad_(), use_reentrant=False).sum()


@pytest.mark.slow
def test_early_release(cpu_ranks):
    """A recomputation's forward releases the weights of a module whose backward is under way."""
    assert cpu_ranks.run(1, error_of_a_step, functools.partial(Recomputed, runs_on=False)) == [""]
    [error] = cpu_ranks.run(1, error_of_a_step, functools.partial(Recomputed, runs_on=True))
    assert FREED_WEIGHT.search(error), fixed("stage3/early_release")


def count_visits_to_modules(depths):
    """How often stage 3 lists a module's parameters in three steps, at each depth. By then it follows its trace."""
    bare.join()
    counts = []
    for depth in depths:
        engine = bare.new_engine(Layers(paths=[range(depth)]), 3)
        iter_params = partitioned_param_coordinator.iter_params
        with mock.patch.object(partitioned_param_coordinator, "iter_params", wraps=iter_params) as visits:
            for _ in range(3):
                bare.train_step(engine)
        counts.append(visits.call_count)
    return counts


@pytest.mark.slow
def test_reuse_scan(cpu_ranks):
    """For each module stage 3 scans the rest of the step, so four times the layers take far more than four times."""
    [(shallow, deep)] = cpu_ranks.run(1, count_visits_to_modules, [16, 64])
    assert deep > 6 * shallow, fixed("stage3/reuse_scan")


class Leaf(nn.Linear):
    def forward(self, x, as_dict):
        hidden = super().forward(x).tanh()
        return {"hidden": hidden} if as_dict else hidden


class WithLeaf(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call
        self.leaf = Leaf(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, rank):
        x = bare.batch(rank).requires_grad_(self.call != "no input needs a gradient")
        if self.call == "the output is a dict":
            hidden = self.leaf(x, as_dict=True)["hidden"]
        else:
            hidden = self.leaf(x, as_dict=False)
        return self.head(hidden).sum()


def gradient_of_leaf(call):
    """The reduced gradient that the step would use."""
    bare.join()
    model = bare.seeded(functools.partial(WithLeaf, call))
    engine = bare.new_engine(model, 3, zero={"leaf_module": {"classes": ["Leaf"]}})
    engine.backward(engine(0))
    return engine.optimizer.get_fp32_grad_for_param(model.leaf.weight)


@pytest.mark.parametrize("call", ["no input needs a gradient", "the output is a dict"])
@pytest.mark.slow
def test_leaf_gradients(cpu_ranks, call):
    """A leaf module's hook fires before its weights are gathered, or it never fires and the step gets zeros."""
    right = bare.plain_gradients(functools.partial(WithLeaf, call), [0])["leaf.weight"]
    [usual] = cpu_ranks.run(1, gradient_of_leaf, "usual")
    assert are_close(usual, right) and right.any()
    if call == "no input needs a gradient":
        [error] = cpu_ranks.run(1, bare.error_of, gradient_of_leaf, call)
        assert FREED_WEIGHT.search(error), fixed("stage3/leaf_gradients")
    else:
        [gradient] = cpu_ranks.run(1, gradient_of_leaf, call)
        assert not gradient.any(), fixed("stage3/leaf_gradients")

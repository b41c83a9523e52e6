"""compile=True, and models that the user has compiled."""

import copy
import gc

import pytest
import torch
from fastNLP import Trainer
from torch import nn
from torch._dynamo.utils import counters
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader

from fastnlp_ds import lm
from fastnlp_ds.config.options import parse_options
from fastnlp_ds.config.resolve import with_config_keys
from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.nn import MoE, SwiGLU
from fastnlp_ds.training.setup import compiling
from tests.support import lm as tiny
from tests.support import reference, splits, toy
from tests.support.splits import SEQUENCE, TENSOR, Script
from tests.support.tiers import repeat
from tests.support.toy import STAGE_0, STAGE_2, STAGE_3, STAGES

COMPILE = {"compile": True}
SECONDS = 400  # the first compilation on a host builds torch's headers


def trace_only():
    """This backend traces and differentiates as inductor does, and spares the time of its C++ compiler."""
    Accelerator.compile_backend = lambda _: "aot_eager"


def train(script, options, *, quickly=False):
    """The weights, and how many graphs there were after each batch."""
    if quickly:
        trace_only()
    trainer, graphs = script.trainer_for(options), []
    step = trainer.step
    trainer.step = lambda: (step(), graphs.append(counters["stats"]["unique_graphs"]))
    trainer.run()
    return splits.whole_weights(trainer), graphs


CASES = {strategy: (2, Script(), {"strategy": strategy}) for strategy in STAGES}
CASES |= {
    "padded": (2, Script(collate=tiny.padded), {"strategy": STAGE_3}),
    "offloaded": (2, Script(), {"strategy": "deepspeed_stage_3_offload"}),
    "recomputed": (2, Script(wrapper=lm.DPO), {"strategy": STAGE_3, "activation_checkpointing": True}),
    "adapter": (2, Script(tiny.lora_everywhere), {"strategy": STAGE_3}),
    "sequence": (4, Script(), {"strategy": STAGE_3, "activation_checkpointing": True} | SEQUENCE),
    "tensor": (4, Script(), {"strategy": STAGE_2} | TENSOR),
    "tensor at stage 3": (2, Script(), {"strategy": STAGE_3} | TENSOR),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
@pytest.mark.repeats(*STAGES[:3], "offloaded")
def test_compiled_blocks_take_the_same_steps_and_new_lengths_compile_nothing(ranks, case):
    size, script, options = CASES[case]
    results = ranks.run(
        size, train, script, options | COMPILE, quickly=case not in (*STAGES, "tensor"), timeout=SECONDS
    )
    script.assert_ends_at([weights for weights, _ in results], 1e-4)
    for _, graphs in results:
        assert graphs[0] > 0 and graphs[-1] <= graphs[0] * (2 if case == "padded" else 1)


@pytest.mark.parametrize(("strategy", "precision"), [(STAGE_2, "bf16"), (STAGE_3, "bf16"), (STAGE_2, "bf16-mixed")])
@pytest.mark.slow
@pytest.mark.repeats("deepspeed_stage_2-bf16")
def test_16_bits_take_the_same_steps_but_for_rounding(ranks, strategy, precision):
    options = {"strategy": strategy, "precision": precision} | COMPILE
    weights, graphs = ranks.run(2, train, Script(), options, quickly=strategy == STAGE_2, timeout=SECONDS)[0]
    splits.assert_near_in_16_bits(Script(), weights)
    assert graphs[0] == graphs[-1] > 0


@pytest.mark.parametrize("strategy", [repeat(STAGE_2), STAGE_3])
@pytest.mark.slow
def test_on_the_simulated_npu(npu_ranks, strategy):
    weights, graphs = npu_ranks.run(2, train, Script(), {"strategy": strategy} | COMPILE)[0]
    Script().assert_ends_at([weights], 1e-4)
    assert graphs[0] > 0


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(8), SwiGLU(8, 6)
        self.experts = MoE(8, 6, num_experts=2) if experts else None

    def forward(self, x):
        x = x + self.mlp(self.norm(x))
        return x + self.experts(x).output if self.experts else x


class Stack(nn.Module):
    def __init__(self, experts=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(8, 8), nn.Sequential(Block(experts), Block(experts))

    def forward(self, x):
        return {"loss": self.blocks(self.first(x)).square().mean()}


def loader(batch_size):
    return DataLoader([{"x": x} for x in torch.randn(12, 8, generator=torch.Generator().manual_seed(0))], batch_size)


def trainer_for(model, options):
    arguments = {"driver": "torch", "n_epochs": 1, "progress_bar": None}
    return Trainer(model, loader(2), tiny.sgd(model), deepspeed_kwargs=options, **arguments)


def plainly_trained(experts=False):
    model = Stack(experts)
    reference.run(model, tiny.sgd(model), loader(4), [], n_epochs=1)
    return toy.weights_of(model)


def train_stack(options, experts=False, compiled_by_user=None):
    trace_only()
    model = Stack(experts)
    if compiled_by_user == "wrapped":
        model.blocks = torch.compile(model.blocks, backend="aot_eager")
    for block in model.blocks if compiled_by_user == "blocks" else ():
        block.compile(backend="aot_eager")
    trainer = trainer_for(model, options)
    trainer.run()
    with trainer.driver.weights():
        assert compiled_by_user or not any("forward" in vars(module) for module in copy.deepcopy(model).modules())
    trainer.driver.close()
    weights = {name.replace("_orig_mod.", ""): weight for name, weight in toy.weights_of(model).items()}
    return weights, counters["stats"]["unique_graphs"], len(counters["graph_break"])


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.core("strategy", [STAGE_3])
@pytest.mark.repeats("deepspeed_stage_1", "deepspeed_stage_0")
def test_blocks_with_swiglu_share_one_graph_without_a_break(ranks, strategy):
    for weights, *counts in ranks.run(
        2, train_stack, {"strategy": strategy, "config": {"compile": {"deepcompile": True}}}
    ):
        toy.assert_close(weights, plainly_trained(), 1e-4)
        assert counts == [1, 0]


@pytest.mark.slow
def test_the_npus_swiglu_breaks_no_graph(npu_ranks):
    weights, *counts = npu_ranks.run(2, train_stack, {"strategy": STAGE_3} | COMPILE)[0]
    toy.assert_close(weights, plainly_trained(), 1e-4)
    assert counts == [1, 0]


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.slow
@pytest.mark.repeats("deepspeed_stage_2")
def test_experts_in_a_compiled_block_keep_their_gradients(ranks, strategy):
    weights, graphs, _ = ranks.run(2, train_stack, {"strategy": strategy} | COMPILE, True)[0]
    toy.assert_close(weights, plainly_trained(True), 1e-4)
    assert graphs


@pytest.mark.parametrize("options", [{"strategy": STAGE_0}, {"strategy": STAGE_2}, {"strategy": STAGE_3}, COMPILE])
@pytest.mark.parametrize("what", ["wrapped", "blocks"])
@pytest.mark.slow
@pytest.mark.keep(
    ("what", "options"),
    [("blocks", {"strategy": STAGE_3}), ("wrapped", {"strategy": STAGE_3}), ("wrapped", COMPILE), ("blocks", COMPILE)],
)
def test_a_model_that_the_user_compiled_trains_or_is_told_the_key(ranks, what, options):
    if what == "wrapped" and options.get("strategy") == STAGE_3:
        assert all("{'compile': True}" in each.error for each in ranks.attempt(2, train_stack, options, False, what))
        return
    weights, graphs, _ = ranks.run(2, train_stack, options, False, what)[0]
    toy.assert_close(weights, plainly_trained(), 1e-4)
    is_off = options.get("strategy") == STAGE_3
    assert bool(graphs) != is_off and ("{'compile': True}" in ranks.outputs[0]) == is_off


def weights_left_after_forward():
    trace_only()
    limits = {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0}
    model, seen = Stack(), []
    trainer = trainer_for(model, COMPILE | {"config": {"zero_optimization": limits}})
    weight = model.blocks[0].mlp.down.weight
    with model.blocks[0].register_forward_hook(
        lambda *_: seen.append(StorageWeakRef(weight.untyped_storage())), prepend=True
    ):
        outputs = trainer.train_step(trainer.move_data_to_device(next(iter(loader(2)))))
    gc.collect()
    is_freed = seen[0].expired()
    trainer.backward(outputs)
    return is_freed


@pytest.mark.slow
def test_stage_3_frees_a_compiled_blocks_weights_until_backward(ranks):
    assert ranks.run(2, weights_left_after_forward) == [True, True]


def test_a_model_without_blocks_or_a_host_without_a_compiler_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="this model has none"):
        compiling.find_blocks(toy.Toy(), Accelerator("cpu"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ValueError, match="needs a C\\+\\+ compiler"):
        compiling.find_blocks(Stack(), Accelerator("cpu"))


@pytest.mark.parametrize(("section", "is_on"), [({"enabled": True}, True), ({"enabled": False}, False), ({}, False)])
def test_a_configs_section_switches_it_on(section, is_on):
    assert with_config_keys(parse_options({"config": {"compile": section}}), 1).compile == is_on


class Twice(Stack):
    """One block has a hook that the other lacks, and the graph is run backward twice."""

    def __init__(self):
        super().__init__()
        self.blocks[1].mlp.register_forward_hook(lambda _, __, output: output * 3)

    def forward(self, x):
        loss = self.blocks(states := self.first(x)).square().sum() / 32
        (slope,) = torch.autograd.grad(loss, states, retain_graph=True)
        return {"loss": self.blocks(states + slope).square().mean() + loss * 4 / len(x)}


def train_twice():
    trace_only()
    trainer_for(model := Twice(), COMPILE).run()
    return toy.weights_of(model)


@pytest.mark.slow
def test_a_hook_in_one_block_and_a_second_backward_pass(ranks):
    reference.run(model := Twice(), tiny.sgd(model), loader(4), [], n_epochs=1)
    toy.assert_close(ranks.run(2, train_twice)[0], toy.weights_of(model), 1e-4)

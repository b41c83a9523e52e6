"""The fused kernels under `lm`, on the simulated NPU, against the plain script on the CPU."""

import contextlib
import copy
import functools
import pickle
import random

import pytest
import torch
import transformers
from fastNLP import Callback
from torch import nn
from torch.utils.data import DataLoader
from transformers.models.llama import modeling_llama as llama

from fastnlp_ds import lm, messages
from fastnlp_ds.devices.fused import gate, norm, rotary
from fastnlp_ds.devices.fused.proof import fault_of
from fastnlp_ds.hf import formulas
from fastnlp_ds.nn import swiglu
from tests.support import lm as tiny
from tests.support import splits
from tests.support.kernels import compare_kernels
from tests.support.splits import Script
from tests.support.toy import STAGE_0, STAGE_2, STAGE_3

NORM, ROTARY, GATE = ALL = "npu_rms_norm", "npu_rotary_mul", "npu_swiglu"
SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 24, "head_dim": 4}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "experts_implementation": "eager"}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 64}


def built(kind, **settings):
    return functools.partial(tiny._built, kind, **SIZES | settings)


def short(build=tiny.tied, **settings):
    """One step, of two passes on one rank."""
    return Script(build, num_rows=4, **settings)


def calls():
    from torch_npu.operators import CALLS

    return CALLS


class Counting(Callback):
    """Leaves out the calls of the proofs and the trial, which come in the first epoch."""

    def on_train_epoch_begin(self, trainer):
        calls().clear()


def train(script, options, prepare=None):
    """The weights after two epochs, the kernels that the second has called, and what was said."""
    said = []
    messages.alert = said.append
    trainer = script.trainer_for(options, n_epochs=2, callbacks=[*script.callbacks(), Counting()])
    if prepare:
        prepare(trainer.model.model)
    trainer.run()
    return splits.whole_weights(trainer), {name: calls()[name] for name in ALL if calls()[name]}, said


def check(npu_ranks, size, script, options, used=ALL, prepare=None):
    weights, counts, said = zip(*npu_ranks.run(size, train, script, options, prepare), strict=True)
    script.assert_ends_at(weights, n_epochs=2)
    assert set(counts[-1]) == set(used)
    return counts[0], said[0]


def test_a_llama_calls_each_kernel_in_each_layer(npu_ranks):
    counts, said = check(npu_ranks, 1, short(), {"strategy": STAGE_0})
    assert counts == {NORM: 2 * 5, ROTARY: 2 * 8, GATE: 2 * 2} and not said  # backward rotates too


RECOMPUTED = {"activation_checkpointing": True}
CASES = {
    "qwen3 at stage 3": (2, short(tiny.with_head_norms), {"strategy": STAGE_3}),
    "LoRA, recomputed at stage 3": (2, short(tiny.lora_everywhere), {"strategy": STAGE_3, **RECOMPUTED}),
    "mistral, which recomputes itself": (1, short(tiny.windowed), {"strategy": STAGE_2}),
    "DPO, replayed": (1, short(built("qwen2"), wrapper=lm.DPO), {"strategy": STAGE_3, "micro_batch_size": 1}),
    "tensor parallel": (2, short(tiny.with_head_norms, collate=tiny.padded), splits.TENSOR),
    "sequence parallel, in tiles": (2, short(), splits.SEQUENCE | RECOMPUTED),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.core("case", ["mistral, which recomputes itself"])
def test_they_train_the_plain_weights(npu_ranks, case):
    check(npu_ranks, *CASES[case])


@pytest.mark.slow
def test_the_compiler_gets_the_plain_way(npu_ranks):
    counts, _ = check(npu_ranks, 1, short(), {"compile": True, **RECOMPUTED}, used=[NORM])
    assert counts == {NORM: 2}  # the last norm is in no block


@pytest.mark.slow
def test_experts_and_scaled_angles_keep_their_own_way(npu_ranks):
    check(npu_ranks, 1, short(built("qwen3_moe", rope_parameters=YARN, **EXPERTS)), {}, used=[NORM])


class Outer(nn.Module):
    """A script's own model around ours. Its modules are wrapped for the length of each trial and pass."""

    def __init__(self, model):
        super().__init__()
        self.lm = lm.CausalLM(model)

    @property
    def model(self):
        return self.lm.model

    def train_step(self, input_ids, labels, attention_mask):
        return {"loss": self.lm.train_step(input_ids, labels, attention_mask=attention_mask)["loss"]}


@pytest.mark.slow
def test_within_a_model_of_the_scripts_own(npu_ranks):
    check(npu_ranks, 2, short(wrapper=Outer, collate=tiny.padded, accumulation=1), {"strategy": STAGE_3})


def in_16_bits(script, precision):
    """Also the types that a layer's parts give, with the kernels and in a copy, which has none."""
    trainer = script.trainer_for({"strategy": STAGE_2, "precision": precision})
    trainer.run()
    types = []
    for model in (trainer.model.model, copy.deepcopy(trainer.model.model)):
        types.append([])
        for module in model.model.layers[0].modules():
            module.register_forward_hook(lambda _, __, out: types[-1].append(getattr(out, "dtype", None)))
        with torch.no_grad(), torch.autocast("npu", torch.bfloat16, enabled=precision == "bf16-mixed"):
            model(torch.tensor([[3, 4, 5]], device="npu"))
    assert types[0] == types[1] and torch.bfloat16 in types[0]
    assert all(calls()[name] > 4 for name in ALL)
    return splits.whole_weights(trainer)


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
@pytest.mark.slow
def test_16_bits(npu_ranks, precision):
    script = short(tiny.with_head_norms)
    splits.assert_near_in_16_bits(script, npu_ranks.run(1, in_16_bits, script, precision)[0])


def spoil(_):
    """One kernel has a wrong output, one raises, and one has a wrong gradient."""
    import torch_npu

    right_norm, right_gate = torch_npu.npu_rms_norm, torch_npu.npu_swiglu
    torch_npu.npu_rms_norm = lambda x, weight, epsilon: right_norm(x, weight)
    torch_npu.npu_rotary_mul = None
    torch_npu.npu_swiglu = lambda x, dim: right_gate(2 * x - x.detach(), dim)


def test_broken_kernels_give_the_plain_way_and_one_message_each(npu_ranks):
    _, said = check(npu_ranks, 1, short(), {"strategy": STAGE_0}, used=[], prepare=spoil)
    assert [text.split()[0] for text in said] == list(ALL)
    assert "of its output" in said[0] and "raises TypeError" in said[1] and "of its gradient" in said[2]


def broken_layers_and_report():
    import torch_npu

    from fastnlp_ds.nn import combine, dispatch

    lines, agree = compare_kernels()
    assert agree and all(line.endswith(": ok") for line in lines)
    said = []
    messages.alert = said.append
    spoil(None)
    torch_npu.npu_moe_token_unpermute = lambda rows, places, probs: rows[: len(probs)] * probs.sum()
    x = torch.randn(3, 4).to("npu").requires_grad_()
    torch.testing.assert_close(torch.autograd.grad(swiglu(x).sum(), x)[0].cpu(), gradient_of(swiglu, x.cpu()))
    sent = dispatch(x, torch.tensor([[1], [0], [1]], device="npu"), 2)
    torch.testing.assert_close(combine(sent.tokens, sent, torch.ones(3, 1, device="npu")).cpu(), x.cpu())
    assert [text.split()[0] for text in said] == [GATE, "npu_moe_token_permute"]
    spoilt, agree = compare_kernels()
    return agree, {line.split()[0] for line in spoilt if "FAILED" in line}


def gradient_of(function, x):
    return torch.autograd.grad(function(x).sum(), x)[0]


def test_our_layers_and_the_report_notice_broken_kernels(npu_ranks):
    ((agree, failed),) = npu_ranks.run(1, broken_layers_and_report)
    assert not agree and failed >= {*ALL, "npu_moe_token_permute"}


class OwnNorm(llama.LlamaRMSNorm):
    pass


def doubled(forward, x):
    return 2 * forward(x)


def customised():
    """Of its norms only the last is as it was. Of its MLPs, one has a hook on its activation."""
    model = tiny.tied()
    first, second = model.model.layers
    first.input_layernorm.__class__ = second.input_layernorm.__class__ = OwnNorm
    for each in (first.post_attention_layernorm, second.post_attention_layernorm):
        each.forward = functools.partial(doubled, each.forward)
    first.mlp.act_fn.register_forward_hook(lambda _, __, output: output + 1)
    second.mlp.register_forward_hook(lambda _, __, output: output / 2)
    model.model.norm.register_forward_pre_hook(lambda _, given: given[0] + 1)
    return model


@pytest.mark.slow
def test_hooks_subclasses_and_patched_forwards_hold(npu_ranks):
    counts, _ = check(npu_ranks, 1, short(customised), {"strategy": STAGE_3})
    assert (counts[NORM], counts[GATE]) == (2, 2)


def watch_on_rank_0(model):
    """The hook is gone when backward runs the layer again."""
    if torch.distributed.get_rank() == 0:
        activation, handles = model.model.layers[0].mlp.act_fn, []
        model.register_forward_pre_hook(lambda *_: handles.append(activation.register_forward_hook(lambda *_: None)))
        model.register_forward_hook(lambda *_: handles.pop().remove())


@pytest.mark.slow
def test_a_hook_that_one_rank_has_for_the_forward_pass_alone(npu_ranks):
    check(npu_ranks, 2, short(), {"strategy": STAGE_3, **RECOMPUTED}, prepare=watch_on_rank_0)


def uses_kernels(model):
    calls().clear()
    with torch.no_grad():
        model.to("npu")(torch.tensor([[3, 4, 5]], device="npu"))
    return set(ALL) & set(calls())


def copy_evaluate_and_close():
    wrapper = lm.CausalLM(tiny.seeded(tiny.tied))
    names = [set(vars(module)) for module in wrapper.modules()]
    evaluation = {"evaluate_dataloaders": DataLoader(tiny.rows(2), 2, collate_fn=lm.pack)}
    trainer = short().trainer_for({}, wrapper, metrics={"perplexity": lm.Perplexity()}, **evaluation)
    (found,) = trainer.evaluator.run().values()
    assert found == pytest.approx(tiny.perplexity_of(tiny.seeded(tiny.tied), tiny.rows(2)), rel=1e-4)
    wrapper.model.generation_config.max_new_tokens = 3
    prompts = tiny.rows(1)[0]["input_ids"][None]
    on_cpu = lm.CausalLM(tiny.seeded(tiny.tied))
    on_cpu.model.generation_config.max_new_tokens = 3
    assert wrapper.evaluate_step(prompts.to("npu")) == on_cpu.evaluate_step(prompts)
    assert uses_kernels(wrapper) == set(ALL) and not uses_kernels(tiny.tied())
    assert b"fastnlp_ds" not in pickle.dumps(wrapper.model) and not uses_kernels(copy.deepcopy(wrapper))

    usual = llama.apply_rotary_pos_emb
    llama.apply_rotary_pos_emb = lambda *given: usual(*given)
    llama.LlamaRMSNorm.forward = lambda self, x: x
    assert uses_kernels(wrapper) == {GATE}
    trainer.driver.close()
    assert not any("forward" in vars(module) for module in wrapper.modules())
    assert set(vars(wrapper.model)) - names[1] <= {"_output_capturing_hooks_installed"}
    calls().clear()
    short().trainer_for({}, wrapper).run()
    assert calls()[GATE]


@pytest.mark.slow
def test_evaluation_uses_them_and_copies_other_models_and_later_patches_do_not(npu_ranks):
    npu_ranks.run(1, copy_evaluate_and_close)


def assert_alike(fused, plain, inputs):
    results = []
    for run, device in ((fused, "npu"), (plain, "cpu")):
        leaves = [each.detach().to(device).requires_grad_() for each in inputs]
        outputs = run(*leaves)
        gradients = torch.autograd.grad(sum(each.float().sin().sum() for each in outputs), leaves)
        results.append([each.cpu() for each in (*outputs, *gradients)])
    tolerance = 1e-4 if all(each.dtype == torch.float32 for each in inputs) else 0.1
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def random_shapes_and_limits():
    chance = random.Random(0)
    torch.manual_seed(0)
    for _ in range(12):
        rows, heads, tokens, size = (chance.choice(each) for each in ((1, 3), (2, 4), (1, 7, 1200), (2, 6)))
        dtype = chance.choice([torch.float32, torch.bfloat16])
        states = [torch.randn(rows, tokens, count, size).to(dtype).transpose(1, 2) for count in (heads, 1)]
        tables = (2 * torch.rand(2, chance.choice([1, rows]), tokens, size) - 1).to(chance.choice([dtype, torch.float]))
        assert_alike(
            lambda *given, tables=tables: rotary.rotate(*given, *tables.to("npu")),
            lambda *given, tables=tables: llama.apply_rotary_pos_emb(*given, *tables),
            states,
        )

    def rotates(rows=1, heads=1, tokens=2, size=4, dtype=torch.float32, learnt=False):
        states = torch.ones(rows, heads, tokens, size, dtype=dtype).to("npu")
        table = torch.ones(1, tokens, size, dtype=dtype).to("npu").requires_grad_(learnt)
        return rotary.rotate(states, states, table, table) is not None

    assert rotates(rows=999) and rotates(heads=999) and rotates(size=894)
    beyond = {"rows": 1000}, {"heads": 1000}, {"size": 896}, {"size": 3}, {"tokens": 0}, {"learnt": True}
    assert not any(rotates(**each) for each in (*beyond, {"dtype": torch.float64}))
    torch.npu.set_compile_mode(jit_compile=True)
    assert not rotates()

    def norms(shape, size=4, dtype=torch.float32):
        return norm.rms_norm(torch.ones(shape, dtype=dtype).to("npu"), torch.ones(size).to("npu"), 0.1) is not None

    assert norms([2, 4]) and norms([1] * 7 + [4]) and gate.can_swiglu(torch.ones(2, device="npu"), 0)
    assert not any([norms([4]), norms([1] * 8 + [4]), norms([0, 4]), norms([2, 4], 1), norms([2, 4], 4, torch.double)])


def test_any_shape_within_the_limits_and_none_beyond(npu_ranks):
    npu_ranks.run(1, random_shapes_and_limits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchs_own_norm_passes_its_proof(dtype):
    assert fault_of(norm.RmsNorm(device=torch.device("cpu"), dtype=dtype, size=4096)) is None


def on_the_cpu(script, as_on_cuda):
    norm.is_offered = (lambda _: True) if as_on_cuda else norm.is_offered
    trainer = script.trainer_for({"strategy": STAGE_3})
    with torch.profiler.profile() if as_on_cuda else contextlib.nullcontext() as profile:
        trainer.run()
    assert not as_on_cuda or "aten::rms_norm" in {event.key for event in profile.key_averages()}
    assert any("forward" in vars(module) for module in trainer.model.modules()) == as_on_cuda
    return splits.whole_weights(trainer)


@pytest.mark.parametrize("as_on_cuda", [False, True])
@pytest.mark.slow
def test_cpu_ranks_are_left_alone_and_torchs_own_norm_trains_alike(cpu_ranks, as_on_cuda):
    script = short(tiny.with_head_norms)
    script.assert_ends_at(cpu_ranks.run(1, on_the_cpu, script, as_on_cuda))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        *((kind, "norm rotary mlp") for kind in ("llama", "mistral", "qwen2", "qwen3", "qwen2_moe")),
        *((kind, "norm rotary") for kind in ("qwen3_moe", "mixtral")),
        ("gemma2", "rotary"),  # its norm adds 1 to the weight, and its MLP has a GELU
        ("olmo2", "mlp"),  # it rounds elsewhere
        ("cohere", "mlp"),  # it pairs neighbours
        ("phi3", "norm"),
    ],
)
def test_only_llamas_own_formulas_are_recognised(kind, expected):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, num_hidden_layers=1)
        )
    tests = {
        "norm": formulas.is_rms_norm,
        "rotary": lambda module: formulas.is_rotating(module) and formulas.has_plain_angles(model),
        "mlp": lambda module: formulas.is_gated_mlp(module) and type(module.act_fn) in formulas.silu_classes(),
    }
    assert [name for name, test in tests.items() if any(map(test, model.modules()))] == expected.split()
    assert not any(test(nn.Linear(1, 1)) for test in tests.values())

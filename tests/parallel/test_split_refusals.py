"""What sequence and tensor parallelism cannot do is refused with the fix, and the memory estimate knows both."""

import copy

import peft
import pytest
import torch
from fastNLP import Callback, Evaluator
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader

import fastnlp_ds
from fastnlp_ds import lm
from fastnlp_ds.commands import cli
from fastnlp_ds.config.options import parse_options
from fastnlp_ds.config.resolve import with_config_keys
from fastnlp_ds.nn import MoE
from fastnlp_ds.tensors import moved
from fastnlp_ds.training.setup.splitting import Split
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers
from tests.support import lm as tiny
from tests.support import splits, toy
from tests.support.pool import reusable
from tests.support.splits import SEQUENCE, TENSOR, Script
from tests.support.toy import STAGE_3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sequence_parallel": True}, "must be a number of ranks"),
        ({"tensor_parallel": 0}, "must be a number of ranks"),
        ({"compile": "inductor"}, "must be True or False"),
        ({"tensor_parallel": 3}, "does not divide the 4 rank"),
        (SEQUENCE | TENSOR, "at once. Keep one"),
        (SEQUENCE | {"config": {"tensor_parallel": {"autotp_size": 2}}}, "at once. Keep one"),
        (TENSOR | {"config": {"tensor_parallel": {"autotp_size": 4}}}, "autotp_size 4. Keep one"),
        ({"config": {"tensor_parallel": {"autotp_size": "two"}}}, "must be a number of ranks"),
    ],
)
def test_options_that_cannot_hold(options, message):
    with pytest.raises(ValueError, match=message):
        with_config_keys(parse_options(options), 4)


def with_unknown_style():
    model = tiny.tied()
    model._tp_plan = model.tp_plan | {"model.layers.*.mlp.up_proj": "packed_colwise"}
    return model


def pruned():
    prune.l1_unstructured((model := tiny.tied()).model.layers[0].mlp.up_proj, "weight", 0.5)
    return model


def prefix_tuned():
    return peft.get_peft_model(tiny.tied(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def with_moe():
    return nn.ModuleList([tiny.tied(), MoE(4, 4, num_experts=2)])


@pytest.mark.parametrize(
    ("options", "build", "message"),
    [
        ({"sequence_parallel": 3}, tiny.tied, "has 4, with 2 for keys and values. Choose 2 or 4"),
        ({"tensor_parallel": 4}, tiny.tied, "num_key_value_heads=2. Choose 2"),
        (TENSOR, tiny.one_key_head, "num_key_value_heads=1. Leave tensor_parallel out"),
        (TENSOR, tiny.absolute, "GPT2LMHeadModel has none"),
        (TENSOR, toy.Toy, "Toy has none"),
        (TENSOR, with_unknown_style, "AutoTP cannot"),
        (TENSOR, tiny.dora, "such as DoRA"),
        (TENSOR, pruned, "neither pruned"),
        (TENSOR, prefix_tuned, "A tuned prefix"),
        (TENSOR, with_moe, "spreads itself"),
        (SEQUENCE, toy.Toy, "Toy holds none"),
        (SEQUENCE, tiny.convolving, "mix tokens outside attention, in Conv1d"),
        (SEQUENCE, tiny.recurrent, "mix tokens outside attention"),
        (SEQUENCE, tiny.with_router_loss, "output_router_logits"),
        (SEQUENCE, tiny.activated_lora, "activated LoRA"),
    ],
)
def test_models_that_cannot_be_split(options, build, message):
    with pytest.raises(ValueError, match=message):
        Split.of(build(), None, parse_options(options))


def test_an_optimizer_of_whole_tensors_cannot_train_slices():
    model = tiny.tied()
    muon = Optimizers([torch.optim.Adafactor(model.model.layers[0].mlp.parameters())])
    with pytest.raises(ValueError, match="Adafactor needs whole tensors.*gate_proj"):
        Split.of(model, muon, parse_options(TENSOR))
    assert Split.of(model, Optimizers([torch.optim.Adafactor(model.model.norm.parameters())]), parse_options(TENSOR))


def shifting():
    """A layer whose MLP mixes tokens, with no module that shows it."""
    model = tiny.tied()
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, args: args[0].cumsum(1))
    return model


def normed_across():
    """A norm without weights over all of an MLP's width, which its plan does not know of."""
    model = tiny.tied()
    model.model.layers[1].mlp.act_fn = nn.Softmax(-1)
    return model


def older():
    return tiny._built("bloom", n_head=2)


@reusable
def try_splitting(build, options):
    model = lm.CausalLM(tiny.seeded(build))
    with pytest.raises(ValueError) as refusal:
        Script().trainer_for(options, model)
    toy.assert_close(toy.weights_of(model.model), toy.weights_of(tiny.seeded(build)), 0)
    trainer = Script(build).trainer_for({}, model)
    trainer.run()
    return str(refusal.value), splits.whole_weights(trainer)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (shifting, SEQUENCE, "other results"),
        (normed_across, TENSOR | {"strategy": STAGE_3}, "other results"),
        (older, SEQUENCE, "BloomForCausalLM cannot run with sequence_parallel=2"),
    ],
)
@pytest.mark.core("build", [shifting])
def test_a_trial_finds_what_a_split_would_change_and_the_model_is_kept(ranks, build, options, message):
    for error, _ in (results := ranks.run(2, try_splitting, build, options)):
        assert message in error
    if build is not shifting:  # whose packed documents mix
        Script(build).assert_ends_at([weights for _, weights in results])


@reusable
def misuse():
    trainer, said = Script().trainer_for(TENSOR), []
    model, ids = trainer.model.model, torch.tensor([[3, 4]], device=trainer.driver.model_device)
    assert model.lm_head.weight.shape == (tiny.VOCABULARY, 16)
    for action in (model.state_dict, lambda: copy.deepcopy(model), lambda: model(ids), model.lm_head.weight.norm):
        with pytest.raises(RuntimeError) as refusal:
            action()
        said.append(str(refusal.value))
    shapes = [p.shape for group in trainer.optimizers.param_groups for p in group["params"]]
    state = {at: {"momentum_buffer": torch.arange(1.0 * s.numel()).view(s)} for at, s in enumerate(shapes)}
    trainer.optimizers.load_state_dict(trainer.optimizers.state_dict() | {"state": state})
    trainer.driver.barrier()
    toy.assert_close(moved(trainer.optimizers.state_dict()["state"], "cpu"), state, 0)
    with pytest.raises(RuntimeError, match="would hold slices"):
        trainer.driver.model.save_checkpoint("unused")
    with trainer.driver.weights():
        logits = model(ids).logits.detach().cpu() if trainer.driver.global_rank == 1 else None
    return said, logits


def test_slices_are_never_taken_for_the_weights(ranks):
    _, (said, logits) = ranks.run(2, misuse)
    assert all("trainer.driver.weights()" in message for message in said)
    toy.assert_close(logits, tiny.seeded(tiny.tied)(torch.tensor([[3, 4]])).logits.detach())


class Penalised(lm.CausalLM):
    def train_step(self, input_ids, labels, **inputs):
        return {"loss": super().train_step(input_ids, labels, **inputs)["loss"] + self.model.lm_head.weight.norm()}


class ByRank(Callback):
    def on_train_batch_begin(self, trainer, batch, indices):
        batch["input_ids"] = batch["input_ids"].roll(trainer.driver.global_rank, 1)


def by_rank():
    return [ByRank()]


def evaluate_own_rows():
    model = lm.CausalLM(tiny.seeded(tiny.tied))
    evaluator = Evaluator(model, DataLoader([0]), driver="torch", deepspeed_kwargs=SEQUENCE)
    loader = DataLoader(tiny.rows(4)[evaluator.driver.global_rank :: 2], collate_fn=lm.pack)
    Evaluator(model, loader, {"p": lm.Perplexity()}, driver=evaluator.driver, use_dist_sampler=False).run()


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ((splits.train, Script(wrapper=Penalised), TENSOR), "use the optimizer's weight_decay"),
        ((splits.train, Script(callbacks=by_rank), TENSOR), "given the model different inputs"),
        ((evaluate_own_rows,), "choose a rank's data by rank // 2"),
    ],
)
@pytest.mark.slow
def test_a_pass_that_would_be_wrong_fails_on_every_rank(ranks, job, message):
    assert all(message in outcome.error for outcome in ranks.attempt(2, *job))


def test_the_estimate_counts_a_ranks_slices():
    with torch.device("meta"):
        model = tiny._built("llama", hidden_size=1024, num_attention_heads=8, intermediate_size=4096)
    whole, sequence, tensor = (
        fastnlp_ds.estimate_memory(model, devices=4, accelerator="cuda", **split) for split in ({}, SEQUENCE, TENSOR)
    )
    numel = sum(parameter.numel() for parameter in model.parameters())
    assert sequence == whole
    assert tensor["deepspeed_stage_0"].device_bytes == pytest.approx(
        whole["deepspeed_stage_0"].device_bytes / 2, rel=0.01
    )
    assert whole["deepspeed_stage_2"].device_bytes - tensor["deepspeed_stage_2"].device_bytes > 4 * numel / 2 * 0.99


def test_plan_takes_the_splits(capsys):
    assert cli.main(["plan", "7B", "--devices", "8", "--tensor-parallel", "4"]) == 0
    assert "tensor_parallel=4 they are 2 replica(s) of 4 ranks" in capsys.readouterr().out
    assert cli.main(["plan", "7B", "--devices", "8", "--sequence-parallel", "3"]) == 1
    assert "does not divide the 8 rank(s)" in capsys.readouterr().err

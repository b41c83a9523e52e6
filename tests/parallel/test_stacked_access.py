"""Under `expert_parallel`, what users read, evaluate and store is the whole model, and a rank holds only its part."""

import copy
import os
from unittest import mock

import pytest
import torch
import transformers
from fastNLP import Callback, Evaluator
from torch.utils.data import DataLoader

import fastnlp_ds
from fastnlp_ds import lm
from fastnlp_ds.commands import cli
from fastnlp_ds.config.options import parse_options
from fastnlp_ds.config.resolve import with_config_keys
from fastnlp_ds.nn import MoE
from fastnlp_ds.parallel import stacked_experts
from fastnlp_ds.zero.attributes import shard_of
from fastnlp_ds.zero.optimizer.user_optimizer import Optimizers
from fastnlp_ds.zero.stage3 import partitioning
from tests.support import lm as tiny
from tests.support import splits, toy
from tests.support.pool import reusable
from tests.support.splits import Script, spread
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3

STREAMING = {"config": {"zero_optimization": {"stage": 3, "stage3_max_live_parameters": 10}}, "expert_parallel": 2}


def preferring():
    """Its policy has moved away from its reference."""
    model = tiny.seeded(tiny.lora_on_experts)
    model.generation_config.update(max_new_tokens=9, eos_token_id=list(range(0, tiny.VOCABULARY, 5)))
    wrapper = lm.DPO(model)
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter.mul_(1.5)
    return wrapper


def pairs():
    return DataLoader(tiny.rows(3, pairs=True), 1, collate_fn=lm.pack)


def prompts():
    return DataLoader([{"input_ids": row["input_ids"][:4]} for row in tiny.rows(5)], 1, collate_fn=lm.pack)


@reusable
def evaluate(options):
    evaluator = Evaluator(preferring(), pairs(), {"p": lm.Perplexity()}, "torch", deepspeed_kwargs=options, verbose=0)
    rewards = [row["chosen_reward"].item() for row in evaluator.driver.predict(pairs())]
    answers = [row["generated"] for row in evaluator.driver.predict(prompts())]
    results = evaluator.run()
    alone = evaluator.run() if os.environ["RANK"] == "0" and "config" not in options else None
    evaluator.driver.barrier()
    assert alone in (None, pytest.approx(results))
    return rewards, answers


@pytest.mark.parametrize("num_ranks", [2, 4])
@pytest.mark.parametrize("options", [spread(STAGE_2), spread(STAGE_3), STREAMING], ids=["2", "3", "streaming"])
@pytest.mark.core(("options", "num_ranks"), [(spread(STAGE_2), 2)])
def test_ranks_with_unequal_work_evaluate_and_generate(ranks, options, num_ranks):
    model = preferring().eval()
    with torch.no_grad():
        rewards = [model.evaluate_step(**batch)["chosen_reward"].item() for batch in pairs()]
        answers = [model.evaluate_step(**batch)["generated"][0] for batch in prompts()]
    assert len(set(map(len, answers))) > 1 and min(map(abs, rewards)) > 1e-3
    for found in ranks.run(num_ranks, evaluate, options):
        assert found == (pytest.approx(rewards, abs=1e-4), answers)


class Meddling(Callback):
    """It makes an adversarial pass, edits experts by their number, and has rank 0 alone run the model."""

    def on_train_batch_begin(self, trainer, batch, indices):
        self.batch, self.experts = batch, trainer.model.model.model.layers[1].mlp.experts

    def on_after_backward(self, trainer):
        weight = self.experts.down_proj
        kept = weight.data.clone()
        weight.data.add_(0.1 * weight.grad / weight.grad.norm())
        trainer.driver.backward(trainer.train_step(self.batch)["loss"])
        weight.data = kept

    def on_before_optimizers_step(self, trainer, optimizers):
        self.experts.gate_up_proj.grad[3:6] = 0
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)

    def on_after_optimizers_step(self, trainer, optimizers):
        model = trainer.model.model
        ids = torch.arange(3, 9, device=model.device)[None]
        with torch.no_grad():
            self.experts.down_proj[7] += 0.01 * model(ids).logits.mean() + 0.1 * self.experts.down_proj[0]
            if trainer.driver.global_rank == 0:
                toy.assert_close(model(ids).logits, copy.deepcopy(model)(ids).logits)


def meddling():
    return [Meddling()]


@reusable
def train(script, options):
    return splits.train(script, options)


@pytest.mark.parametrize("num_ranks", [2, 4])
@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.slow
def test_callbacks_see_and_edit_all_experts(ranks, strategy, num_ranks):
    script = Script(tiny.qwen_moe, tiny.padded, callbacks=meddling, accumulation=1)
    script.assert_ends_at(ranks.run(num_ranks, train, script, spread(strategy)))


LAYOUTS = {
    "2 at stage 0": (2, spread(STAGE_0)),
    "2 of 4 at stage 3": (4, spread(STAGE_3)),
    "4 at stage 1": (4, spread(STAGE_1, 4, async_save=True)),
    "2 at stage 2": (2, spread(STAGE_2)),
    "none at stage 3": (2, {"strategy": STAGE_3}),
    "alone": (1, {"strategy": STAGE_0}),
}


@pytest.mark.parametrize("build", [tiny.deepseek, tiny.lora_on_experts])
@pytest.mark.parametrize(
    ("first", "then"),
    [("2 at stage 0", "4 at stage 1"), ("2 of 4 at stage 3", "alone"), ("none at stage 3", "2 at stage 2")],
)
@pytest.mark.slow
def test_a_checkpoint_resumes_with_another_number_or_none(ranks, tmp_path, first, then, build):
    script = Script(build, optimizer=splits.adamw)
    ranks.run(LAYOUTS[first][0], splits.save, script, LAYOUTS[first][1], tmp_path)
    script.assert_ends_at(ranks.run(LAYOUTS[then][0], splits.resume, script, LAYOUTS[then][1], tmp_path))


@reusable
def store(script, options, folder):
    trainer = script.trainer_for(options)
    trainer.run()
    trainer.driver.save_pretrained(folder, merge=True)
    with pytest.raises(RuntimeError, match="slice of this|sharded over the ranks"):
        trainer.model.state_dict()
    trainer.driver.close()
    assert not any("forward" in vars(module) for module in trainer.model.modules())
    return toy.weights_of(trainer.model.model)


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.parametrize("build", [tiny.mixtral, tiny.lora_on_experts])
@pytest.mark.slow
def test_save_pretrained_and_close_give_the_whole_model(ranks, tmp_path, strategy, build):
    script, ids = Script(build), torch.arange(3, 12)[None]
    script.assert_ends_at(ranks.run(2, store, script, spread(strategy), tmp_path))
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    toy.assert_close(opened(ids).logits, script.reference()(ids).logits, 1e-4)


def deep():
    return tiny.qwen_moe(num_hidden_layers=6)


@reusable
def load_sharded(options, folder):
    """The weights after training, and the largest share of all experts that this rank has held on the way."""
    stacks, shares = [], []
    original = partitioning.is_waiting

    def is_waiting(value):
        with torch._C.DisableTorchFunction():
            held = sum(shard_of(weight).numel() for weight in stacks if weight.ndim == 3 or original(weight))
        shares.append(held / (6 * 8 * 16 * 24))
        return original(value)

    with mock.patch.object(partitioning, "_WHOLE_BYTES", 0), mock.patch.object(partitioning, "is_waiting", is_waiting):
        noting = partitioning.on_each_parameter(lambda weight: weight.ndim == 3 and stacks.append(weight))
        with fastnlp_ds.sharded_init(deepspeed_kwargs=options), noting:
            model = lm.CausalLM(transformers.AutoModelForCausalLM.from_pretrained(folder).train())
        trainer = Script(deep).trainer_for({}, model)
    trainer.run()
    return splits.whole_weights(trainer), max(shares)


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3, "auto"])
@pytest.mark.repeats("deepspeed_stage_0", "auto")
@pytest.mark.slow
def test_under_sharded_init_no_rank_ever_holds_all_experts(ranks, tmp_path, strategy):
    tiny.seeded(deep).save_pretrained(tmp_path)
    weights, shares = zip(*ranks.run(2, load_sharded, spread(strategy), tmp_path), strict=True)
    Script(deep).assert_ends_at(weights)
    assert 0.5 <= max(shares) < 0.7


def mostly_experts():
    return tiny.qwen_moe(moe_intermediate_size=2048)


@reusable
def choose(free_bytes):
    room = mock.patch("fastnlp_ds.devices.accelerator.Accelerator.free_bytes", lambda *_: free_bytes)
    with room, mock.patch("fastnlp_ds.config.memory._KERNEL_BYTES", 0):
        driver = Script(mostly_experts, optimizer=splits.adamw).trainer_for({"strategy": "auto"}).driver
    return driver.strategy, driver.runtime.layers.expert_parallel


@pytest.mark.slow
def test_auto_spreads_experts_that_it_would_otherwise_gather(cpu_ranks):
    assert cpu_ranks.run(2, choose, 2**30)[0] == (STAGE_1, None)
    strategy, size = cpu_ranks.run(2, choose, 16 * 2**20)[0]
    assert size == 2 and strategy != STAGE_3


def test_plan_counts_it(tmp_path, capsys):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_experts": 128, "moe_intermediate_size": 768}
    transformers.Qwen3MoeConfig(architectures=["Qwen3MoeForCausalLM"], **sizes).save_pretrained(tmp_path)
    alone, shared = (
        fastnlp_ds.estimate_memory(tmp_path, devices=8, accelerator="cuda", precision="bf16", expert_parallel=size)
        for size in (None, 8)
    )
    num_experts = 48 * 128 * 3 * 2048 * 768
    assert alone[STAGE_2].device_bytes - shared[STAGE_2].device_bytes == pytest.approx(
        2 * num_experts * 7 / 8, rel=0.02
    )
    arguments = ["plan", str(tmp_path), "--devices", "32", "--precision", "bf16", "--memory", "64"]
    assert cli.main(arguments) == cli.main([*arguments, "--expert-parallel", "8"]) == 0
    printed = capsys.readouterr().out
    assert "would choose 'deepspeed_stage_1' with expert_parallel=32" in printed
    assert f"With expert_parallel=8, {num_experts:,} of them are spread" in printed


@pytest.mark.parametrize(
    ("build", "devices", "size", "message"),
    [
        (tiny.qwen_moe, 6, 3, r"both the 6 rank\(s\) and a layer's 8 experts. These numbers do: 1, 2\."),
        (tiny.qwen_moe, 4, 8, r"These numbers do: 1, 2, 4\."),
        (lambda: 30e9, 8, 8, "Give the model's name or folder"),
        (tiny.tied, 2, 2, "this one has none"),
        (lambda: MoE(4, 4, num_experts=6), 4, 4, r"These numbers do: 1, 2\."),
    ],
)
def test_a_number_that_does_not_fit_is_refused_with_those_that_do(build, devices, size, message):
    with pytest.raises(ValueError, match=message):
        fastnlp_ds.estimate_memory(build(), devices=devices, expert_parallel=size)


def autoep(**section):
    return {"config": {"expert_parallel": section}}


def test_a_config_can_ask_for_it():
    def size_for(options):
        return with_config_keys(parse_options(options), 4).expert_parallel

    assert size_for(autoep(enabled=True, autoep_size=2, preset_model="mixtral", route_scale=1.0)) == 2
    assert size_for(autoep(enabled="false", autoep_size=2)) is size_for(autoep(autoep_size=2)) is None
    for options, message in [
        (autoep(enabled=True, autoep_size=2) | {"expert_parallel": 4}, "autoep_size 2. Keep one"),
        (autoep(enabled=True, autoep_szie=2), "Did you mean 'autoep_size'"),
        (autoep(enable=True, autoep_size=2), "Did you mean 'enabled'"),
        (autoep(enabled=True, autoep_size=2, top_k=1), "keeps its own router"),
        ({"expert_parallel": 2, "tensor_parallel": 2}, "cannot be combined"),
        ({"expert_parallel": 0}, "must be a number of ranks"),
    ]:
        with pytest.raises(ValueError, match=message):
            size_for(options)


def test_experts_that_might_compute_something_else_are_refused():
    model = tiny.qwen_moe()
    experts = model.model.layers[1].mlp.experts
    with pytest.raises(ValueError, match="Adafactor needs whole tensors, and expert_parallel"):
        stacked_experts.check(model, Optimizers([torch.optim.Adafactor(experts.parameters())]))
    experts.forward = lambda *given: 2 * type(experts).forward(experts, *given)
    with pytest.raises(ValueError, match="model.layers.1.mlp.experts: their forward has been replaced"):
        stacked_experts.check(model, None)


@reusable
def refused():
    with pytest.raises(ValueError, match="These numbers do: 1, 2"):
        Script(tiny.mixtral).trainer_for({"expert_parallel": 4})
    trainer = Script(tiny.lora_on_experts).trainer_for(spread(STAGE_1))
    with pytest.raises(ValueError, match="must agree on the adapters"), torch.no_grad():
        model = trainer.model.model
        with model.disable_adapter() if trainer.driver.global_rank else torch.no_grad():
            model(torch.tensor([[3, 4]], device=model.device))


def test_a_trainer_refuses_a_bad_number_and_ranks_with_other_adapters(ranks):
    ranks.run(2, refused)

"""DPO's reference is the model as it was given or loaded, and stays so."""

import copy
import math
import pickle
import random
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

import fastnlp_ds
from fastnlp_ds import lm
from fastnlp_ds.commands.cli import main
from tests.support import lm as tiny
from tests.support import splits, toy
from tests.support.pool import reusable
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3

# What the release saved after one step of DPO on `pairs(4)`, from `tiny.lora` and `tiny.tied` with seed 0.
RELEASED = Path(__file__).with_name("released_dpo")
STREAMING = {"stage": 3, "stage3_max_live_parameters": 10, "stage3_param_persistence_threshold": 0}
STREAMING = {"config": {"zero_optimization": STREAMING}}
LOG_2 = pytest.approx(math.log(2), abs=1e-6)


def pairs(count=8):
    return tiny.rows(count, pairs=True)


def pissa():
    return tiny.lora(init_lora_weights="pissa")


def two_adapters():
    model = tiny.lora()
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    return model


def injected():
    model = tiny.tied()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], init_lora_weights=False))
    return model


def trained_outside():
    """Its head, which is also its embedding, and a norm."""
    model = tiny.lora()
    model.base_model.model.lm_head.requires_grad_()
    model.base_model.model.model.norm.requires_grad_()
    return model


def on_tokens():
    return tiny.lora(trainable_token_indices=[5, 7, 9])


ADAPTED = [pissa, two_adapters, injected, trained_outside, on_tokens, tiny.dora, tiny.lora_and_head, tiny.prompt_tuned]


def loss_of(wrapper):
    return wrapper.train_step(**lm.pack(pairs(3)))["loss"].item()


def plain_loss(model, frozen):
    loss = tiny.PlainDPO(model, frozen).train_step(**tiny.padded(pairs(3)))["loss"].item()
    assert loss != pytest.approx(math.log(2), abs=1e-4)
    return pytest.approx(loss, abs=1e-5)


def move(model):
    for parameter in model.parameters():
        parameter.data.add_(0.1 * parameter.requires_grad * torch.randn_like(parameter))
    return model


@pytest.mark.parametrize("build", ADAPTED)
def test_it_is_the_model_as_given_and_holds_only_what_is_trained(build):
    model = move(tiny.seeded(build))
    frozen, wrapper = copy.deepcopy(model), lm.DPO(model)
    assert loss_of(wrapper) == LOG_2
    held = sum(p.numel() for p in wrapper.reference.parameters())
    assert held == sum(p.numel() for p in model.parameters() if p.requires_grad)
    move(model)
    assert loss_of(wrapper) == plain_loss(model, frozen)
    assert loss_of(copy.deepcopy(wrapper)) == loss_of(wrapper)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["", "model.layers.0"])
@pytest.mark.repeats("model.layers.0")
def test_it_does_not_follow_a_model_whose_forward_is_compiled(path):
    model, plain, frozen = (tiny.seeded(tiny.tied) for _ in range(3))
    part = model.get_submodule(path)
    part.forward = torch.compile(part.forward, backend="eager")
    wrapper = lm.DPO(model)
    plain.load_state_dict(move(model).state_dict())
    assert loss_of(wrapper) == plain_loss(plain, frozen)


def test_an_adapter_may_be_unfrozen_later_and_the_base_may_not():
    model = tiny.seeded(tiny.lora).requires_grad_(False)
    frozen, wrapper = copy.deepcopy(model), lm.DPO(model)
    model.set_requires_grad("default")
    assert loss_of(pickle.loads(pickle.dumps(wrapper))) == LOG_2
    move(model)
    assert loss_of(wrapper) == plain_loss(model, frozen)
    model.base_model.model.model.norm.requires_grad_()
    with pytest.raises(RuntimeError, match=r"norm\.weight became trainable after DPO was made"):
        loss_of(wrapper)


@pytest.mark.parametrize("seed", range(12))
def test_load_state_dict_takes_the_reference_from_the_file_or_else_from_its_model(seed):
    draw = random.Random(seed)
    build = [tiny.tied, tiny.lora, trained_outside][seed % 3]
    saved = (lm.DPO if seed % 4 == 0 else lm.CausalLM)(tiny.seeded(build, 1))
    users = tiny.seeded(tiny.tied, 2) if seed % 4 == 1 else None
    frozen = copy.deepcopy(users or saved.model)
    if isinstance(saved, lm.DPO):
        move(saved.model)
    wrapper, state = lm.DPO(tiny.seeded(build), users), copy.deepcopy(saved).state_dict()
    lm.CausalLM(tiny.seeded(build)).load_state_dict(state)
    if draw.random() < 0.5:
        wrapper.load_state_dict(state, assign=draw.random() < 0.5)
    else:
        torch.nn.ModuleDict({"a": wrapper}).load_state_dict({f"a.{key}": value for key, value in state.items()})
    toy.assert_close(wrapper.model.state_dict(), saved.model.state_dict(), 0)
    move(wrapper.model)
    assert loss_of(wrapper) == plain_loss(wrapper.model, frozen)


def test_a_pickle_from_the_release_has_its_adapter_off():
    wrapper = lm.DPO(tiny.seeded(tiny.lora))
    del wrapper.reference, wrapper._made_its_reference
    wrapper.reference = None
    assert loss_of(pickle.loads(pickle.dumps(wrapper))) == plain_loss(
        wrapper.model, tiny.without_adapter(wrapper.model)
    )


def rewards_in(trainer):
    predicted = trainer.driver.predict(torch.utils.data.DataLoader(pairs(3), 2, collate_fn=lm.pack))
    return [each["chosen_reward"].item() for each in predicted]


def plain_rewards(model, frozen):
    after, before = (tiny.log_likelihoods(each, tiny.padded(pairs(3))) for each in (model, frozen))
    assert (after - before).abs().max() > 0.01
    return pytest.approx((0.1 * (after - before)).tolist(), abs=1e-4)


@reusable
def train_and_resume(build, options, folder):
    """The resumed script starts from other weights, and loads the trained ones itself."""
    first = tiny.trainer_for(lm.DPO(tiny.seeded(build)), pairs(), options, 4 if "tensor_parallel" in options else 2)
    at_start = rewards_in(first)
    first.run()
    first.save_checkpoint(folder / "checkpoint")
    first.driver.save_model(folder / "part.pt", trainable_only=True)
    first.driver.save_pretrained(folder / "adapter")
    found = [rewards_in(first)]
    first.driver.load_model(folder / "part.pt")
    first.driver.load_model(folder / "checkpoint", trainable_only=True)
    found.append(rewards_in(first))
    first.driver.close()
    second = tiny.trainer_for(lm.DPO(move(tiny.seeded(build))), pairs(), options)
    trained = {key: value for key, value in first.model.state_dict().items() if key.startswith("model.")}
    second.load_checkpoint(
        folder / "checkpoint", resume_training=False, model_load_fn=lambda _: second.model.load_state_dict(trained)
    )
    found.append(rewards_in(second))
    second.load_checkpoint(folder / "checkpoint", resume_training=False)
    return at_start, [*found, rewards_in(second)], toy.weights_of(first.model.model)


CASES = {
    "stage 0": (two_adapters, {"strategy": STAGE_0}),
    "stage 1": (injected, {"strategy": STAGE_1}),
    "stage 2": (pissa, {"strategy": STAGE_2}),
    "stage 3": (trained_outside, STREAMING),
    "stage 3, DoRA": (tiny.dora, STREAMING),
    "stage 3, injected": (injected, STREAMING),
    "stage 3, a saved head": (tiny.lora_and_head, {"strategy": STAGE_3, "activation_checkpointing": True}),
    "stage 3, no adapter": (tiny.tied, {"strategy": STAGE_3}),
    "tensor parallel": (tiny.lora_everywhere, {"strategy": STAGE_2} | splits.TENSOR),
    "stage 3, tensor parallel": (tiny.lora_everywhere, {"strategy": STAGE_3} | splits.TENSOR),
}


REPEATS = ["stage 1", *(case for case in CASES if case.startswith("stage 3, "))]


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.soak] * (case in REPEATS)) for case in CASES])
@pytest.mark.core("case", ["stage 0"])
def test_it_lasts_through_training_saves_and_a_resume(ranks, tmp_path, case):
    build, options = CASES[case]
    at_start, found, weights = ranks.run(2, train_and_resume, build, options, tmp_path)[0]
    model = tiny.trained_plainly(tiny.PlainDPO(tiny.seeded(build), tiny.seeded(build)), pairs())
    toy.assert_close(weights, toy.weights_of(model), 1e-5)
    assert at_start == [0] * 3
    assert found == [plain_rewards(model, tiny.seeded(build))] * 4
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported")]) == 0
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported" / "merged"), "--merge"]) == 0
    files = [*tmp_path.glob("adapter/**/*.safetensors"), *tmp_path.glob("exported/**/*.safetensors")]
    assert len(files) > 2 and not any("reference" in key for file in files for key in load_file(file))


@reusable
def begin_from_shards(build):
    """First from those that `sharded_init` has left, and then from those of the Trainer that is still open."""
    options, found = {"strategy": STAGE_3}, []
    with fastnlp_ds.sharded_init(deepspeed_kwargs=options):
        model = tiny.seeded(build)
    for _ in range(2):
        trainer = tiny.trainer_for(lm.DPO(model), pairs(4), options)
        trainer.run()
        found.append(rewards_in(trainer))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("build", [tiny.lora_and_head, pytest.param(tiny.tied, marks=pytest.mark.soak)])
def test_it_is_copied_from_a_model_that_is_sharded(ranks, build):
    model, expected = tiny.seeded(build), []
    for _ in range(2):
        frozen = copy.deepcopy(model)
        expected.append(plain_rewards(tiny.trained_plainly(tiny.PlainDPO(model, frozen), pairs(4)), frozen))
    assert ranks.run(2, begin_from_shards, build)[0] == expected


@reusable
def begin_in_16_bits(options):
    trainer = tiny.trainer_for(lm.DPO(tiny.seeded(tiny.lora_and_head)), pairs(), options | {"precision": "bf16"})
    at_start = rewards_in(trainer)
    trainer.run()
    return at_start, rewards_in(trainer)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"strategy": STAGE_2}, STREAMING], ids=["stage 2", "stage 3"])
def test_in_bf16_it_is_rounded_as_the_model_is(ranks, options):
    at_start, at_end = ranks.run(2, begin_in_16_bits, options)[0]
    assert at_start == [0] * 3 and all(at_end)


@reusable
def load_what_causal_lm_saved(build, options, folder):
    trainer = tiny.trainer_for(lm.CausalLM(tiny.seeded(build)), tiny.rows(4), options)
    trainer.run()
    trainer.save_model(folder / "model")
    trainer.save_checkpoint(folder / "checkpoint")
    trainer.driver.save_pretrained(folder / "pretrained")
    trainer.driver.save_model(folder / "part.pt", trainable_only=True)
    trainer.driver.close()
    found = []
    for users in (None, tiny.seeded(tiny.tied, 2)):
        trainer = tiny.trainer_for(lm.DPO(tiny.seeded(build), users), pairs(), options)
        trainer.driver.save_model(folder / "first.pt")
        for name in ("model", "checkpoint", "pretrained", "part.pt"):
            trainer.driver.load_model(folder / "first.pt")
            assert not trainer.driver.load_model(folder / name).unexpected_keys
            found.append(rewards_in(trainer))
        trainer.driver.load_model(folder / "first.pt")
        trainer.load_model(folder / "model")
        trainer.run()
        found.append(rewards_in(trainer))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (tiny.tied, {"strategy": STAGE_1}),
        (tiny.lora_and_head, {"strategy": STAGE_2}),
        pytest.param(tiny.tied, STREAMING, marks=pytest.mark.soak),
    ],
)
def test_a_model_from_causal_lm_becomes_the_reference_unless_one_was_passed(ranks, tmp_path, build, options):
    found = ranks.run(2, load_what_causal_lm_saved, build, options, tmp_path)[0]
    tuned, users = tiny.trained_plainly(tiny.Plain(tiny.seeded(build)), tiny.rows(4)), tiny.seeded(tiny.tied, 2)
    expected = []
    for frozen, at_start in ((tuned, [0] * 3), (users, plain_rewards(tuned, users))):
        model = tiny.trained_plainly(tiny.PlainDPO(copy.deepcopy(tuned), frozen), pairs())
        expected += [*[at_start] * 4, plain_rewards(model, frozen)]
    assert found == expected
    assert "lacks" not in ranks.outputs[0]


@reusable
def resume_the_releases(build, name, folder):
    """The second resume is from a checkpoint of this run."""
    found = []
    for origin, n_epochs in ((RELEASED / name, 2), (folder, 3)):
        trainer = tiny.trainer_for(lm.DPO(tiny.seeded(build, 1)), pairs(4), {"strategy": STAGE_2}, n_epochs=n_epochs)
        trainer.run(resume_from=str(origin))
        trainer.save_checkpoint(folder)
    found.append(rewards_in(trainer))
    for origin in RELEASED.glob(f"{name}*"):
        trainer = tiny.trainer_for(lm.DPO(tiny.seeded(build, 1)), pairs(4), {"strategy": STAGE_3})
        assert trainer.driver.load_model(origin) == ([], [])
        found.append(rewards_in(trainer))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("build", "name"), [(tiny.lora, "adapter"), (tiny.tied, "whole")])
def test_what_the_release_saved_keeps_the_reference_that_it_had(ranks, tmp_path, build, name):
    resumed, *loaded = ranks.run(2, resume_the_releases, build, name, tmp_path)[0]
    frozen = tiny.without_adapter(tiny.seeded(build)) if name == "adapter" else tiny.seeded(build)
    first, third = (tiny.trained_plainly(tiny.PlainDPO(tiny.seeded(build), frozen), pairs(4) * n) for n in (1, 3))
    assert resumed == plain_rewards(third, frozen)
    assert loaded and loaded == [plain_rewards(first, frozen)] * len(loaded)

"""`save_model` writes what plain PyTorch reads, and `load_model` reads the usual files into a live engine."""

import dataclasses
import io
import os

import pytest
import safetensors.torch
import torch
from fastNLP import Accuracy, Evaluator
from torch.utils.data import DataLoader

from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.models import state_dicts
from tests.support import toy
from tests.support.models import Tangled
from tests.support.pool import reusable
from tests.support.toy import STAGE_0, STAGE_2, STAGE_3, STAGES, STRATEGIES, Job

FILE = "fastnlp_model.pkl.tar"


@reusable
def save_every_way(job, folder):
    trainer, buffer = job.new_trainer(), io.BytesIO(b"x" * 10**5)
    trainer.run()
    trainer.save_model(folder / "default")
    trainer.save_model(buffer, only_state_dict=True)
    trainer.save_model(folder / "own", model_save_fn=lambda to: torch.save(trainer.model.state_dict(), to / "own.pt"))
    return toy.weights_of(trainer.model), buffer.getvalue()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core("strategy", [STAGE_0, STAGE_2, STAGE_3])
def test_saved_models_load_without_deepspeed(ranks, tmp_path, strategy):
    job = Job(strategy=strategy, model=Tangled, n_epochs=1)
    (weights, first), (_, second) = ranks.run(2, save_every_way, job, tmp_path)
    for source in (tmp_path / "default" / FILE, tmp_path / "own/own.pt", io.BytesIO(first), io.BytesIO(second)):
        model = dataclasses.replace(job, seed=1).new_model()
        model.load_state_dict(torch.load(source, "cpu" if "own.pt" in str(source) else None))
        toy.assert_close(toy.weights_of(model), weights, 0)
        toy.assert_close(model.offset, job.new_model().offset, 0)


@reusable
def load_every_way_then_train(job, folder):
    wanted, recorder = job.new_model(), toy.Recorder()
    trainer = dataclasses.replace(job, seed=1).new_trainer(recorder)
    trainer.save_model(folder / "other")
    own = {"model_load_fn": lambda at: trainer.model.load_state_dict(torch.load(at / FILE))}
    sources = [("plain", {}), ("whole", {}), ("tensors", {}), ("tensors/model.safetensors", {}), ("plain", own)]
    for source, arguments in [(io.BytesIO((folder / "plain" / FILE).read_bytes()), {}), *sources]:
        trainer.load_model(folder / "other")
        trainer.load_model(folder / source if isinstance(source, str) else source, **arguments)
        toy.assert_close(toy.weights_of(trainer.model), toy.weights_of(wanted), 0)
    trainer.run()
    return toy.weights_of(trainer.model), recorder.batches


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core("strategy", ["deepspeed_stage_2_offload", STAGE_3])
def test_loaded_weights_are_the_ones_that_train(ranks, tmp_path, strategy):
    job = Job(strategy=strategy, model=Tangled, n_epochs=1)
    model = job.new_model()
    for name, content in (("plain", model.state_dict()), ("whole", model)):
        (tmp_path / name).mkdir()
        torch.save(content, tmp_path / name / FILE)
    (tmp_path / "tensors").mkdir()
    safetensors.torch.save_model(model, tmp_path / "tensors/model.safetensors")
    toy.assert_like_plain(ranks.run(2, load_every_way_then_train, job, tmp_path), job)


def load_what_is_no_model(folder):
    trainer = Job(strategy=STAGE_3).new_trainer()
    before = toy.weights_of(trainer.model)
    for name, error, message in [
        ("missing", FileNotFoundError, "missing"),
        ("empty", CheckpointError, "holds no model"),
        ("cut.pt", CheckpointError, "Cannot read .*cut.pt: it is truncated"),
        ("code.pt", CheckpointError, "would run its code"),
        ("other.pt", CheckpointError, "lacks .*head.bias"),
    ]:
        with pytest.raises(error, match=message):
            trainer.load_model(folder / name)
    toy.assert_close(toy.weights_of(trainer.model), before, 0)
    trainer.load_model(folder / "other.pt", strict=False)
    toy.assert_close(toy.weights_of(trainer.model), before | {"scale": torch.zeros(1)}, 0)


def test_a_refused_load_leaves_the_model_as_it_was(ranks, tmp_path):
    (tmp_path / "empty").mkdir()
    torch.save({"scale": torch.zeros(1)}, tmp_path / "other.pt")
    torch.save({"scale": os.path.join}, tmp_path / "code.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "other.pt").read_bytes()[:-40])
    ranks.run(2, load_what_is_no_model, tmp_path)


@reusable
def load_parts(job):
    trainer, state = job.new_trainer(), dataclasses.replace(job, seed=1).new_model().state_dict()

    def load(content, *, strict=False):
        buffer = io.BytesIO()
        torch.save(content, buffer)
        with trainer.driver.runtime.access.paused("a test"):
            return state_dicts.load_model(trainer.driver.runtime, buffer, strict=strict, trainable_only=False)

    partial = io.BytesIO()
    trainer.save_model(partial, trainable_only=True)
    trainable, emptied = (torch.load(io.BytesIO(partial.getvalue())) for _ in range(2))
    for key in emptied.keys() - {"offset"}:
        del emptied[key]
    for content, message in [
        ({}, "none of the model's parameters"),
        ({"offset": state["offset"], "other": torch.ones(1)}, "none of the model's parameters"),
        (emptied, "none of the model's parameters"),
        ({f"module.{key}": value for key, value in state.items()}, "Its names start with 'module.'"),
        ({"model": state, "offset": state["offset"]}, "within its entry 'model'"),
        ({"scale": state["scale"].to("meta")}, "scale was saved from the meta device"),
    ]:
        for strict in (True, False):
            with pytest.raises(CheckpointError, match=message):
                load(content, strict=strict)
    toy.assert_close(toy.weights_of(trainer.model), toy.weights_of(job.new_model()), 0)
    toy.assert_close(trainer.model.offset.cpu(), job.new_model().offset, 0)
    assert load(trainable, strict=True) == (["hidden.weight", "hidden.bias"], [])
    assert load(state, strict=True) == ([], [])
    part = {key: value for key, value in state.items() if key not in ("head.bias", "offset")} | {"old": torch.ones(1)}
    result, plain = load(part), job.new_model().load_state_dict(part, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (plain.missing_keys, ["old"])


def test_a_load_tells_what_it_left_and_never_loads_nothing(ranks):
    ranks.run(2, load_parts, Job(strategy=STAGE_3, model=Tangled))
    output = " ".join(ranks.outputs[0].split())
    assert "lacks offset, head.bias, which keep" in output and "has old, which the model lacks" in output
    assert "hidden.weight" not in output


@reusable
def save_as_the_stock_driver_does(job, folder):
    trainer = job.new_trainer()
    trainer.run()
    trainer.driver.model.save_checkpoint(folder / "model" / FILE)
    trainer.driver.model.save_checkpoint(folder / "trainer/fastnlp_checkpoint.pkl.tar", client_state={"epoch": 1})
    trainer.save_checkpoint(folder / "ours")
    return toy.weights_of(trainer.model)


@reusable
def load_into_an_evaluator(job, folders):
    loaded = []
    for folder in folders:
        dev, options = DataLoader(toy.samples(3), 2), {"strategy": job.strategy}
        evaluator = Evaluator(job.new_model(), dev, {"acc": Accuracy()}, deepspeed_kwargs=options)
        evaluator.load_model(folder)
        evaluator.run()
        loaded.append(toy.weights_of(evaluator.model))
    return loaded


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.core("strategy", [STAGE_3])
def test_an_evaluator_loads_our_checkpoints_and_those_of_fastnlps_stock_driver(ranks, tmp_path, strategy):
    weights = ranks.run(2, save_as_the_stock_driver_does, Job(strategy=strategy, model=Tangled), tmp_path)[0]
    job = Job(strategy=STAGE_2 if strategy == STAGE_3 else STAGE_3, model=Tangled, seed=1)
    for loaded in ranks.run(3, load_into_an_evaluator, job, [tmp_path / name for name in ("model", "trainer", "ours")]):
        toy.assert_close(loaded, [weights] * 3, 0)


@reusable
def save_untrained(job, folder):
    job.new_trainer().save_model(folder)


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_2, STAGE_3])
def test_16_bit_training_starts_from_and_saves_unrounded_weights(ranks, tmp_path, strategy):
    job = Job(strategy=strategy, options={"precision": "bf16"})
    ranks.run(2, save_untrained, job, tmp_path)
    toy.assert_close(torch.load(tmp_path / FILE), job.new_model().state_dict(), 0)

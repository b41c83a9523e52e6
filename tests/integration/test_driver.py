"""Scripts written for fastNLP's own DeepSpeedDriver, and several drivers in one process."""

import copy
import dataclasses
import os
import sys

import deepspeed
import pytest
import torch
from fastNLP import Accuracy, BucketedBatchSampler, RandomSampler, TorchGradClipCallback, Trainer
from fastNLP.core.drivers.torch_driver.deepspeed import DeepSpeedDriver as StockDriver
from fastNLP.core.drivers.torch_driver.utils import _create_default_config, _DeepSpeedWrappingModel
from torch import nn
from torch.utils.data import BatchSampler, DataLoader

import fastnlp_ds
from tests.support import toy
from tests.support.pool import reusable
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3, STAGES, STRATEGIES, Job, Toy, assert_like_plain


def new_driver(seed=0, **kwargs):
    model = Job(seed=seed).new_model()
    driver = StockDriver(model=model, parallel_device=[0, 1], **kwargs)
    driver.set_optimizers(toy.adamw(model))
    driver.setup()
    return driver


def use_the_interface():
    options = {"strategy": STAGE_3, "config": _create_default_config(stage=1)}
    before = copy.deepcopy(options)
    driver, rank = new_driver(deepspeed_kwargs=options), int(os.environ["RANK"])
    assert options == before
    assert type(driver) is fastnlp_ds.DeepSpeedDriver and isinstance(driver, StockDriver)
    assert isinstance(driver.model, deepspeed.DeepSpeedEngine)
    assert isinstance(driver.model.module, _DeepSpeedWrappingModel)
    assert driver.model.module.model is driver.unwrap_model() and type(driver.unwrap_model()) is Toy
    assert driver.config["zero_optimization"]["stage"] == 1 and not driver.stage_3
    assert driver.optimizers[0].param_groups[0]["fused"] is True
    assert (driver.world_size, driver.global_rank, driver.get_local_rank()) == (2, rank, rank)
    assert driver.is_distributed() and driver.is_global_zero() == (rank == 0)
    assert driver.all_gather({"rank": rank}, group=None) == [{"rank": 0}, {"rank": 1}]
    assert driver.broadcast_object(rank, src=1) == 1
    assert driver.move_data_to_device(torch.ones(1)).device.type == driver.data_device.type
    with driver.get_model_no_sync_context()():
        driver.barrier()
    assert new_driver(deepspeed_kwargs={"strategy": STAGE_3}).stage_3
    with pytest.raises(ValueError, match="launcher started 2"):
        StockDriver(model=Toy(), parallel_device=[0, 1, 2])


def test_the_stock_drivers_interface(ranks):
    ranks.run(2, use_the_interface)
    assert ranks.outputs[0].count("names ZeRO stage 1, which replaces strategy 'deepspeed_stage_3'") == 1


def step(driver, batch):
    fn, signature = driver.get_model_call_fn("train_step")
    driver.backward(driver.model_call(driver.move_data_to_device(batch), fn, signature)["loss"])
    driver.step()
    driver.zero_grad()


def loader_with(kind, batch_size, rank):
    data = toy.samples(40)
    sampler = RandomSampler(data) if kind == "random" else BucketedBatchSampler(data, list(range(40)), batch_size)
    sampler.set_distributed(num_replicas=2, rank=rank, pad=True)
    return DataLoader(data, batch_sampler=BatchSampler(sampler, batch_size, False) if kind == "random" else sampler)


@reusable
def save_and_load_without_a_trainer(kind, folder):
    first, second = new_driver(), new_driver(seed=1, deepspeed_kwargs={"strategy": STAGE_3})
    loader, seen = loader_with(kind, 4, first.global_rank), []
    first.set_sampler_epoch(loader, 3)
    for _, batch in zip(range(2), loader, strict=False):
        step(first, batch)
        seen += batch["index"].tolist()
    first.save_checkpoint(folder, {"num_consumed_batches": 2, "note": (1, "a")}, loader)
    states = second.load_checkpoint(folder, loader_with(kind, 2, first.global_rank))
    assert (states["batch_idx_in_epoch"], states["note"]) == (4, (1, "a"))
    for batch in states["dataloader"]:
        step(first, batch)
        step(second, batch)
        seen += batch["index"].tolist()
    toy.assert_close(toy.weights_of(second.unwrap_model()), toy.weights_of(first.unwrap_model()))

    first.save_model(folder / "model.pt")
    third = new_driver(seed=2)
    third.load_model(str(folder / "model.pt"))
    toy.assert_close(toy.weights_of(third.unwrap_model()), toy.weights_of(first.unwrap_model()), 0)
    return seen


@pytest.mark.parametrize("kind", ["random", "bucketed"])
def test_the_driver_saves_and_loads_without_a_trainer(ranks, tmp_path, kind):
    first, second = ranks.run(2, save_and_load_without_a_trainer, kind, tmp_path)
    assert sorted(first + second) == list(range(40))


def train_own_engine(job, stage, extra):
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile
    model, recorder = job.new_model(), toy.Recorder()
    config = _create_default_config(stage=stage, reduce_bucket_size=1000, logging_batch_size_per_gpu=2) | extra
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=job.optimizer(model), config=config)
    trainer = Trainer(
        engine,
        DataLoader(toy.samples(24), 2, shuffle=True),
        optimizer,
        driver="deepspeed",
        device=None,
        n_epochs=2,
        callbacks=[recorder, *job.callbacks(None)],
        evaluate_dataloaders=DataLoader(toy.samples(5), 2),
        metrics={"acc": Accuracy()},
        **job.trainer,
    )
    assert trainer.driver.model is engine
    trainer.run()
    return toy.weights_of(model), recorder.batches


def clip(optimizer):
    return [TorchGradClipCallback(2.0)]


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.core("stage", [0, 2])
def test_an_engine_that_the_user_initialised(ranks, stage):
    job = Job(callbacks=clip)
    results = ranks.run(2, train_own_engine, job, stage, {"gradient_accumulation_steps": 3})
    assert_like_plain(
        results, job, accumulation=3, before_step=lambda m, *_: nn.utils.clip_grad_norm_(m.parameters(), 2)
    )


def test_the_users_engine_gets_the_trainers_accumulation_and_no_hidden_clipping(ranks):
    job = Job(trainer={"accumulation_steps": 2})
    assert_like_plain(ranks.run(2, train_own_engine, job, 2, {}), job)
    assert "hidden default of 1.0 is off" in ranks.outputs[0]


@reusable
def train_with_a_driver_instance(job, set_up):
    model, recorder = job.new_model(), toy.Recorder()
    optimizer = job.optimizer(model)
    driver = fastnlp_ds.DeepSpeedDriver(model, [0, 1], deepspeed_kwargs={"strategy": job.strategy})
    if set_up:
        driver.set_optimizers(optimizer)
        driver.setup()
    loader = DataLoader(toy.samples(24), 2)
    Trainer(model, loader, optimizer, driver=driver, n_epochs=2, callbacks=[recorder, *clip(None)], **job.trainer).run()
    return toy.weights_of(model), recorder.batches


@pytest.mark.parametrize("set_up", [False, True])
def test_a_driver_instance_takes_the_trainers_arguments(ranks, set_up):
    job = Job(strategy=STAGE_1, trainer={"accumulation_steps": 2})
    results = ranks.run(2, train_with_a_driver_instance, job, set_up)
    assert_like_plain(results, job, before_step=lambda model, *_: nn.utils.clip_grad_norm_(model.parameters(), 2))


@reusable
def train_in_two_phases(job, second_strategy, same_optimizer):
    recorder, model = toy.Recorder(), job.new_model()
    optimizer = job.optimizer(model)
    job = dataclasses.replace(job, optimizer=lambda model: optimizer if same_optimizer else toy.adamw(model))
    first = job.new_trainer(recorder, model=model)
    first.run()
    dataclasses.replace(job, strategy=second_strategy).new_trainer(recorder, model=model).run()
    with pytest.raises(RuntimeError, match="taken this model over"):
        first.save_model("unused")
    return toy.weights_of(model), recorder.batches


@pytest.mark.parametrize(
    ("first", "second"), [*zip(STRATEGIES, [*STAGES[::-1], *STAGES], strict=False), (STAGE_3, STAGE_3)]
)
@pytest.mark.core(("first", "second"), [(STAGE_1, STAGE_2), (STAGE_3, STAGE_0)])
def test_a_second_trainer_carries_on_with_the_same_model_and_optimizer(ranks, first, second):
    job = Job(strategy=first, optimizer=toy.adamw, n_epochs=1)
    assert_like_plain(ranks.run(2, train_in_two_phases, job, second, True), job)


@pytest.mark.parametrize("first", [STAGE_0, STAGE_2, STAGE_3])
@pytest.mark.core("first", [STAGE_3])
def test_a_second_trainer_with_a_new_optimizer(ranks, first):
    job = Job(strategy=first, optimizer=toy.adamw, n_epochs=1)
    results = ranks.run(2, train_in_two_phases, job, STAGE_2, False)
    model = job.new_model()
    toy.plain(job, [batches[:6] for _, batches in results], model=model)
    toy.assert_close(results[0][0], toy.plain(job, [batches[6:] for _, batches in results], model=model))


@reusable
def pass_other_drivers_keywords(folder):
    trainer = Job(n_epochs=1).new_trainer()
    trainer.run()
    trained, other = toy.weights_of(trainer.model), Job(seed=1).new_trainer()
    for kind in ("checkpoint", "model"):
        getattr(trainer, f"save_{kind}")(folder / kind, input_spec=[torch.ones(2)])
        getattr(other, f"load_{kind}")(folder / kind, input_spec=[torch.ones(2)])
        toy.assert_close(toy.weights_of(other.model), trained, 0)
    for method, misspelt, meant in [
        (trainer.save_model, "trainable", "trainable_only"),
        (trainer.load_model, "strcit", "strict"),
        (trainer.save_checkpoint, "only_statedict", "only_state_dict"),
        (trainer.load_checkpoint, "should_load", "should_load_model"),
    ]:
        with pytest.raises(TypeError, match=f"Did you mean '{meant}'"):
            method(folder / "checkpoint", **{misspelt: True})


def test_saving_and_loading_take_other_drivers_keywords_and_refuse_misspellings(ranks, tmp_path):
    ranks.run(2, pass_other_drivers_keywords, tmp_path)

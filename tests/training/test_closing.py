"""A model that outlives its Trainer: after `close()`, after the Trainer is dropped, and changed before the next one."""

import copy
import gc
import io
import weakref
from dataclasses import replace

import peft
import pytest
import torch
from fastNLP import Accuracy, Evaluator
from torch import nn
from torch.utils.data import DataLoader

from tests.support import spread, toy
from tests.support.closing import DATA, check_closing, train_plainly
from tests.support.hf import Language
from tests.support.pool import reusable
from tests.support.toy import NVME, STAGE_0, STAGE_1, STAGE_2, STAGE_3, STAGES, Job, Toy


@pytest.mark.parametrize("strategy", [*STAGES, "deepspeed_stage_2_offload", NVME])
@pytest.mark.parametrize("model", [Toy, spread.Unbalanced])
@pytest.mark.core(("strategy", "model"), [(STAGE_1, Toy), (STAGE_3, Toy)])
def test_a_closed_model_trains_on_in_plain_pytorch(ranks, strategy, model):
    check_closing(ranks, 2, strategy, model)


def tensors_alive():
    gc.collect()
    with torch._C.DisableTorchFunction():
        storages = (each.untyped_storage() for each in gc.get_objects() if isinstance(each, torch.Tensor))
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def five_folds(job, keep_models):
    models, engines, before = [], [], tensors_alive()
    for _ in range(5):
        trainer = job.new_trainer()
        trainer.run()
        engines.append(weakref.ref(trainer.driver.model))
        models += [trainer.model] if keep_models else []
        assert sum(engine() is not None for engine in engines) <= 2
    del trainer
    gc.collect()
    assert not any(engine() for engine in engines)
    held = (tensors_alive() - before) / sum(p.numel() * 4 for p in job.new_model().parameters())
    for model in models:
        results = Evaluator(model, DataLoader(DATA, 4), {"acc": Accuracy()}, deepspeed_kwargs={}).run()
        assert results["acc#acc"] > 0
    return held


@pytest.mark.parametrize("strategy", [*STAGES, "deepspeed_stage_3_offload"])
@pytest.mark.parametrize("keep_models", [False, True])
@pytest.mark.core(("strategy", "keep_models"), [(STAGE_2, False), (STAGE_3, True)])
def test_a_dropped_trainer_frees_its_engine(cpu_ranks, strategy, keep_models):
    job = Job(strategy=strategy, optimizer=toy.adamw, num_samples=4, n_epochs=1, model_kwargs={"rows": 9000})
    share = keep_models * (0.5 if "3" in strategy else 1)  # of a model's weights, that one rank needs
    for held in cpu_ranks.run(2, five_folds, job, keep_models):
        assert held < 5 * share + 0.3


@reusable
def two_trainers(job, later):
    model = job.new_model()
    optimizer = job.optimizer(model)
    for each in (job, later):
        replace(each, optimizer=lambda _: optimizer).new_trainer(model=model).run()
        gc.collect()
    with pytest.raises(RuntimeError, match=r"driver\.close\(\)"):
        optimizer.step()
    return toy.weights_of(model)


@pytest.mark.parametrize(("first", "second"), [(STAGE_2, STAGE_3), (STAGE_3, STAGE_1), (STAGE_0, STAGE_2)])
@pytest.mark.core("first", [STAGE_2])
def test_an_optimizer_that_is_kept_keeps_its_state(ranks, first, second):
    job = Job(strategy=first, optimizer=toy.adamw, loader=toy.in_order, n_epochs=1)
    plain = job.new_model()
    train_plainly(plain, toy.adamw(plain), 2 * toy.chunks(range(24), 4))
    toy.assert_close(ranks.run(2, two_trainers, job, replace(job, strategy=second))[1], toy.weights_of(plain))


def change(model, what):
    torch.manual_seed(5)
    if what == "head":
        model.head = nn.Linear(model.head.weight.shape[1], 4)
    elif what == "lora":
        model.gpt = peft.get_peft_model(model.gpt, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    else:
        model.gpt.resize_token_embeddings(29, mean_resizing=False)


def trainable(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.3)


@reusable
def change_between_trainers(job, what, drop):
    first = job.new_trainer()
    first.run()
    model = first.model
    if what == "rows" and job.strategy == STAGE_3:
        with pytest.raises(RuntimeError, match=r"driver\.close\(\)"):
            change(model, what)
        first.driver.close()
    first = None if drop else first
    gc.collect()
    change(model, what)
    second = job.new_trainer(model=model)
    second.run()
    weights = spread.whole_weights(second)
    if what == "lora":
        with second.driver.weights():
            assert type(copy.deepcopy(model).gpt) is type(model.gpt)
            model.gpt = model.gpt.merge_and_unload()
        weights = weights, spread.whole_weights(second)
    return weights


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.parametrize("what", ["head", "lora", "rows"])
@pytest.mark.parametrize("drop", [False, True])
@pytest.mark.core(
    ("strategy", "what", "drop"), [(STAGE_3, "head", True), (STAGE_3, "lora", False), (STAGE_2, "rows", False)]
)
def test_the_model_may_change_between_trainers(cpu_ranks, strategy, what, drop):
    job = Job(strategy=strategy, model=Language, optimizer=trainable, loader=toy.in_order, num_samples=8, n_epochs=1)
    model = job.new_model()
    for is_first in (True, False):
        optimizer = trainable(model)
        for indices in toy.chunks(range(8), 4):
            toy.toy_loss(model, toy.collate(toy.samples(8), indices)).backward()
            optimizer.step(), optimizer.zero_grad()
        change(model, what) if is_first else None
    expected = toy.weights_of(model)
    if what == "lora":
        model.gpt = model.gpt.merge_and_unload()
        expected = expected, toy.weights_of(model)
    toy.assert_close(cpu_ranks.run(2, change_between_trainers, job, what, drop)[1], expected)


@reusable
def copy_and_train_both(job):
    first = job.new_trainer()
    file, copied = io.BytesIO(), copy.deepcopy(first.model)
    torch.save(first.model, file)
    trainers = [
        job.new_trainer(model=each) for each in (copied, torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    ]
    for trainer in (first, *trainers):
        trainer.run()
    return [spread.whole_weights(trainer) for trainer in (first, *trainers)]


@pytest.mark.slow
def test_a_copy_of_a_model_in_training_goes_into_another_trainer(ranks):
    job = Job(strategy=STAGE_2, loader=toy.in_order, options={"activation_checkpointing": [nn.LayerNorm]})
    first, *others = ranks.run(2, copy_and_train_both, job)[0]
    toy.assert_close(others, [first, first], 0)


@reusable
def move_load_and_train(job, folder):
    replace(job, seed=0).new_trainer().save_model(folder)
    recorder = toy.Recorder()
    trainer = replace(job, seed=1).new_trainer(recorder)
    for step in (lambda: trainer.load_model(folder), trainer.run):
        with torch.no_grad():
            trainer.model.hidden.weight.set_(trainer.model.hidden.weight.clone())
        step()
    return toy.weights_of(trainer.model), recorder.batches


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_1, STAGE_2, "deepspeed_stage_2_offload"])
@pytest.mark.core("strategy", [STAGE_1])
def test_weights_that_moved_are_loaded_and_trained(ranks, tmp_path, strategy):
    job = Job(strategy=strategy, n_epochs=1)
    toy.assert_like_script(ranks.run(2, move_load_and_train, job, tmp_path), job)


def train_on_without_closing(job):
    trainer = job.new_trainer()
    trainer.run()
    with pytest.raises(RuntimeError, match=r"driver\.close\(\)"):
        train_plainly(trainer.model, toy.sgd(trainer.model), [range(4)])


def test_plain_training_without_close_is_refused(ranks):
    ranks.run(2, train_on_without_closing, Job(n_epochs=1))

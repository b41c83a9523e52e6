"""Code that treats spread layers as ordinary ones either works or is refused."""

import copy
import dataclasses
import os
import pickle

import pytest
import torch
from fastNLP import Callback, Evaluator, rank_zero_call
from torch import nn
from torch.optim.swa_utils import AveragedModel

from fastnlp_ds.nn import MoE, ShardedEmbedding, dispatch
from tests.support import evaluation, spread, toy
from tests.support.spread import WithExperts, WithTable, assert_like_plain, plain_sgd, train
from tests.support.toy import STAGE_0, STAGE_2, STAGE_3, Job


class Look(Callback):
    def on_after_backward(self, trainer):
        with trainer.driver.gradients():
            pass


def test_reading_gradients_inside_an_accumulation_changes_nothing(ranks):
    job = Job(strategy=STAGE_0, model=WithExperts, n_epochs=1, trainer={"accumulation_steps": 3})
    assert_like_plain(ranks.run(2, train, job, Look()), job)


def penalty(model, loss):
    return loss + sum(parameter.square().sum() for parameter in model.parameters())


def probe(model, loss):
    torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    return loss


def renormalise(model, loss):
    with torch.no_grad():
        model.embedding.weight.div_(2)
    return loss


def own_routing(model, loss):
    dispatch(loss.view(1, 1), loss.new_zeros(1, 1).long(), 2)


def teacher(model, loss):
    ShardedEmbedding(5, 2)(torch.tensor([0]))


def alone(model, loss):
    rank_zero_call(model.embedding.full_weight)()
    raise RuntimeError("Only the other rank gets here.")


def misused(job, change):
    model = job.new_model()
    step = model.train_step
    model.train_step = lambda words, x, target: {"loss": change(model, step(words, x, target)["loss"])}
    job.new_trainer(model=model).run()


@pytest.mark.parametrize(
    ("model", "strategy", "change", "message"),
    [
        (WithExperts, STAGE_2, penalty, "does not hold that expert"),
        (WithTable, STAGE_0, penalty, "that weight holds no rows"),
        (WithTable, STAGE_0, probe, "autograd.grad was asked"),
        (WithTable, STAGE_2, renormalise, "write=True"),
        (toy.Toy, STAGE_2, own_routing, "would average those of different ranks"),
        (toy.Toy, STAGE_2, teacher, "no part of the Trainer's model"),
        (WithTable, STAGE_2, alone, "spread over the ranks, so one cannot use it alone"),
    ],
)
def test_what_would_be_wrong_or_hang_is_refused(ranks, model, strategy, change, message):
    first, _ = ranks.attempt(2, misused, Job(model=model, strategy=strategy), change, timeout=60)
    assert message in first.error


def test_edits_before_the_rows_exist_are_refused_and_a_loaded_table_is_a_copy():
    scaled, model = ShardedEmbedding(5, 2), nn.Sequential(ShardedEmbedding(5, 2))
    scaled.weight.data.mul_(0.02)
    average = AveragedModel(model)
    average.update_parameters(model)
    with torch.device("meta"):
        meta = ShardedEmbedding(5, 2)
    for layer, message in [(scaled, "pass std="), (average.module[0], "pass std="), (meta, "meta device")]:
        with pytest.raises(ValueError, match=message):
            layer.full_weight()
    target, source = pickle.loads(pickle.dumps(copy.deepcopy(model[0]).half())), torch.ones(5, 2)
    target.load_state_dict({"weight": source})
    source.zero_()
    assert target.full_weight().eq(1).all()


def loaded_on_rank_zero(job):
    model = job.new_model()
    if os.environ["RANK"] == "0":
        model.embedding.load_state_dict({"weight": torch.arange(23.0 * 11).view(23, 11)})
    job.new_trainer(model=model)
    return model.embedding.full_weight()


def test_the_table_is_rank_zeros_like_every_other_weight(ranks):
    assert ranks.run(2, loaded_on_rank_zero, Job(model=WithTable))[1].flatten().tolist() == list(range(23 * 11))


class Both(WithExperts):
    def __init__(self):
        super().__init__()
        self.embedding = ShardedEmbedding(23, 11)


def copies(job):
    trainer = job.new_trainer()
    with trainer.driver.weights():
        average = AveragedModel(trainer.model)
    trainer.run()
    with trainer.driver.weights():
        with trainer.driver.weights():
            average.update_parameters(trainer.model)
        with trainer.driver.weights(write=True), torch.no_grad():
            for model in (trainer.model, average.module):
                model.embedding.weight[1], model.head.weight[1] = 0.5, 0.5
        assert all(toy.num_held([parameter]) for parameter in trainer.model.parameters())
        pickled = pickle.dumps(trainer.model) if job.strategy == STAGE_0 else None
    weights = spread.whole_weights(trainer)
    toy.assert_close({name: p.detach().float().cpu() for name, p in average.module.named_parameters()}, weights, 0)
    assert average.float().module.embedding(torch.tensor([0])).dtype == torch.float32
    if pickled:
        model = pickle.loads(pickled).float()
        model.first.expert_parallel_size = model.second.expert_parallel_size = 1
        dataclasses.replace(job, strategy=STAGE_2).new_trainer(model=model).run()


@pytest.mark.parametrize("strategy", [STAGE_0, STAGE_3])
@pytest.mark.core("strategy", [STAGE_3])
def test_an_average_and_a_pickle_made_under_nested_weights(ranks, strategy):
    job = Job(strategy=strategy, model=Both, optimizer=plain_sgd, options={"precision": "bf16"}, num_samples=4)
    ranks.run(2, copies, job)


class Autocast(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = MoE(5, 4, num_experts=2), 0

    def evaluate_step(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            self.seen += len(self.layer(x.float()).output)
        return {}


def evaluate_under_autocast():
    model = Autocast()
    Evaluator(model, evaluation.loaders(), driver="torch", deepspeed_kwargs={"precision": "bf16"}, verbose=0).run()
    return model.seen


def test_an_idle_rank_serves_fp32_tokens_with_16_bit_experts(ranks):
    assert sum(ranks.run(2, evaluate_under_autocast)) == sum(evaluation.SIZES)


class TakesCopies(Callback):
    def on_train_end(self, trainer):
        if trainer.driver.global_rank == 0:
            self.state, self.copy = copy.deepcopy(trainer.model.state_dict()), copy.deepcopy(trainer.model)


def take_state_dicts(job):
    trainer = job.new_trainer(callback := TakesCopies())
    trainer.run()
    model = trainer.model
    for part in (model, model.embedding, model.first, model.first.experts):
        with pytest.raises(RuntimeError, match="only this rank's part.*save_model"):
            part.state_dict()
    with pytest.raises(RuntimeError, match="only this rank's part"):
        pickle.dumps(model)
    with trainer.driver.weights():
        whole = copy.deepcopy(model.state_dict())
    assert whole["embedding.weight"].shape == (23, 11) and all(tensor.numel() for tensor in whole.values())
    for state in (callback.state, callback.copy.state_dict()) if trainer.driver.global_rank == 0 else ():
        torch.testing.assert_close(state, whole, atol=0, rtol=0, check_device=False)


def test_a_state_dict_is_whole_or_an_error(ranks):
    ranks.run(2, take_state_dicts, Job(model=Both, optimizer=plain_sgd, num_samples=4))

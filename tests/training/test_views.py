"""Parameters that share memory, or are not contiguous."""

import os
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from fastNLP import Callback
from torch import nn

import fastnlp_ds
from fastnlp_ds.zero.views.search import overlapping
from tests.support import toy
from tests.support.pool import reusable
from tests.support.refusals import refused_in_the_run
from tests.support.resuming import resumed
from tests.support.toy import OFFLOAD_2, STAGE_0, STAGE_1, STAGE_2, STAGE_3, STRATEGIES, Job, Toy


class Viewed(Toy):
    """A twin, a transpose, a frozen part, a buffer, two that overlap in part, and two that only have strides."""

    def __init__(self, device="cpu", **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = nn.Linear(13, 13), nn.Linear(13, 13)
        self.image = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.norm.bias.data.normal_()
        self.to(device)
        self.second.weight = nn.Parameter(self.first.weight.data.t())
        self.twin = nn.Parameter(self.head.weight.data)
        self.rows = nn.Parameter(self.hidden.weight.data[2:5, 3:], requires_grad=False)
        self.register_buffer("shift", self.norm.bias.data[:3])
        line = torch.randn(20).to(device)
        self.left, self.right = nn.Parameter(line[:13]), nn.Parameter(line[7:])
        self.turned = nn.Parameter(torch.randn(3, 13).to(device).t() / 4)

    def forward(self, words, x):
        features = self.features(words, x)
        features = torch.tanh(self.second(torch.tanh(self.first(features) + self.left)) + self.right)
        pixels = self.image(features[:, :8].reshape(-1, 2, 2, 2)).flatten(1)
        scores = self.head(features) + features.square() @ self.twin.t() + features @ (self.rows.t() + self.turned)
        return scores + self.shift + pixels

    def assert_shared(self):
        pairs = [(self.first.weight, self.second.weight.t()), (self.head.weight, self.twin)]
        pairs += [(self.hidden.weight[2:5, 3:], self.rows), (self.norm.bias[:3], self.shift)]
        assert all(one.is_set_to(other) for one, other in [*pairs, (self.left[7:], self.right[:6])])
        if self.turned.device.type == "cpu":  # a move to the simulated NPU keeps no strides
            assert self.turned.stride() == (1, 13) and self.image.weight.stride() == (8, 1, 4, 2)


def decaying(model):
    """The second update's decay, and so its momentum, sees the first update."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.3)


def two_optimizers(model):
    later = [model.twin, model.right, model.first.weight]
    rest = [p for p in model.parameters() if all(p is not other for other in later)]
    return [torch.optim.AdamW(rest, 0.02, eps=1e-4, weight_decay=0.5), torch.optim.SGD(later, 0.1, weight_decay=0.3)]


@reusable
def train_and_close(job):
    trainer = job.new_trainer(recorder := toy.Recorder())
    trainer.run()
    trainer.driver.close()
    trainer.model.assert_shared()
    return toy.weights_of(trainer.model), recorder.batches


@pytest.mark.parametrize("optimizer", [decaying, two_optimizers])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core(("strategy", "optimizer"), [(STAGE_0, decaying), (STAGE_2, two_optimizers)])
def test_views_train_as_in_one_process_and_are_views_again_afterwards(cpu_ranks, strategy, optimizer):
    job = Job(strategy=strategy, model=Viewed, optimizer=optimizer, n_epochs=1, num_samples=12)
    toy.assert_like_script(cpu_ranks.run(2, train_and_close, job), job)


@pytest.mark.parametrize(("strategy", "precision", "tolerance"), [(STAGE_1, "fp16", 3e-3), (STAGE_3, "bf16", 2e-2)])
@pytest.mark.slow
def test_in_16_bits(cpu_ranks, strategy, precision, tolerance):
    options = {"precision": precision, "config": {"fp16": {"initial_scale_power": 8}}}
    job = Job(strategy=strategy, model=Viewed, optimizer=decaying, options=options, n_epochs=1, num_samples=12)
    toy.assert_like_script(cpu_ranks.run(2, train_and_close, job), job, tolerance)


class Edits(Callback):
    """Shrinks every parameter, and so shared memory twice, runs the model on that, and thaws a view."""

    def on_train_batch_end(self, trainer):
        model = trainer.model
        for parameter in model.parameters():
            parameter.data.mul_(0.95)
        model.second.weight.data[0] += model.twin.data[1]
        with torch.no_grad():
            model.scale += model(torch.ones(1, 4, dtype=torch.long), torch.ones(1, 5)).tanh().mean() / 10
        model.rows.requires_grad_(trainer.global_forward_batches > 1)


def edits(optimizer):
    return [Edits()]


@pytest.mark.parametrize(("first", "second"), [(STAGE_3, STAGE_1), (STAGE_0, STAGE_3), (OFFLOAD_2, STAGE_0)])
@pytest.mark.core("first", [OFFLOAD_2])
def test_callbacks_edit_one_memory_and_a_resume_goes_on_with_it(cpu_ranks, tmp_path, first, second):
    job = Job(strategy=first, model=Viewed, optimizer=decaying, callbacks=edits, n_epochs=1)
    weights, batches = resumed(cpu_ranks, tmp_path, job, second)
    toy.assert_close(weights, toy.same_script(job, batches))


def build_in_shards_and_load(job, folder):
    with fastnlp_ds.sharded_init(deepspeed_kwargs={"strategy": job.strategy}):
        model = job.new_model()
    trainer = job.new_trainer(recorder := toy.Recorder(), model=model)
    trainer.save_model(folder, trainable_only=True)
    trainer.run()
    trainer.load_model(folder)
    recorder.batches.clear()
    job.new_trainer(recorder, model=model).run()
    return toy.weights_of(model), recorder.batches


@pytest.mark.slow
def test_memory_stays_shared_under_sharded_init_after_a_partial_load_and_in_a_second_trainer(cpu_ranks, tmp_path):
    job = Job(strategy=STAGE_3, model=Viewed, optimizer=decaying, n_epochs=1, num_samples=8)
    toy.assert_like_script(cpu_ranks.run(2, build_in_shards_and_load, job, tmp_path), job)


def on_own_card(job):
    rank = int(os.environ["LOCAL_RANK"])
    return train_and_close(replace(job, model_kwargs={"device": f"npu:{rank}"}))


@pytest.mark.slow
def test_on_a_card(npu_ranks):
    job = Job(strategy=OFFLOAD_2, model=Viewed, optimizer=decaying, n_epochs=1, num_samples=8)
    toy.assert_like_script(npu_ranks.run(2, on_own_card, job), job)


class TiedLora(nn.Module):
    def __init__(self):
        super().__init__()
        options = {"ensure_weight_tying": True, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=23, tie_word_embeddings=True, **sizes)
        lora = peft.LoraConfig(r=3, target_modules=["embed_tokens"], **options)
        self.llama = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
        assert len(overlapping(self.parameters())) == 2

    def train_step(self, words):
        return {"loss": self.llama(words, labels=words).loss}


@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.slow
def test_lora_that_peft_ties_to_the_embedding(cpu_ranks, strategy):
    job = Job(strategy=strategy, model=TiedLora, optimizer=toy.adamw, n_epochs=1, num_samples=12)
    toy.assert_like_script(cpu_ranks.run(2, toy.train, job), job)


class Parts(Callback):
    def on_train_batch_end(self, trainer):
        trainer.model.float()
        trainer.model.twin.data = trainer.model.twin.data * 2


@reusable
def refusals():
    job = Job(model=Viewed)
    model = job.new_model()
    model.register_buffer("bits", model.twin.data.view(torch.int32))
    with pytest.raises(ValueError, match=r"twin.* share their memory.*one floating-point type"):
        job.new_trainer(model=model)
    trainer = job.new_trainer()
    trainer.model.twin.data.add_(1)
    with pytest.raises(RuntimeError, match=r"twin.*head\.weight share their memory.*different values"):
        trainer.run()


@pytest.mark.slow
def test_what_cannot_be_followed_is_refused(cpu_ranks):
    cpu_ranks.run(2, refusals)
    cpu_ranks.run(2, refused_in_the_run, Job(model=Viewed), Parts(), "twin shares its memory")


def test_tensors_that_lie_side_by_side_or_take_turns_do_not_overlap():
    flat, matrix = torch.zeros(12), torch.zeros(4, 6)
    apart = [*flat.split(4), *matrix.chunk(2, 1)]
    assert overlapping(apart) == []
    bridge = flat[3:5]
    assert [list(map(id, each)) for each in overlapping([*apart, bridge])] == [[id(apart[0]), id(apart[1]), id(bridge)]]

"""No file runs its code as it is loaded, and what fastNLP saves still loads."""

import argparse
import array
import collections
import dataclasses
import functools
import io
import os
import pickle
import random
import re
import shutil
from pathlib import Path

import fastNLP
import numpy as np
import pytest
import safetensors.torch
import torch
from fastNLP import Callback, CheckpointCallback, Trainer, Vocabulary
from torch import nn
from torch.utils.data import DataLoader

from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format.manifest import MODEL_FILE, STOCK_CHECKPOINT
from fastnlp_ds.checkpoint.models import pickles
from tests.support import toy
from tests.support.pool import reusable
from tests.support.toy import STAGE_0, STAGE_2, STAGE_3, STAGES, Job, Toy


class Call:
    """Is pickled as a call."""

    def __init__(self, function, *arguments):
        self.recipe = function, arguments

    def __reduce__(self):
        return self.recipe

    def __call__(self):
        """Pickle lets only what is callable be called."""


def mark(path, *_):
    Path(path).touch()


class Marking(nn.Linear):
    """A layer whose every way of being made or called leaves a marker."""

    def __init__(self, marker=None, *_, **__):
        super().__init__(1, 1)
        self.marker, self.function = None, mark
        if marker:
            mark(marker)

    def __setstate__(self, state):
        super().__setstate__(state)
        self.forward()

    def forward(self, *_, **__):
        if self.marker:
            mark(self.marker)


def plain_trainer(model=None, loader=None, **kwargs):
    model = model or Toy()
    return Trainer(model, loader or DataLoader(toy.samples(8), 2), toy.adamw(model), n_epochs=1, **kwargs)


def test_the_plain_driver_runs_no_files_code(tmp_path):
    trainer, marker = plain_trainer(), tmp_path / "marker"
    for name in (MODEL_FILE, STOCK_CHECKPOINT):
        torch.save({"scale": Call(mark, str(marker))}, tmp_path / name)
    for load in (trainer.load_model, trainer.load_checkpoint):
        for only_state_dict in (True, False):
            with pytest.raises(CheckpointError, match=r"test_pickles.mark, .*add_safe_globals\(\[mark\]\)"):
                load(tmp_path, only_state_dict=only_state_dict)
    assert not marker.exists()


def test_the_live_models_classes_and_functions_are_not_called(tmp_path):
    live, marker = nn.Sequential(Marking()), str(tmp_path / "marker")
    inner = io.BytesIO()
    torch.save(Call(mark, marker), inner)
    calls = [Call(mark, marker), Call(Marking, marker), Call(torch.storage._load_from_bytes, inner.getvalue())]
    calls += [Call(torch._tensor._rebuild_from_type_v2, mark, torch.Tensor, (marker,), {})]
    calls += [Call(Call(getattr, Path(marker), "touch"))]
    for call in calls:
        torch.save({"0.weight": call}, tmp_path / "file")
        with pytest.raises((CheckpointError, AttributeError)):
            pickles.load_weights(tmp_path / "file", live)
    saved = nn.Sequential(Marking())
    wanted = saved.state_dict()
    saved[0].marker, saved[0].calls = marker, calls[:3]
    saved._state_dict_hooks[0] = saved[0]
    vars(saved[0])["_save_to_state_dict"] = functools.partial(mark, marker)
    torch.save(saved, tmp_path / "file")
    toy.assert_close(pickles.load_weights(tmp_path / "file", live).state_dict(), wanted, 0)
    assert not os.path.exists(marker)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_file_changes_no_class_and_brings_no_torchscript(tmp_path):
    changes_a_class = b"\x80\x02ccollections\nCounter\nN}X\x06\x00\x00\x00markerK\x01s\x86b."
    with pytest.raises(CheckpointError, match="would change collections.Counter"):
        pickles.load_values(io.BytesIO(changes_a_class))
    assert not hasattr(collections.Counter, "marker")
    torch.jit.save(torch.jit.trace(nn.Linear(1, 1), torch.ones(1)), tmp_path / "script")
    with pytest.raises(CheckpointError, match="is TorchScript"):
        pickles.load_weights(tmp_path / "script", Toy())


@dataclasses.dataclass
class Count:
    value: int


class Varied(Toy):
    """Holds what the models of fastNLP's users hold."""

    def __init__(self):
        from fastNLP.embeddings.torch import CNNCharEmbedding, StaticEmbedding
        from fastNLP.modules.torch import LSTM, ConditionalRandomField
        from fastNLP.transformers.torch import BertConfig, BertModel

        super().__init__()
        self.vocabulary = Vocabulary().add_word_lst(["one", "two"])
        self.words = StaticEmbedding(self.vocabulary, None, 4)
        self.letters = CNNCharEmbedding(self.vocabulary, 4, 4)
        self.lstm, self.crf, self.norm = LSTM(4, 4), ConditionalRandomField(3), nn.BatchNorm1d(2)
        sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
        self.bert = BertModel(BertConfig(vocab_size=9, **sizes))
        self.functions = [nn.functional.gelu, torch.tanh, functools.partial(torch.softmax, dim=0), self.train_step]
        self.settings = argparse.Namespace(path=Path("data"), pattern=re.compile("a"), sizes=np.arange(3))
        self.index, self.count = collections.defaultdict(list, a=[1]), Count(int(torch.randint(10**6, ())))
        self.register_buffer("unsaved", torch.ones(1), persistent=False)
        self.register_state_dict_post_hook(rename_on_saving)
        self.register_load_state_dict_pre_hook(rename_on_loading)

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


def rename_on_saving(module, state, prefix, metadata):
    state["count"] = state.pop("_extra_state")


def rename_on_loading(module, state, *_):
    state["_extra_state"] = state.pop("count")


def with_transformers():
    import peft
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    model = Toy()
    model.bert = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=9, **sizes))
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes))
    model.llama = peft.get_peft_model(llama, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    return model


@pytest.mark.parametrize("make", [Varied, with_transformers])
@pytest.mark.core("make", [Varied])
def test_the_plain_driver_loads_the_whole_models_that_it_pickles(tmp_path, make, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    first = plain_trainer(make())
    first.save_model(tmp_path / "whole")
    first.save_model(tmp_path / "state", only_state_dict=make is not Varied)  # fastNLP takes extra state for a tensor
    (tmp_path / "old").mkdir()
    torch.save(first.model.state_dict(), tmp_path / "old" / MODEL_FILE, _use_new_zipfile_serialization=False)
    wanted = first.model.state_dict()
    count = wanted.pop("count", None)
    for name in ("whole", "state", "old"):
        second = plain_trainer(make())
        second.load_model(tmp_path / name)
        state = second.model.state_dict()
        assert state.pop("count", None) == count
        toy.assert_close(state, wanted, 0)


class Keeper(Callback):
    def __init__(self, state=None):
        self.state = state

    def on_save_checkpoint(self, trainer):
        return self.state

    def on_load_checkpoint(self, trainer, states):
        self.state = states


def test_the_plain_driver_resumes_with_every_sampler_and_the_usual_state(tmp_path):
    data = toy.samples(8)
    lengths, generators = np.arange(8), [random.Random(1), np.random.RandomState(1), np.random.default_rng(1)]
    loaders = [
        lambda: DataLoader(data, 2, shuffle=True),
        lambda: DataLoader(data, batch_sampler=torch.utils.data.BatchSampler(range(8), 2, False)),
        lambda: DataLoader(data, 2, sampler=fastNLP.RandomSampler(data, seed=np.int64(3))),
        lambda: DataLoader(data, 2, sampler=fastNLP.SequentialSampler(data)),
        lambda: DataLoader(data, 2, sampler=fastNLP.SortedSampler(data, list(range(8)))),
        lambda: DataLoader(data, batch_sampler=fastNLP.RandomBatchSampler(data, 2)),
        lambda: DataLoader(data, batch_sampler=fastNLP.BucketedBatchSampler(data, list(range(8)), 2)),
    ]
    state = {"best": np.float32(0.5), "to": Path("a"), "seen": collections.deque([b"", b"a", {1}]), "of": torch.half}
    for loader in loaders:
        keepers = Keeper([state, lengths, generators]), Keeper()
        first, second = (
            plain_trainer(loader=loader(), callbacks=[keeper, CheckpointCallback(tmp_path, save_object="trainer")])
            for keeper in keepers
        )
        first.run()
        first.save_checkpoint(tmp_path / "checkpoint", only_state_dict=False)
        second.load_checkpoint(tmp_path / "checkpoint")
        toy.assert_close(second.optimizers.state_dict()["state"], first.optimizers.state_dict()["state"], 0)
        toy.assert_close(toy.weights_of(second.model), toy.weights_of(first.model), 0)
        assert keepers[1].state[0] == state and keepers[1].state[1].tolist() == lengths.tolist()
        assert [each.random() for each in keepers[1].state[2]] == [
            each.random() for each in pickle.loads(pickle.dumps(generators))
        ]


def test_what_the_user_has_allowed_loads_and_stays_allowed(tmp_path):
    saver = CheckpointCallback(tmp_path, save_object="trainer")
    plain_trainer(callbacks=[Keeper(Count(3)), saver]).save_checkpoint(tmp_path, only_state_dict=False)
    trainer = plain_trainer(callbacks=[keeper := Keeper(), CheckpointCallback(tmp_path, save_object="trainer")])
    with pytest.raises(CheckpointError, match=r"add_safe_globals\(\[Count\]\)"):
        trainer.load_checkpoint(tmp_path)
    with torch.serialization.safe_globals([Count, Toy]):
        trainer.load_checkpoint(tmp_path)
        assert {Count, Toy} <= set(torch.serialization.get_safe_globals())
    assert keeper.state == Count(3)


@reusable
def load_stock_folders(job, folder):
    trainer, marker = job.new_trainer(), folder / "marker"
    trainer.run()
    trainer.save_model(weights := io.BytesIO())
    state = {"callback_states": {"best": np.float64(1)}, "sampler_states": {"index_list": array.array("I", [1])}}
    trainer.driver.model.save_checkpoint(folder / "stock" / STOCK_CHECKPOINT, client_state=state)
    other = dataclasses.replace(job, seed=1).new_trainer()
    other.load_model(folder / "stock")
    other.save_model(loaded := io.BytesIO())
    found, wanted = (dict(torch.load(io.BytesIO(each.getvalue()))) for each in (loaded, weights))
    if job.strategy == STAGE_0:  # without ZeRO's files, the weights are those of the 16-bit model
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[job.options["precision"]]
        wanted = {key: value.to(dtype).float() for key, value in wanted.items()}
    toy.assert_close(found, wanted, 0)
    files = sorted(path.name for path in folder.glob("stock/*/global_step*/*.pt"))
    for name in files:
        if other.driver.global_rank == 0:
            shutil.copytree(folder / "stock" / STOCK_CHECKPOINT, folder / name)
            torch.save(Call(mark, str(marker)), next(folder.glob(f"{name}/*/{name}")))
        other.driver.barrier()
        with pytest.raises(CheckpointError, match=rf"{name} holds a .*mark, .*add_safe_globals"):
            other.load_model(folder / name)
    if other.driver.global_rank == 0:
        safetensors.torch.save_model(job.new_model(), folder / files[0] / "model.safetensors")
    other.driver.barrier()
    other.load_model(folder / files[0])
    assert not marker.exists()


@pytest.mark.parametrize("strategy", STAGES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.core(("strategy", "precision"), [(STAGE_2, "bf16")])
def test_a_stock_drivers_folder_loads_and_runs_no_code(ranks, tmp_path, strategy, precision):
    job = Job(strategy=strategy, options={"precision": precision}, n_epochs=1, num_samples=8)
    ranks.run(2, load_stock_folders, job, tmp_path)


@reusable
def load_a_whole_model(folder):
    trainer = Job(strategy=STAGE_3, model=Varied, seed=1).new_trainer()
    trainer.load_model(folder)
    return toy.weights_of(trainer.model), trainer.model.count


def test_our_driver_loads_a_whole_model_of_the_plain_one(ranks, tmp_path):
    plain = plain_trainer(Varied())
    plain.save_model(tmp_path)
    for weights, count in ranks.run(2, load_a_whole_model, tmp_path):
        assert count == plain.model.count
        toy.assert_close(weights, toy.weights_of(plain.model), 0)

"""MaskedLMDataset, and the example that trains on it."""

import pickle
import random
import re
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, Subset

from fastnlp_ds.data import MaskedLMDataset
from tests.support import toy
from tests.support.corpus import line
from tests.support.resuming import run
from tests.support.scripts import run_example
from tests.support.toy import STAGE_3, Job


@pytest.fixture
def shards(prepare, tmp_path):
    chance = random.Random(0)
    (tmp_path / "in").mkdir()
    for name, count in (("2.txt", 9), ("3.txt", 0), ("10.txt", 7)):
        (tmp_path / "in" / name).write_text("\n\n".join(line(chance) for _ in range(count)))
    return prepare(tmp_path / "in")


def column(dataset, name, **loading):
    return torch.cat([batch[name] for batch in DataLoader(dataset, 5, **loading)])


def unmasked(dataset):
    ids, labels = (column(dataset, name) for name in ("input_ids", "labels"))
    return torch.where(labels == -100, ids, labels).tolist()


def test_it_gives_the_shards_rows_in_order(shards, tmp_path):
    dataset = MaskedLMDataset(tmp_path / "out")
    stored = {name: torch.tensor(shards["2.h5"][name] + shards["10.h5"][name]) for name in shards["2.h5"]}
    assert torch.equal(column(dataset, "input_ids"), stored["input_ids"])
    assert torch.equal(column(dataset, "attention_mask", num_workers=2), stored["input_mask"])
    labels = stored["masked_lm_positions"]
    assert torch.equal(column(pickle.loads(pickle.dumps(dataset)), "labels"), labels.masked_fill(labels == -1, -100))
    assert len(list(dataset)) == len(labels)


def test_fresh_masks_follow_the_epoch_also_in_persistent_workers(shards, tmp_path):
    dataset = MaskedLMDataset(tmp_path / "out", remask=True)
    loader, seen = DataLoader(dataset, 100, num_workers=1, persistent_workers=True), []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        seen.append(next(iter(loader))["labels"].tolist())
        assert seen[-1] == column(dataset, "labels").tolist()
        assert unmasked(dataset) == unmasked(MaskedLMDataset(tmp_path / "out"))
    assert seen[0] == seen[2] != seen[1]


def test_the_old_scripts_shards_and_what_cannot_be_read(shards, tmp_path):
    old = tmp_path / "0.h5"
    with h5py.File(old, "w") as file:
        for name, row in (("input_ids", [2, 4, 3]), ("input_mask", [1] * 3), ("masked_lm_positions", [-1, 0, -1])):
            file.create_dataset(name, data=np.array([row], dtype=np.int32))
    assert MaskedLMDataset(old)[0]["labels"].tolist() == [-100, 0, -100]
    with pytest.raises(ValueError, match="Pass remask=False"):
        MaskedLMDataset(old, remask=True)
    with pytest.raises(ValueError, match="differ in their row length"):
        MaskedLMDataset([old, tmp_path / "out"])
    old.write_bytes(b"")
    with pytest.raises(ValueError, match="0.h5 is not a whole shard"):
        MaskedLMDataset(old)
    with pytest.raises(FileNotFoundError, match="no .h5 shard"):
        MaskedLMDataset(tmp_path / "in")


def test_a_shard_of_format_1_opens_whole():
    path = Path(__file__).parent / "format_1.h5"
    assert unmasked(MaskedLMDataset(path, remask=True)) == unmasked(MaskedLMDataset(path)) == [[2, 5, 6, 7, 5, 3, 0, 0]]


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(200, 200)

    def forward(self, input_ids, labels):
        return {"loss": nn.functional.cross_entropy(self.embedding(input_ids).mT, labels)}


def loader_of(folder, remask, _):
    dataset = MaskedLMDataset(folder, remask=remask)
    return DataLoader(Subset(dataset, range(12)), 2, shuffle=True, num_workers=1, multiprocessing_context="fork")


def train_in_epoch_0(job):
    MaskedLMDataset.set_epoch = lambda *_: None
    return run(job, None)


def test_a_run_masks_afresh_and_resumes_exactly(ranks, shards, tmp_path):
    job = Job(strategy=STAGE_3, model=Predictor, loader=partial(loader_of, tmp_path / "out", True))
    expected = ranks.run(2, run, job, None)[0][0]
    ranks.run(2, run, job, tmp_path / "saved", stop=4)
    toy.assert_close(ranks.run(2, run, job, tmp_path / "saved")[0][0], expected, 0)
    assert not torch.equal(ranks.run(2, train_in_epoch_0, job)[0][0]["embedding.weight"], expected["embedding.weight"])


@pytest.mark.slow
def test_the_example_learns_resumes_and_exports_a_fill_mask_model(ranks, prepare, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"北京天安门"]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "tokens")
    (tmp_path / "a.txt").write_text("北京天安门北京天安门北京天安门\n\n" * 120)
    prepare(tmp_path / "a.txt", "--tokenizer_path", tmp_path / "tokens")
    flags = ["--train", tmp_path / "out", "--tokenizer", tmp_path / "tokens", "--layers", 1, "--width", 64]
    flags += ["--epochs", 2, "--batch-size", 4, "--lr", 0.01, "--save", tmp_path / "saved"]
    ranks.run(2, run_example, "pretrain_mlm", *flags, "--strategy", STAGE_3)
    loss = re.search(r"held-out loss: (\S+)", ranks.outputs[0])[1]
    assert float(loss) < 0.5 and float(re.search(r"alone: (\S+)", ranks.outputs[0])[1]) > 1.5
    ranks.run(1, run_example, "pretrain_mlm", *flags, "--export", tmp_path / "model")
    assert "Epoch 2/2 took" not in ranks.outputs[0] and f"held-out loss: {loss}" in ranks.outputs[0]
    prepare(tmp_path / "a.txt", out="other")
    prepare(tmp_path / "a.txt", "--tokenizer_path", tmp_path / "tokens", "--dupe_factor", 2, out="twice")
    for folder, message in (("other", "another tokenizer"), ("twice", "none can be held out")):
        assert message in ranks.attempt(1, run_example, "pretrain_mlm", *flags, "--train", tmp_path / folder)[0].error
    fill = transformers.pipeline("fill-mask", str(tmp_path / "model"))
    assert [options[0]["token_str"] for options in fill("[MASK][MASK]天安门北京天安门北京天安门")] == ["北", "京"]

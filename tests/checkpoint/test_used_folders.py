"""After a write into a used folder no reader gets the older model, and nothing is lost that was not replaced."""

import contextlib
import io
import itertools
import resource
import shutil
import signal

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from fastnlp_ds import lm
from fastnlp_ds.checkpoint.errors import CheckpointError
from fastnlp_ds.checkpoint.format.manifest import MODEL_FILE
from fastnlp_ds.checkpoint.models.export import export
from fastnlp_ds.checkpoint.models.folders import SUPERSEDED
from fastnlp_ds.commands.cli import main
from fastnlp_ds.distributed import collectives
from tests.support import lm as tiny
from tests.support import toy
from tests.support.checkpoints import FORMAT_1
from tests.support.pool import reusable
from tests.support.toy import STAGE_2, STAGE_3

FOREIGN = ("shards", "bin")


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=tiny.rows(1)[0]["input_ids"][None]).logits


def contents_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def is_replaced(name):
    return name.parts[0].startswith(("model-", "model.safetensors.index", "data-"))


def on_rank_zero(work):
    """Its result on every rank. No rank is still reading when it starts."""
    collectives.barrier()
    return collectives.share(collectives.together(lambda: work() if torch.distributed.get_rank() == 0 else None))


class Run:
    """A Trainer, and every way to write and read its model."""

    def __init__(self, build, strategy, place):
        self.build, self.place, self.plain = build, place, tiny.seeded(build)
        self.trainer = tiny.trainer_for(lm.CausalLM(tiny.seeded(build)), tiny.rows(4), {"strategy": strategy})
        self.is_lora, self.checkpoints = build is tiny.lora, itertools.count()
        self.writers = {
            "save_model": self.trainer.save_model,
            "save_pretrained": self.trainer.driver.save_pretrained,
            "export": self.export,
            "file": lambda folder: self.export(folder / "model.safetensors"),
            "checkpoint": self.trainer.save_checkpoint,
            "shards": lambda folder: on_rank_zero(lambda: self.merged().save_pretrained(folder, max_shard_size=9000)),
            "bin": lambda folder: on_rank_zero(lambda: self.save_bin(folder)),
        }
        if self.is_lora:
            self.writers["merged"] = lambda folder: self.trainer.driver.save_pretrained(folder, merge=True)
            self.writers["adapter-only"] = lambda folder: self.export(folder, adapter_only=True)
        self.change()

    def change(self):
        """Give the model other trained weights."""
        generator = torch.Generator().manual_seed(number := next(self.checkpoints))
        for parameter in (each for each in self.plain.parameters() if each.requires_grad):
            parameter.data += torch.randn(parameter.shape, generator=generator) / 10
        self.restore()
        self.trainer.save_checkpoint(checkpoint := self.place / f"checkpoint {number}")
        self.checkpoint, self.logits = checkpoint, logits_of(self.plain)

    def restore(self):
        torch.save(lm.CausalLM(self.plain).state_dict(), buffer := io.BytesIO())
        self.trainer.load_model(buffer)

    def merged(self):
        model = tiny.seeded(self.build)
        model.load_state_dict(self.plain.state_dict())
        return model.merge_and_unload() if self.is_lora else model

    def save_bin(self, folder):
        if self.is_lora:
            self.plain.save_pretrained(folder, safe_serialization=False)
        else:
            self.plain.config.save_pretrained(folder)
            torch.save(self.plain.state_dict(), folder / "pytorch_model.bin")

    def export(self, out, **options):
        on_rank_zero(lambda: export(self.checkpoint, out, None, **options))

    def read_elsewhere(self, folder):
        """The logits that each reader but `load_model` finds in the folder."""
        names, models = {path.name for path in folder.iterdir()}, []
        if MODEL_FILE in names:
            lm.CausalLM(model := tiny.seeded(self.build)).load_state_dict(torch.load(folder / MODEL_FILE))
            models.append(model)
        if "config.json" in names and any(name.startswith(("model.", "pytorch_model")) for name in names):
            models.append(transformers.AutoModelForCausalLM.from_pretrained(folder))
        if any(name.startswith("adapter_model") for name in names):
            models.append(peft.PeftModel.from_pretrained(tiny.seeded(tiny.tied), folder))
        return [logits_of(model) for model in models]

    def assert_is_read(self, folder, *, is_merged):
        for logits in on_rank_zero(lambda: self.read_elsewhere(folder)):
            torch.testing.assert_close(logits, self.logits, atol=1e-4, rtol=0, msg=folder.name)
        weights = toy.weights_of(self.trainer.model)
        self.trainer.load_model(self.place / "checkpoint 0")
        with pytest.raises(CheckpointError, match="another model") if is_merged else contextlib.nullcontext():
            self.trainer.load_model(folder)
        if not is_merged:
            assert all(map(torch.equal, toy.weights_of(self.trainer.model).values(), weights.values())), folder.name
        self.restore()


@reusable
def write_in_pairs(build, strategy, place, firsts):
    run, refused = Run(build, strategy, place), set()
    seconds = [name for name in run.writers if name not in FOREIGN]
    pairs = list(itertools.product(firsts or run.writers, seconds))
    for first in firsts or run.writers:
        run.writers[first](place / first)
        on_rank_zero((place / first / "tokenizer.json").touch)
    run.change()
    for first, second in pairs:
        folder = on_rank_zero(lambda: shutil.copytree(place / first, place / f"{first}, {second}"))  # noqa: B023
        before = contents_of(folder)
        try:
            run.writers[second](folder)
        except CheckpointError:
            refused.add((first, second))
            assert contents_of(folder) == before
            continue
        run.assert_is_read(folder, is_merged=second == "merged")
        after = contents_of(folder)
        for name in before.keys() - after.keys():
            assert after.get(SUPERSEDED / name) == before[name] or is_replaced(name), (folder, name)
        assert not list(folder.glob("model-*")) and (folder / "tokenizer.json").exists()
        if first == "checkpoint" != second:
            assert before.items() <= after.items()
    return refused


@pytest.mark.parametrize(
    ("build", "strategy", "firsts"),
    [(tiny.tied, STAGE_2, ("save_model", "shards")), (tiny.tied, STAGE_3, ()), (tiny.lora, STAGE_2, ())],
)
@pytest.mark.core("firsts", [("save_model", "shards")])
def test_no_reader_gets_the_older_model(ranks, tmp_path, build, strategy, firsts):
    refused, on_the_other_rank = ranks.run(2, write_in_pairs, build, strategy, tmp_path, firsts, timeout=300)
    assert refused == on_the_other_rank
    assert not {pair for pair in refused if pair[0] in ("save_model", "checkpoint", "file") or pair[0] == pair[1]}
    assert ("shards", "save_model") in refused
    assert ("export", "save_pretrained") not in refused


@reusable
def write_all_forms_twice(build, strategy, place, names):
    run, folder = Run(build, strategy, place), place / "all"
    written = []
    for _ in range(2):
        run.change()
        for name in names:
            run.writers[name](folder)
        run.assert_is_read(folder, is_merged=False)
        written.append({path.name for path in folder.iterdir() if not path.name.startswith(("data-", "."))})
    assert written[0] == written[1] and SUPERSEDED not in written[0]
    return written[0]


@pytest.mark.parametrize(
    ("build", "names", "file"),
    [
        (tiny.lora, ("merged", "save_model", "checkpoint"), "model.safetensors"),
        (tiny.lora, ("checkpoint", "save_model", "export", "save_pretrained"), "adapter_model.safetensors"),
        (tiny.tied, ("save_model", "save_pretrained", "checkpoint", "export"), "model.safetensors"),
    ],
)
@pytest.mark.core("names", [("merged", "save_model", "checkpoint")])
def test_forms_of_the_same_weights_share_a_folder_epoch_after_epoch(ranks, tmp_path, build, names, file):
    assert ranks.run(2, write_all_forms_twice, build, STAGE_3, tmp_path, names)[0] >= {MODEL_FILE, file}


def fail_at_the_second_file(place):
    run, folder = Run(tiny.lora, STAGE_2, place), place / "used"
    run.trainer.save_model(folder)
    run.trainer.driver.save_pretrained(folder)
    run.change()
    before = contents_of(folder)
    on_rank_zero(lambda: setattr(run.trainer.model.model.peft_config["default"], "revision", "x" * 10**5))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, resource.RLIM_INFINITY))  # it stands in for a full disk
    with pytest.raises(CheckpointError, match="Cannot write .*adapter_config.json: File too large"):
        run.trainer.driver.save_pretrained(folder)
    assert contents_of(folder) == before


@pytest.mark.slow
def test_a_failed_write_leaves_the_older_model_whole(ranks, tmp_path):
    ranks.run(2, fail_at_the_second_file, tmp_path)


def test_a_plain_model_is_not_exported_over_a_transformers_one(tmp_path, capsys):
    tiny.tied().save_pretrained(tmp_path)
    before, command = contents_of(tmp_path), ["export", str(FORMAT_1 / "checkpoint")]
    assert main([*command, str(tmp_path)]) == main([*command, str(tmp_path / "model.safetensors")]) == 1
    assert "config.json of another model" in capsys.readouterr().err
    assert contents_of(tmp_path) == before
    assert main([*command, str(tmp_path / "other.safetensors")]) == 0
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    assert main([*command, str(tmp_path)]) == 0
    assert "head.bias" in load_file(tmp_path / "model.safetensors")


def test_an_export_leaves_a_checkpoint_of_fastnlps_plain_driver_whole(tmp_path, capsys):
    for name in (MODEL_FILE, "fastnlp_checkpoint.pkl.tar"):
        torch.save({"scale": torch.rand(1)}, tmp_path / name)
    assert main(["export", str(FORMAT_1 / "checkpoint"), str(tmp_path)]) == 1
    assert "holds a checkpoint with other weights" in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 2

"""What a run makes of its base model's weights, and what it saves of its own."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fastnlp_ds.checkpoint.format.tensors import Lazy
from fastnlp_ds.checkpoint.models.model_files import cast, rounded_at_random
from tests.support import runs


def network_of(path, *changes):
    task, data = runs.loaded(path, *changes)
    heads = task.base.heads_of(task.base.without_weights())
    return task, data, task.base.network(torch.float32, torch.float32, heads)


def test_a_backbone_that_would_be_random_is_refused(tmp_path):
    path = runs.write_run(tmp_path, "classification")
    weights = tmp_path / "base/model.safetensors"
    save_file({key.replace("layer.0", "block.0"): value for key, value in load_file(weights).items()}, weights)
    with pytest.raises(ValueError, match=r"no weights of the right names and sizes for bert\.encoder\.layer\.0"):
        network_of(path)


def test_a_head_is_kept_for_its_own_labels_alone(tmp_path):
    path = runs.write_run(tmp_path, "classification")
    for labels, is_kept in ((["yes", "maybe", "no"], True), (["yes", "other"], False)):
        kind = transformers.AutoModelForSequenceClassification
        first = kind.from_pretrained(tmp_path / "base", id2label=dict(enumerate(labels)), ignore_mismatched_sizes=True)
        first.save_pretrained(tmp_path / "base")
        network = network_of(path)[2]
        assert torch.equal(network.classifier.weight, first.classifier.weight) == is_kept
        assert list(network.config.label2id) == (labels if is_kept else ["no", "yes"])


@pytest.mark.parametrize("task", ["classification", "tagging", "seq2seq", "embedding"])
@pytest.mark.parametrize("quantize", [False, True])
def test_an_adapter_and_the_whole_head_are_trained(tmp_path, task, quantize):
    made, data, network = network_of(runs.write_run(tmp_path, task, lora=2, quantize=quantize))
    batch = {key: value for key, value in made.collate(list(data.train)).items() if key not in ("target", "starts")}
    made.model(network).train_step(**batch)["loss"].backward()
    trained = {
        name.split(".")[-3 if "lora" in name else -2] for name, p in network.named_parameters() if p.grad is not None
    }
    heads = {"classification": {"classifier", "dense"}, "tagging": {"classifier"}}
    assert trained == {"lora_A", "lora_B", *heads.get(task, ())} and made.run.merge


def test_the_saved_tokenizer_pads_and_cuts_as_training_does(tmp_path):
    runs.save_llama(tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(tmp_path / "base", padding_side="left").save_pretrained(
        tmp_path / "base"
    )
    task, data = runs.loaded(runs.write_run(tmp_path, "classification", max_length=9))
    task.tokenizer_to_save().save_pretrained(tmp_path / "saved")
    texts = [row["text"] for row in runs.records("classification")]
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    batch = saved(texts, padding=True, truncation=True, return_tensors="pt")
    assert torch.equal(batch["input_ids"], task.collate(list(data.train))["inputs"]["input_ids"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_small_update_survives_in_16_bits_on_average(dtype):
    base = torch.randn(100_000, generator=torch.Generator().manual_seed(0)).abs().add(1).to(dtype)
    trained = base.float() - 1e-4
    tensors = {"trained": Lazy.of(trained), "frozen": Lazy.of(base.float()), "large": Lazy.of(torch.tensor([1e30]))}
    saved = rounded_at_random({"model.safetensors": cast(tensors, dtype)})["model.safetensors"]
    assert torch.equal(trained.to(dtype), base) and torch.equal(saved["frozen"].fetch().to(dtype), base)
    change = saved["trained"].fetch().to(dtype).float() - base
    assert change.mean().item() == pytest.approx(-1e-4, rel=0.1) and change.max() == 0
    assert saved["large"].fetch().isfinite()  # so that the writer sees an overflow

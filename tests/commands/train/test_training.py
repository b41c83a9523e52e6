"""`fastnlp-ds train` on real ranks, against a plain loop in one process."""

import copy
import json
import signal

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

from fastnlp_ds.commands import cli
from tests.support import lm, runs
from tests.support.scripts import TORCHRUN

CLASSES = {
    "classification": transformers.AutoModelForSequenceClassification,
    "tagging": transformers.AutoModelForTokenClassification,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "embedding": transformers.AutoModel,
    "chat": transformers.AutoModelForCausalLM,
    "dpo": transformers.AutoModelForCausalLM,
}
SGD = {"optimizer": "sgd", "learning_rate": 0.05, "warmup": 0, "weight_decay": 0, "max_grad_norm": 0}


def contrastive_loss(model, rows):
    def vector(ids):
        return functional.normalize(model(torch.tensor(ids[None]).long()).last_hidden_state[0].mean(0), dim=0)

    losses = []
    for row in rows:
        positives = [other["keys"][1] for other in rows if other["keys"][0] == row["keys"][0]]
        documents = [pair for other in rows for pair in zip(other["texts"][1:], other["keys"][1:], strict=True)]
        candidates = [row["texts"][1], *(ids for ids, key in documents if key not in positives)]
        scores = torch.stack([20 * vector(row["texts"][0]) @ vector(ids) for ids in candidates])
        losses.append(-scores.log_softmax(0)[0])
    return torch.stack(losses).mean()


def preference_loss(model, reference, rows):
    def gain(side):
        batch = lm.padded([{key: row[side + key] for key in ("input_ids", "labels")} for row in rows])
        return lm.log_likelihoods(model, batch) - lm.log_likelihoods(reference, batch).detach()

    return -functional.logsigmoid(0.1 * (gain("") - gain("rejected_"))).mean()


def trained_plainly(path):
    """By Transformers' own losses where it has them, with a rate that falls to 0."""
    task, data = runs.loaded(path)
    run = task.run
    torch.manual_seed(run.seed)
    model = CLASSES[run.task].from_pretrained(run.model, config=task.base.config)
    reference = copy.deepcopy(model)
    steps = [step for epoch in range(run.epochs) for step in data.steps.set_epoch(epoch) or data.steps]
    for number, step in enumerate(steps, 1):
        rows = [data.train[index] for index in step]
        if run.task == "embedding":
            loss = contrastive_loss(model, rows)
        elif run.task == "dpo":
            loss = preference_loss(model, reference, rows)
        elif run.task == "chat":
            loss = model(**lm.padded([{key: row[key] for key in ("input_ids", "labels")} for row in rows])).loss
        else:
            batch = task.collate(rows)
            loss = model(**batch["inputs"], labels=batch["labels"]).loss
        model.zero_grad()
        loss.backward()
        torch.optim.SGD(model.parameters(), run.learning_rate * (1 - number / len(steps))).step()
    assert not torch.equal(model.get_input_embeddings().weight, reference.get_input_embeddings().weight)
    return model


def metrics_in(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.mark.parametrize(
    ("task", "size", "batch_size", "deepspeed"),
    [
        ("classification", 2, 5, {}),
        ("embedding", 2, 5, {}),
        ("classification", 3, 2, {"strategy": "deepspeed_stage_3"}),
        ("tagging", 2, 5, {"micro_batch_size": 1}),
        ("seq2seq", 2, 5, {"strategy": "deepspeed_stage_3"}),
        ("embedding", 3, 4, {"strategy": "deepspeed_stage_3"}),
        ("chat", 3, 5, {}),
        ("dpo", 2, 5, {}),
    ],
)
@pytest.mark.core("task, size", [("classification", 2), ("embedding", 2)])
def test_any_number_of_ranks_trains_the_weights_of_a_plain_loop(ranks, tmp_path, task, size, batch_size, deepspeed):
    options = {"epochs": 2, "batch_size": batch_size, "deepspeed": {"precision": "fp32"} | deepspeed}
    path = runs.write_run(tmp_path, task, evaluate=0.1, evaluate_every=99, **options, **SGD)
    ranks.run(size, runs.train, path)
    trained = CLASSES[task].from_pretrained(tmp_path / "out")
    torch.testing.assert_close(trained.state_dict(), trained_plainly(path).state_dict(), atol=1e-5, rtol=1e-4)
    assert f"Global batch: {batch_size} = up to" in ranks.outputs[0]
    assert metrics_in(tmp_path / "out").keys() == {*runs.loaded(path)[0].metrics, "step"}


def test_the_output_is_the_best_model_and_pipeline_opens_it(ranks, tmp_path):
    out = tmp_path / "out"
    flipped = [row | {"label": "yes" if row["label"] == "no" else "no"} for row in runs.records("classification")]
    evaluate = runs.write_records(tmp_path / "flipped.jsonl", flipped)  # on which training does harm
    path = runs.write_run(tmp_path, "classification", evaluate=evaluate, epochs=12, learning_rate=0.03, lora=2)
    ranks.run(2, runs.train, path)
    curve = [json.loads(line)["eval/accuracy#dev"] for line in (out / "log.jsonl").read_text().splitlines()]
    assert metrics_in(out)["accuracy"] == max(curve) > curve[-1] and len(curve) == 12
    answers = transformers.pipeline("text-classification", str(out))([row["text"] for row in flipped])
    hits = [answer["label"] == row["label"] for answer, row in zip(answers, flipped, strict=True)]
    assert sum(hits) / len(hits) == pytest.approx(max(curve), abs=1e-6)
    assert not (out / "checkpoints").exists() and any((out / "tensorboard").iterdir())

    saved = (out / "model.safetensors").stat().st_mtime_ns
    assert cli.main(["train", str(out / "run.yaml")]) == 0 and (out / "model.safetensors").stat().st_mtime_ns == saved


@pytest.mark.parametrize(
    ("number", "options"), [(signal.SIGTERM, {"epochs": 3}), (signal.SIGKILL, {"steps": 9, "save_every": 2})]
)
@pytest.mark.slow
def test_the_same_command_resumes_on_other_ranks_unless_the_run_has_changed(ranks, tmp_path, capsys, number, options):
    out = tmp_path / "out"
    path = runs.write_run(tmp_path, "tagging", batch_size=4, evaluate=0.1, metric="accuracy", **options, **SGD)
    ranks.run(1, runs.train, path, f"output={tmp_path / 'whole'}")
    outcomes = ranks.attempt(2, runs.train_until, 8, number, path)
    assert all(each.code or each.error for each in outcomes) and not (out / "metrics.json").exists()
    assert len(list(out.glob("checkpoints/*/trainer-step*"))) == 2

    other = runs.write_records(tmp_path / "other.jsonl", runs.records("tagging")[::-1])
    for change, message in (("seed=1", "seed was 0, and is 1"), (f"train={other}", "train has other files")):
        assert cli.main(["train", str(path), change]) == 1 and message in capsys.readouterr().err
    moved = (tmp_path / "tagging.jsonl").rename(tmp_path / "moved.jsonl")
    ranks.run(3, runs.train, path, f"train={moved}", "deepspeed.strategy=deepspeed_stage_3")
    assert f"Finished:     {1 if number == signal.SIGTERM else 3} step(s)" in ranks.outputs[0]
    assert "global batch was" not in ranks.outputs[0] and "another order" not in ranks.outputs[0]
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (out, tmp_path / "whole")))
    assert metrics_in(out) == metrics_in(tmp_path / "whole")
    assert [json.loads(line)["step"] for line in (out / "log.jsonl").read_text().splitlines()] == [*range(1, 10)]


def perplexity(folder, path):
    rows = [{key: row[key] for key in ("input_ids", "labels")} for row in runs.loaded(path)[1].evaluate]
    return lm.perplexity_of(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), rows)


@pytest.mark.parametrize(("task", "lora"), [("chat", 2), ("chat", 4), ("dpo", None), ("classification", None)])
@pytest.mark.slow
def test_an_adapter_is_the_model_of_the_next_run(ranks, tmp_path, task, lora):
    path = runs.write_run(tmp_path, "chat", evaluate=0.3)
    tuned = lm.lora(base=lambda: CLASSES["chat"].from_pretrained(tmp_path / "base"), task_type="CAUSAL_LM")
    tuned.save_pretrained(tmp_path / "tuned")
    next_run = [f"task={task}", f"train={runs.write_records(tmp_path / 'next.jsonl', runs.records(task))}"]
    ranks.run(
        2, runs.train, path, *next_run, f"model={tmp_path / 'tuned'}", f"lora={lora or 'null'}", "learning_rate=1e-9"
    )
    assert (tmp_path / "out/adapter_config.json").exists() == (lora == 2)
    opened = (peft.AutoPeftModelForCausalLM if lora == 2 else CLASSES[task]).from_pretrained(tmp_path / "out")
    weights = [
        (each.merge_and_unload() if lora == 2 or each is tuned else each).model.state_dict() for each in (opened, tuned)
    ]
    torch.testing.assert_close(*weights)


@pytest.mark.slow
def test_a_run_in_4_bits_writes_the_model_that_it_has_scored_in_the_bases_type(ranks, tmp_path):
    runs.save_llama(tmp_path / "base", torch.bfloat16)
    options = {"lora": 2, "quantize": True, "merge": True, "deepspeed": {"strategy": "deepspeed_stage_3"}}
    path = runs.write_run(tmp_path, "chat", evaluate=0.3, learning_rate=0.02, batch_size=2, **options)
    ranks.run(2, runs.train, path)
    assert {weight.dtype for weight in load_file(tmp_path / "out/model.safetensors").values()} == {torch.bfloat16}
    scored = metrics_in(tmp_path / "out")["perplexity"]
    assert scored == pytest.approx(perplexity(tmp_path / "out", path), rel=0.01)
    assert scored < 0.9 * perplexity(tmp_path / "base", path)


@pytest.mark.slow
def test_cards_get_bf16(npu_ranks, tmp_path):
    npu_ranks.run(2, runs.train, runs.write_run(tmp_path, "embedding", evaluate=0.3))
    assert "2 rank(s) on npu, bf16" in npu_ranks.outputs[0] and 0 < metrics_in(tmp_path / "out")["ndcg@10"] <= 1


@pytest.mark.parametrize("launcher", [[], [*TORCHRUN, "--nproc-per-node=2"]], ids=["itself", "torchrun"])
@pytest.mark.slow
def test_the_command_starts_its_ranks_or_joins_them(cpu_script, launcher):
    runs.write_run(cpu_script.folder, "classification", **{} if launcher else {"devices": 2})
    output = cpu_script.run(*launcher, "-m", "fastnlp_ds", "train", "run.yaml", env={"TEST_WITHOUT": ""})
    assert "2 rank(s) on cpu" in output and output.count("11 rows") == 1
    assert metrics_in(cpu_script.folder / "out") == {"step": 3}

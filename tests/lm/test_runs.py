"""Language models whose batches are cut into runs of documents give what the whole batch gives."""

import copy
import os
import random
import resource
from unittest import mock

import psutil
import pytest
import torch
from fastNLP import Evaluator, Trainer
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from fastnlp_ds import lm, messages
from fastnlp_ds.lm import runs
from fastnlp_ds.training.chunks.meter import Meter
from fastnlp_ds.training.rows import budget, recompute
from tests.support import lm as tiny
from tests.support import reference, toy
from tests.support.pool import reusable
from tests.support.toy import OFFLOAD_3, STAGE_1, STAGE_2, STAGE_3

STREAMING = {"stage": 3, "stage3_max_live_parameters": 10, "stage3_param_persistence_threshold": 0}
STREAMING = {"config": {"zero_optimization": STREAMING}}


def cut_into(monkeypatch, *given):
    monkeypatch.setattr(budget, "runs", lambda *_: list(given))


def with_rope(kind, **settings):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 16.0} | settings
    return tiny._built("llama", rope_parameters=rope, max_position_embeddings=32, **tiny._ATTENTION)


def long_rope():
    """Only row 4 is long enough for its long factors."""
    return with_rope("longrope", short_factor=[1.0, 1.0], long_factor=[3.0, 5.0], original_max_position_embeddings=20)


def dynamic_rope():
    return with_rope("dynamic")


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.core("seed", [0, 1, 2])
def test_any_runs_give_the_whole_batchs_outputs_and_gradients(seed, monkeypatch):
    draw = random.Random(seed)
    builds = [long_rope, *tiny.FAST, tiny.convolving, tiny.activated_lora]
    is_dpo = seed % 4 == 1
    model = (lm.DPO if is_dpo else lm.CausalLM)(tiny.seeded(builds[seed % len(builds)], seed))
    batch = (tiny.padded if seed % 3 == 2 else lm.pack)(tiny.rows(8, pairs=is_dpo, seed=seed))

    def results():
        outputs = model.train_step(**batch)
        with torch.no_grad():
            evaluated = model.evaluate_step(**batch)
        return outputs, evaluated, tiny.gradients(model, outputs["loss"])

    expected = results()
    count = 16 if is_dpo else 8
    ends = sorted(draw.sample(range(1, count), draw.randint(1, 3)))
    cut_into(monkeypatch, *map(range, [0, *ends], [*ends, count]), *[range(0)] * draw.randint(0, 1))
    torch.testing.assert_close(results(), expected, atol=2e-5, rtol=1e-5)


def noisy():
    base = lambda: tiny._built("gpt2", n_head=2, n_positions=160, tie_word_embeddings=False)  # noqa: E731
    return tiny.lora(["c_attn", "lm_head"], base, lora_dropout=0.3)


def test_dropout_is_replayed_exactly(monkeypatch):
    model, batch = lm.CausalLM(tiny.seeded(noisy).train()), lm.pack(tiny.rows(6))
    cut_into(monkeypatch, range(2), range(2, 5), range(5, 6))

    def gradients(seed):
        torch.manual_seed(seed)
        return tiny.gradients(model, model.train_step(**batch)["loss"]), torch.rand(())

    replayed, with_other_masks = gradients(1), gradients(2)
    monkeypatch.setattr(recompute, "run", lambda module, forward, args, kwargs, device: forward(*args, **kwargs))
    toy.assert_close(replayed, gradients(1), 0)
    assert not any(torch.equal(replayed[0][name], value) for name, value in with_other_masks[0].items())


@pytest.mark.parametrize("build", [tiny.tied, tiny.lora_everywhere])
def test_cutting_costs_at_most_one_more_forward_pass(build, monkeypatch):
    model, batch = lm.CausalLM(tiny.seeded(build)), lm.pack(tiny.rows(6))

    def operations(*, trains):
        in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter, torch.set_grad_enabled(trains):
            loss = model.train_step(**batch)["loss"]
            if trains:
                loss.backward()
        return counter.get_total_flops()

    operations(trains=True), operations(trains=False)  # with the trials
    whole, forward = operations(trains=True), operations(trains=False)
    cut_into(monkeypatch, range(2), range(2, 5), range(5, 6))
    assert whole < operations(trains=True) <= whole + forward


def with_own_term():
    model = tiny.tied()
    usual = model.loss_function
    model.loss_function = lambda logits, **given: usual(logits, **given) + logits.mean(0).square().mean()
    return model


@pytest.mark.parametrize(("build", "why"), [(with_own_term, "a term of its own"), (dynamic_rope, "dynamic rotary")])
def test_a_model_that_mixes_rows_is_not_cut_and_says_why(build, why, monkeypatch):
    model, batch, said = lm.CausalLM(tiny.seeded(build)), lm.pack(tiny.rows(6)), []
    expected = model.train_step(**batch)["loss"]
    monkeypatch.setattr(messages, "warn_once", said.append)
    cut_into(monkeypatch, range(2), range(2, 6))
    assert torch.equal(model.train_step(**batch)["loss"], expected)
    assert len(said) == 1 and "not cut" in said[0] and why in said[0]


UNEQUAL = [[0], [1, 2, 3, 4, 5], [6, 7, 8], [9, 10], [11, 0, 1, 2], [3]]


@reusable
def fine_tune(build, options, *, pairs=False):
    """The ranks' batches have unequal numbers of documents, unless two share each batch."""
    model = tiny.seeded(build)
    wrapper, rows = (lm.DPO if pairs else lm.CausalLM)(model), tiny.rows(pairs=pairs)
    is_shared = any(name.endswith("_parallel") for name in options)
    own = steps() if is_shared else UNEQUAL[int(os.environ["RANK"]) :: 2]
    trainer = Trainer(
        wrapper,
        DataLoader([[rows[at] for at in batch] for batch in own], collate_fn=lambda alone: lm.pack(alone[0])),
        tiny.sgd(wrapper),
        driver="torch",
        deepspeed_kwargs={"micro_batch_size": 2} | options,
        n_epochs=1,
        use_dist_sampler=False,
        progress_bar=None,
    )
    with mock.patch.object(runs, "score", wraps=runs.score) as score:
        trainer.run()
        predicted = trainer.driver.predict(DataLoader(rows[:7], 5, collate_fn=lm.pack))
    trainer.driver.close()
    most_documents = max(len(call.args[1]) for call in score.call_args_list)
    return toy.weights_of(model), [float(each["log_likelihood"]) for each in predicted], most_documents


def steps():
    return [first + second for first, second in zip(UNEQUAL[::2], UNEQUAL[1::2], strict=True)]


def assert_like_plain(results, plain, *, pairs=False):
    rows = tiny.rows(pairs=pairs)
    loader = DataLoader(rows, batch_sampler=reference.Recorded(steps(), 1), collate_fn=tiny.padded)
    reference.run(plain, tiny.sgd(plain), loader, [], n_epochs=1)
    expected = tiny.log_likelihoods(plain.model.eval(), tiny.padded(rows[:7])).tolist()
    for weights, _, most_documents in results:
        toy.assert_close(weights, toy.weights_of(plain.model), 1e-5)
        assert most_documents == 2
    assert results[0][1] == pytest.approx(expected, rel=1e-4, abs=1e-4)


CASES = {
    "stage 1": (tiny.tied, {"strategy": STAGE_1}),
    "stage 2": (tiny.lora_everywhere, {"strategy": STAGE_2}),
    "stage 3": (tiny.tied, STREAMING),
    "stage 3, LoRA": (tiny.lora_on_head, STREAMING),
    "stage 3, experts": (tiny.experts, STREAMING),
    "stage 3, offload": (tiny.capped, {"strategy": OFFLOAD_3}),
    "stage 3, recomputed blocks": (tiny.tied, STREAMING | {"activation_checkpointing": True}),
    "stage 3, Transformers' checkpointing": (tiny.windowed, STREAMING),
    "sequence parallel": (tiny.tied, {"strategy": STAGE_3, "sequence_parallel": 2}),
    "tensor parallel": (tiny.tied, {"strategy": STAGE_2, "tensor_parallel": 2}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.core("case", ["stage 3"])
@pytest.mark.repeats("stage 3, offload", "stage 1")
def test_ranks_with_unequal_numbers_of_documents_train_as_one_process_does(ranks, case):
    build, options = CASES[case]
    assert_like_plain(ranks.run(2, fine_tune, build, options), tiny.Plain(tiny.seeded(build)))


@pytest.mark.slow
@pytest.mark.parametrize(("build", "options"), [(tiny.tied, {"strategy": STAGE_2}), (tiny.lora_on_head, STREAMING)])
def test_dpo_is_cut_too(ranks, build, options):
    model = tiny.seeded(build)
    frozen = copy.deepcopy(model)
    assert_like_plain(ranks.run(2, fine_tune, build, options, pairs=True), tiny.PlainDPO(model, frozen), pairs=True)


def talker():
    model = tiny.seeded(tiny.tied).eval()
    model.generation_config.update(max_new_tokens=5, eos_token_id=list(range(0, tiny.VOCABULARY, 5)))
    return model


def prompts():
    return [{"input_ids": row["input_ids"][:9]} for row in tiny.rows(6)]


@reusable
def generate(options):
    model, sizes = talker(), set()
    embed = model.model.embed_tokens.forward  # a hook would keep the batch whole
    model.model.embed_tokens.forward = lambda ids: sizes.add(len(ids)) or embed(ids)
    loader = DataLoader(prompts(), batch_sampler=[[0, 1, 2, 3, 4], [5]], collate_fn=lm.pack)
    options = options | {"micro_batch_size": 2}
    evaluator = Evaluator(lm.CausalLM(model), loader, {"m": lm.Perplexity()}, "torch", deepspeed_kwargs=options)
    return [each["generated"] for each in evaluator.driver.predict(loader)], max(sizes)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"strategy": STAGE_3}, STREAMING], ids=["whole", "streaming"])
def test_generation_is_cut_too(ranks, options):
    alone = [talker().generate(p["input_ids"][None])[0, len(p["input_ids"]) :].tolist() for p in prompts()]
    for answers, most_rows in ranks.run(2, generate, options):
        assert answers == alone and most_rows <= 2


def narrow():
    """It keeps much for each token, and computes little."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 1280, "initializer_range": 0.05}
    return tiny._built("llama", num_attention_heads=2, **sizes)


def narrow_with_lora():
    return tiny.lora(["q_proj", "up_proj", "down_proj"], narrow)


def documents(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(150, 250, (count,), generator=generator).tolist()
    drawn = [torch.randint(3, 12, (length,), generator=generator) for length in lengths]
    return [{"input_ids": ids, "labels": ids} for ids in drawn]


def kept_for_a_document(model):
    batch, meter = lm.pack(documents(20, 9)), Meter(())
    model.train_step(**batch)  # with the trial
    with meter:
        _outputs = model.train_step(**batch)  # which hold the graph
    return meter.total.live.total() / 20


def train_under_a_cap(build, strategy, for_a_document):
    """The weights after a step with default options, and how many documents this rank had in it."""
    model, rank = lm.CausalLM(tiny.seeded(build)), int(os.environ["RANK"])
    cap = psutil.Process().memory_info().data + 400 * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    rows = documents(int((8.1 + rank / 4) * cap / for_a_document), rank)
    trainer = Trainer(
        model,
        DataLoader(rows, batch_sampler=[list(range(len(rows)))], collate_fn=lm.pack),
        tiny.sgd(model),
        driver="torch",
        deepspeed_kwargs={"strategy": strategy},
        n_epochs=1,
        use_dist_sampler=False,
        progress_bar=None,
    )
    trainer.run()
    print(f"{len(rows)} documents keep {len(rows) * for_a_document / 2**20:.0f} MiB under a cap of {cap / 2**20:.0f}")
    return toy.weights_of(model.model), len(rows)


@pytest.mark.soak
@pytest.mark.parametrize("strategy", [STAGE_2, STAGE_3])
@pytest.mark.parametrize("build", [narrow, narrow_with_lora])
def test_a_batch_that_keeps_eight_times_the_ulimit_takes_the_same_step(ranks, strategy, build):
    if ranks.num_cards:
        pytest.skip("ulimit -d does not limit a card")
    for_a_document = kept_for_a_document(lm.CausalLM(tiny.seeded(build)))
    results = ranks.run(2, train_under_a_cap, build, strategy, for_a_document, timeout=900)
    print(*ranks.outputs)
    rows = [row for rank, (_, count) in enumerate(results) for row in documents(count, rank)]
    model, num_labels = tiny.seeded(build), sum(len(row["labels"]) - 1 for row in rows)
    first = toy.weights_of(model)
    for start in range(0, len(rows), 16):
        batch = tiny.padded(rows[start : start + 16])
        (-tiny.log_likelihoods(model, batch).sum() / num_labels).backward()
    tiny.sgd(model).step()
    expected = toy.weights_of(model)
    assert max((expected[name] - first[name]).abs().max() for name in first) > 1e-3
    for weights, _ in results:
        toy.assert_close(weights, expected, 1e-6)

"""Generating answers in an evaluation, beside the perplexity, and where a saved model's answers stop."""

import peft
import pytest
import transformers
from fastNLP import Evaluator, Metric
from torch.utils.data import ConcatDataset, DataLoader, Subset

from fastnlp_ds import lm
from fastnlp_ds.commands import cli
from tests.support import lm as tiny
from tests.support.chats import TOKENIZER

RECORDS = [{"question": "q" * number, "answer": str(number)} for number in range(1, 4)]


class Answers(Metric):
    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        self.found = []

    def update(self, generated, answer):
        self.found += zip(map(len, generated), answer, strict=True)

    def get_metric(self):
        return {"answers": str(self.found), "share": 1 / len(self.found)}


class Misspelt(Answers):
    def update(self, generatd):
        pass


def talker():
    model = tiny.seeded(lambda: tiny.talking(TOKENIZER))
    model.generation_config.eos_token_id = TOKENIZER.eos_token_id  # as a base model has it
    return model


def loaders():
    """One rank has no batch of the first."""
    prompts = lm.ChatDataset(RECORDS, TOKENIZER, prompts_only=True)
    scored = DataLoader(lm.ChatDataset(RECORDS, TOKENIZER), 3, collate_fn=lm.pack)
    return {"scored": scored, "asked": DataLoader(prompts, 2, collate_fn=lm.pack)}


def evaluate_both():
    model = lm.CausalLM(talker(), generation={"max_new_tokens": 3})
    metrics = {"p": lm.Perplexity(), "a": Answers()}
    trainer = tiny.trainer_for(
        model, tiny.rows(4), {"strategy": "deepspeed_stage_3"}, evaluate_dataloaders=loaders(), metrics=metrics
    )
    results = trainer.evaluator.run()
    with pytest.raises(ValueError, match="generatd"):
        Evaluator(model, loaders(), metrics | {"m": Misspelt()}, trainer.driver, progress_bar=None).run()
    return results


def test_each_loader_gets_the_metrics_that_can_read_it(ranks):
    perplexity = tiny.perplexity_of(talker(), list(loaders()["scored"].dataset))
    expected = {"perplexity#p#scored": pytest.approx(perplexity, rel=1e-5)}
    plain = Evaluator(
        lm.CausalLM(talker(), generation={"max_new_tokens": 3}), loaders(), {"p": lm.Perplexity()}, "torch"
    )
    assert plain.run() == expected
    expected |= {"answers#a#asked": "[(3, '1'), (3, '2'), (3, '3')]", "share#a#asked": 1 / 3}
    assert ranks.run(2, evaluate_both) == [expected] * 2


def test_an_answer_stops_at_the_end_of_its_turn_and_the_models_config_stays():
    network = talker()
    before = network.generation_config.to_dict()
    end = TOKENIZER.convert_tokens_to_ids("<|im_end|>")
    model = lm.CausalLM(network, generation={"max_new_tokens": 4, "sequence_bias": [[[end], 100.0]]})
    batch = next(iter(loaders()["asked"]))
    assert model.evaluate_step(**batch)["generated"] == [[end]] * 2
    model.generation["eos_token_id"] = 5
    assert model.evaluate_step(**batch)["generated"] == [[end] * 4] * 2
    assert network.generation_config.to_dict() == before
    with pytest.raises(ValueError, match="no setting 'max_new_token'. Did you mean 'max_new_tokens'"):
        lm.DPO(network, generation={"max_new_token": 4})


def save_tuned(folder):
    rows = lm.ChatDataset(RECORDS * 2, TOKENIZER)
    network = peft.get_peft_model(talker(), peft.LoraConfig(target_modules=["q_proj"]))
    model = lm.CausalLM(network, generation={"max_new_tokens": 3})
    trainer = tiny.trainer_for(model, ConcatDataset([Subset(rows, range(4))]), {})
    trainer.run()
    trainer.driver.save_pretrained(folder / "adapter")
    trainer.driver.save_pretrained(folder / "merged", merge=True)
    trainer.save_checkpoint(folder / "checkpoint")
    own_rows = tiny.trainer_for(lm.CausalLM(talker()), list(rows), {})
    own_rows.driver.save_pretrained(folder / "own rows", tokenizer=TOKENIZER)
    return network.generation_config.eos_token_id


def test_a_saved_model_stops_at_the_token_that_was_trained_and_has_no_setting_of_the_evaluation(ranks, tmp_path):
    assert ranks.run(2, save_tuned, tmp_path) == [TOKENIZER.eos_token_id] * 2
    cli.main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported"), "--merge"])
    cli.main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported adapter"), "--adapter-only"])
    for name in ("adapter", "exported adapter", "merged", "exported", "own rows"):
        config = transformers.GenerationConfig.from_pretrained(tmp_path / name)
        assert TOKENIZER.decode(config.eos_token_id) == "</s><|im_end|>", name
        assert config.max_new_tokens is None
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert opened.generation_config.eos_token_id == config.eos_token_id


def test_a_token_that_only_the_tokenizer_has_got_is_refused_with_the_fix():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>"], special_tokens=True)
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        lm.CausalLM(talker()).train_step(**lm.pack(list(lm.ChatDataset([{"text": "<think>"}], tokenizer))))

"""Evaluation and prediction in chunks."""

import pytest
import torch
from fastNLP import Accuracy, Evaluator
from torch.utils.data import DataLoader

from tests.support import chunks, sentences
from tests.support.pool import reusable
from tests.support.toy import STAGE_2, STAGE_3


class Classifier(chunks.Model):
    def evaluate_step(self, words, label):
        self.num_steps += 1
        scores = self.classifier(self.encoder(words)[:, 0])
        return {"pred": scores - scores.mean(0), "target": label}


def build():
    torch.manual_seed(0)
    return Classifier().eval(), DataLoader(sentences.sentences(49), 16, collate_fn=sentences.padded)


@reusable
def evaluated(options, num_bytes):
    model, loader = build()
    chunks.rows_seen()
    with chunks.little_room(num_bytes):
        evaluator = Evaluator(model, loader, {"acc": Accuracy()}, driver="torch", deepspeed_kwargs=options)
        results = evaluator.run()
        num_steps = model.num_steps
        predictions = evaluator.driver.predict(loader)
    return results, torch.stack([each["pred"] for each in predictions]), num_steps, chunks.rows_seen()


IN_STEP = {"strategy": STAGE_3, "config": {"zero_optimization": {"stage3_max_live_parameters": 10}}}


@pytest.mark.core("options, size", [(IN_STEP, "auto")])
@pytest.mark.parametrize("size", [5, "auto"])
@pytest.mark.parametrize("options", [{"strategy": STAGE_2}, {"strategy": STAGE_3}, IN_STEP])
def test_an_evaluator_and_predict_give_the_whole_batchs_outputs(ranks, options, size):
    model, loader = build()
    with torch.no_grad():
        expected = torch.cat([model.evaluate_step(batch["words"], batch["label"])["pred"] for batch in loader])
    labels = torch.cat([batch["label"] for batch in loader])
    found = ranks.run(2, evaluated, options | {"micro_batch_size": size}, 2**14 if size == "auto" else None)
    for results, predictions, num_steps, rows in found:
        torch.testing.assert_close(predictions, expected)
        assert results["acc#acc"] == pytest.approx(float((expected.argmax(1) == labels).float().mean()), abs=1e-5)
        assert num_steps == 2 and 1 < max(rows) <= 8

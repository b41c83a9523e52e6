"""Scripts on Transformers models whose rows differ so much in length that unpadding pays on a CPU."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tests.support import sentences, toy
from tests.support.pool import reusable

WIDTH = 128
NUM_WORDS = 40
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_BERT = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}
_BART = {"d_model": WIDTH, "dropout": 0.0, "pad_token_id": 0}
_BART |= {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 2), ("ffn_dim", 256))}
_T5 = {"d_model": WIDTH, "d_kv": 32, "num_heads": 4, "d_ff": 256, "num_layers": 2, "dropout_rate": 0.0}
CONFIGS = {
    "Bert": _BERT | _NO_DROPOUT,
    "Roberta": _BERT | _NO_DROPOUT | {"pad_token_id": 0},
    "XLMRoberta": _BERT | _NO_DROPOUT | {"pad_token_id": 0},
    "Electra": _BERT | _NO_DROPOUT | {"embedding_size": 64},
    "DistilBert": {"dim": WIDTH, "n_layers": 2, "n_heads": 4, "hidden_dim": 256, "dropout": 0.0}
    | {"attention_dropout": 0.0},
    "ModernBert": _BERT | {"local_attention": 8, "global_attn_every_n_layers": 2, "pad_token_id": 0},
    "DebertaV2": _BERT | _NO_DROPOUT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "GPT2": {"n_embd": WIDTH, "n_layer": 2, "n_head": 4}
    | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "Llama": _BERT | {"num_key_value_heads": 2},
    "Bart": _BART,
    "T5": _T5 | {"decoder_start_token_id": 0, "initializer_factor": 0.5},
}


def backbone(kind, head="Model", **settings):
    """A small model of Transformers, or with "fastNLP" in front of its kind of the copy there."""
    if kind.startswith("fastNLP"):
        from fastNLP.transformers import torch as library
    else:
        import transformers as library
    kind = kind.removeprefix("fastNLP")
    config = getattr(library, f"{kind}Config")(vocab_size=NUM_WORDS, **CONFIGS[kind] | settings)
    return getattr(library, kind + head)(config)


def _longer(sample):
    """One in every four is long, whether one rank reads them or two take turns."""
    times = 90 // len(sample["words"]) if sample["index"] % 8 in (0, 5) else 1
    return sample | {
        "words": sample["words"].repeat(times),
        "tags": (sample["words"] % sentences.NUM_TAGS).repeat(times),
    }


def collate(samples, side="right"):
    samples = [_longer(sample) for sample in samples]
    words, tags = (
        pad_sequence([sample[name] for sample in samples], True, value, side)
        for name, value in (("words", 0), ("tags", -100))
    )
    fields = {name: torch.tensor([sample[name] for sample in samples]) for name in ("index", "label")}
    return fields | {"words": words, "mask": (words > 0).long(), "tags": tags}


def loader(samples, batch_size, side="right"):
    return DataLoader(samples, batch_size, collate_fn=partial(collate, side=side))


@dataclass
class Pass:
    index: torch.Tensor
    words: torch.Tensor
    mask: torch.Tensor
    tags: torch.Tensor
    label: torch.Tensor


def plainly(model, p):
    return model.encoder(p.words, attention_mask=p.mask)[0]


class Model(nn.Module):
    """`encode` gets the model and a `Pass`, and `loss` the states too."""

    def __init__(self, loss, kind="Bert", encode=plainly, prepare=None, **settings):
        super().__init__()
        self.encoder = backbone(kind, **settings)
        self.tagger = nn.Linear(WIDTH, sentences.NUM_TAGS)
        self.loss = loss
        self.encode = encode
        self.num_steps = 0
        if prepare:
            prepare(self)

    def train_step(self, index, words, mask, tags, label):
        self.num_steps += 1
        p = Pass(index, words, mask, tags, label)
        loss = self.loss(self, p, self.encode(self, p))
        return loss if isinstance(loss, dict) else {"loss": loss}


def of_tags(model, p, states):
    scores = model.tagger(states).float()
    return {"loss": functional.cross_entropy(scores.flatten(0, 1), p.tags.flatten()), "scores": scores}


def of_rows(model, p, pooled):
    return functional.cross_entropy(model.tagger(pooled).float(), p.label)


def masked_mean(model, p, states):
    return of_rows(model, p, (states * p.mask[..., None]).sum(1) / p.mask.sum(1, keepdim=True))


class Seq2Seq(nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        self.model = backbone(kind, "ForConditionalGeneration", **settings)

    def train_step(self, words, mask, tags):
        return self.model(words, attention_mask=mask, labels=tags[:, :70].contiguous())


@dataclass(kw_only=True)
class Script(sentences.Script):
    loader: object = loader
    num_samples: int = 24
    batch_size: int = 4
    n_epochs: int = 1
    learning_rate: float = 0.05


def script_of(loss, kind="Bert", encode=plainly, prepare=None, config=None, **settings):
    return Script(model=partial(Model, loss, kind, encode, prepare, **config or {}), **settings)


@dataclass
class Result:
    state: dict
    num_steps: int | None
    ways: set
    refusals: str
    counts: Counter


@reusable
def on_ranks(script):
    trainer = script.new_trainer()
    trainer.run()
    unpadding = trainer.driver.runtime.unpadding
    with trainer.driver.weights():
        state = sentences.state_of(trainer.model)
    ways = {way.name for way in unpadding.ways.values()}
    refusals = "; ".join(unpadding.refusals.values())
    return Result(state, getattr(trainer.model, "num_steps", None), ways, refusals, unpadding.counts)


def assert_like_alone(ranks, num_ranks, script, tolerance=1e-5, *, num_replicas=None):
    """Every rank ends with the weights of fastNLP alone. Returns rank 0's result."""
    expected = sentences.alone(script, num_replicas or num_ranks)
    first = sentences.state_of(script.new_model())
    assert max((expected.state[name] - first[name]).abs().max() for name in first) > 5 * tolerance
    results = ranks.run(num_ranks, on_ranks, script)
    for result in results:
        toy.assert_close(result.state, expected.state, tolerance)
        assert result.num_steps == expected.num_steps
    return results[0]


def assert_like_padded(ranks, num_ranks, script, tolerance=1e-5):
    """For a script in which ranks, or 16 bits, already differ from fastNLP alone in a documented way."""
    padded = replace(script, options=script.options | {"unpad": False})
    result, expected = (ranks.run(num_ranks, on_ranks, each)[0] for each in (script, padded))
    toy.assert_close(result.state, expected.state, tolerance)
    assert result.num_steps == expected.num_steps
    return result


def assert_unpadded(result, way="PACKED"):
    assert (result.ways, result.refusals) == ({way}, "")
    assert result.counts["left out"] > 0.8 * result.counts["padding"] > 0.4 * result.counts["places"], result.counts

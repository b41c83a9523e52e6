"""Which modules of a model are cut, and that it trains as under fastNLP alone whichever they are."""

import random
from functools import partial

import pytest
import torch
import transformers
from fastNLP.models.torch import BiLSTMCRF
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from fastnlp_ds.nn import MoE, ShardedEmbedding
from tests.support import sentences, tiers
from tests.support.chunks import Encoder, Model, assert_like_alone
from tests.support.sentences import Script, adversary
from tests.support.toy import STAGE_0, STAGE_2, STAGE_3, STAGES

SIZES = {"vocab_size": 23, "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
LITTLE = 2**14


class Bert(nn.Module):
    """It has the logits and all hidden states of a masked language model, of which it reads `states` late."""

    def __init__(self, states=False):
        super().__init__()
        config = transformers.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        self.bert = transformers.BertForMaskedLM(config)
        self.states = states
        self.num_steps = 0

    def train_step(self, words, label):
        self.num_steps += 1
        outputs = self.bert(words, attention_mask=(words > 0).long(), output_hidden_states=True)
        loss = functional.cross_entropy(outputs.hidden_states[-1][:, 0, :3], label)
        if self.states and self.num_steps > 2:
            loss = loss + outputs.logits[:, 0].square().mean()
        return {"loss": loss}


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 23, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
        self.t5 = transformers.T5ForConditionalGeneration(config)

    def train_step(self, words):
        labels = words.masked_fill(words == 0, -100)[:, 1:].contiguous()
        return {"loss": self.t5(words, attention_mask=words > 0, labels=labels).loss}


def bart(config):
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "max_position_embeddings": 12}
    return transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=99, dropout=0.0, **sizes, **heads)
    )


def llama(config):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | {"vocab_size": 99}))


class Labelled(nn.Module):
    """It returns the model's own loss, and its logits."""

    def __init__(self, build, reads=False):
        super().__init__()
        sizes = SIZES | {"vocab_size": 99}
        self.model = build(transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0))
        self.reads = reads

    def train_step(self, words):
        outputs = self.model(words, attention_mask=(words > 0).long(), labels=words.masked_fill(words < 6, -100))
        penalty = 0.1 * outputs.logits[:, 0].square().mean() if self.reads else 0
        return {"loss": outputs.loss + penalty, "logits": outputs.logits}


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()
        self.head = nn.Linear(10, 90)

    def train_step(self, words):
        logits = (self.head(self.encoder(words))[:, :-1] / 2).transpose(1, 2)
        return {"loss": functional.cross_entropy(logits, words[:, 1:], ignore_index=0)}


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class Fused(Transposed):
    def train_step(self, words):
        hidden = self.encoder(words)
        return {"loss": Halved.apply(self.head(hidden))[:, 0].square().mean() + hidden[:, 0].square().mean()}


class Crf(BiLSTMCRF):
    def __init__(self):
        super().__init__((23, 6), sentences.NUM_TAGS, hidden_size=8, dropout=0.0)

    def train_step(self, words):
        return super().train_step(words, words % sentences.NUM_TAGS, (words > 0).sum(1))


class Trimming(nn.Module):
    """Its mean takes in the padding up to the longest row that it is given."""

    def __init__(self, dropout):
        super().__init__()
        self.embedding = nn.Embedding(23, 10)
        self.lstm = nn.LSTM(10, 10, batch_first=True)

    def forward(self, words):
        packed = pack_padded_sequence(self.embedding(words), (words > 0).sum(1).cpu(), True, enforce_sorted=False)
        hidden = pad_packed_sequence(self.lstm(packed)[0], True)[0]
        return self.embedding(words) + hidden.mean(1, keepdim=True)


class Normed(Encoder):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.BatchNorm1d(10)

    def forward(self, words):
        return self.norm(super().forward(words).transpose(1, 2)).transpose(1, 2)


class Centred(Encoder):
    def forward(self, words):
        hidden = super().forward(words)
        return hidden - hidden[:, :1].mean(0)


class Routed(Encoder):
    def __init__(self, dropout):
        super().__init__()
        self.moe = MoE(10, 8, num_experts=4)

    def forward(self, words):
        return self.moe(super().forward(words))[0]


class Tabled(Encoder):
    def __init__(self, dropout):
        super().__init__()
        self.embedding = ShardedEmbedding(23, 10)


class Counting(Encoder):
    """Its outputs depend on how often it has been called, and on a mode that the step sets around a call."""

    def __init__(self, dropout):
        super().__init__()
        self.num_calls = 0
        self.factor = 1.0

    def forward(self, words):
        self.num_calls += 1
        return (super().forward(words) * self.factor * (1 + self.num_calls / 10)).tanh()


def twice(model, p):
    model.encoder.factor = 0.5
    other = model.encoder(p.words.flip(1).clamp(min=1))
    model.encoder.factor = 1.0
    return functional.cross_entropy(p.hidden[:, 0] @ other[:, 0].T, torch.arange(len(other)))


class Storing(Encoder):
    def forward(self, words):
        self.first = self.layers[0](self.embedding(words))
        return self.layers[1](self.first)


def with_stored(model, p):
    return sentences.samples(model, p) + model.encoder.first[:, 0].square().mean()


class Hooked(Model):
    def __init__(self):
        super().__init__(self.with_noise)
        self.encoder.embedding.register_forward_hook(lambda _, __, out: out - out[:, :1].mean(0))

    @staticmethod
    def with_noise(model, p):
        return sentences.samples(model, p)


class Checkpointed(Normed):
    def __init__(self, dropout, *, use_reentrant):
        super().__init__(dropout)
        self.use_reentrant = use_reentrant

    def forward(self, words):
        hidden = checkpoint(self.layers[0], self.embedding(words), use_reentrant=self.use_reentrant)
        return self.norm(self.layers[1](hidden)[:, 0])[:, None] + hidden


class Stem(nn.Module):
    """The gradient of `encoder`'s input goes on to an embedding, and the step edits that input afterwards."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(23, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)

    def train_step(self, words, label):
        hidden = self.embedding(words.T) * 2
        encoded = self.encoder(hidden, src_key_padding_mask=words == 0)
        return {"loss": functional.cross_entropy((encoded + hidden)[0, :, :3], label)}


def with_encoder(encoder, loss=sentences.several):
    return partial(Model, loss, encoder)


MODELS = {
    "bert": (Bert, "in bert"),
    "an output that is read late": (partial(Bert, states=True), "in bert"),
    "t5": (Translator, "in t5.encoder, t5.decoder"),
    "a crf": (Crf, "in lstm"),
    "trimming": (with_encoder(Trimming), "in encoder.lstm"),
    "batch norm": (with_encoder(Normed), "encoder runs whole, as it holds a batch norm"),
    "centring": (with_encoder(Centred), "encoder runs whole, as its outputs for a row depend on the other rows"),
    "experts": (with_encoder(Routed), "encoder runs whole, as it holds an MoE layer"),
    "a counter and a mode": (with_encoder(Counting, twice), "in encoder"),
    "a stored state": (with_encoder(Storing, with_stored), "encoder runs whole, as it keeps state"),
    "a hook": (Hooked, "encoder runs whole, as a hook within it"),
    "a checkpoint": (with_encoder(partial(Checkpointed, use_reentrant=False)), "in encoder.layers.1"),
    "a reentrant checkpoint": (with_encoder(partial(Checkpointed, use_reentrant=True)), "in encoder.layers.1"),
    "a masked language model": (partial(Labelled, transformers.BertForMaskedLM), "in model.bert, model.cls.pred"),
    "bart": (partial(Labelled, bart), "in model.model, model.lm_head"),
    "a causal model": (partial(Labelled, llama), "in model.model, model.lm_head"),
    "logits that are read": (partial(Labelled, llama, reads=True), "in model.model"),
    "a fused loss": (Fused, "in encoder"),
    "a transposed cross-entropy": (Transposed, "in encoder, head"),
    "time first": (Stem, "in encoder"),
}


WITH_HEAD = "a transposed cross-entropy"
ONE_RANK, BY_NUMBER, SHARDED = (STAGE_0, 1, 3), (STAGE_2, 2, 3), (STAGE_3, 2, LITTLE)


def script_of(model, **settings):
    return Script(model=model, **{"batch_size": 10, "num_samples": 43, "n_epochs": 1} | settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        *((name, ONE_RANK) for name in MODELS),
        *(
            tiers.repeat(name, setting)
            for name in MODELS
            for setting in (BY_NUMBER, SHARDED)
            if (name, setting) != (WITH_HEAD, SHARDED)
        ),
        (WITH_HEAD, SHARDED),
    ],
    ids=str,
)
def test_a_model_is_cut_where_that_changes_nothing(ranks, name, setting):
    strategy, num_ranks, size = setting
    model, line = MODELS[name]
    script = script_of(model, strategy=strategy, learning_rate=0.05)
    shown = assert_like_alone(ranks, num_ranks, script, size, tolerance=2e-5)[0].line
    assert (line if num_ranks == 1 else "at a time in") in shown


SETTINGS = {
    "a second pass": ({"callbacks": adversary}, 1e-5),
    "activation_checkpointing": ({"options": {"activation_checkpointing": True}}, 1e-5),
    "bf16": ({"options": {"precision": "bf16"}}, 1e-2),
    "bf16-mixed": ({"options": {"precision": "bf16-mixed"}}, 1e-2),
    "fp16": ({"options": {"precision": "fp16", "config": {"fp16": {"initial_scale_power": 6}}}}, 1e-2),
}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [STAGE_2, tiers.repeat(STAGE_3)])
@pytest.mark.parametrize("name", SETTINGS)
def test_other_features_work_in_chunks(ranks, name, strategy):
    settings, tolerance = SETTINGS[name]
    script = script_of(**{"model": partial(Model, sentences.several), "strategy": strategy} | settings)
    for result in assert_like_alone(ranks, 2, script, 3, tolerance=tolerance):
        assert max(result.rows) == 3


class WithoutDecay(Script):
    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("encoder", "strategy"), [(Encoder, STAGE_3), (Tabled, STAGE_2)])
def test_a_rank_with_fewer_rows_than_chunks_keeps_step(ranks, encoder, strategy):
    script = WithoutDecay(model=with_encoder(encoder), strategy=strategy, batch_size=3, num_samples=9, n_epochs=1)
    one, another = assert_like_alone(ranks, 2, script, 1)
    assert "encoder.layers.0" in one.line if encoder is Tabled else one.rows == another.rows == [1] * 10


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = llama(None)

    def train_step(self, words):
        return {"loss": self.model(words, labels=words.masked_fill(words == 0, -100), use_cache=False).loss}


@pytest.mark.parametrize("split", [tiers.repeat("sequence_parallel"), tiers.repeat("tensor_parallel")])
def test_ranks_that_share_a_batch_cut_it_alike(ranks, split):
    script = script_of(Wrapped, options={split: 2}, num_samples=20)
    assert "at a time in model.model" in assert_like_alone(ranks, 2, script, 4, num_replicas=1)[0].line


@pytest.mark.parametrize("seed", [0, 1, *map(tiers.repeat, range(2, 100))])
@pytest.mark.core("seed", [0])
def test_a_drawn_run(ranks, seed):
    draw = random.Random(seed)
    encoder = draw.choice([Encoder, Encoder, Normed, Centred, Counting, Trimming])
    loss = draw.choice([sentences.several, sentences.in_batch, sentences.dice, sentences.switched_on])
    script = script_of(
        with_encoder(encoder, loss),
        strategy=draw.choice(STAGES),
        batch_size=draw.randrange(3, 9),
        num_samples=draw.randrange(25, 40),
    )
    size = draw.choice([1, 2, 5, 2**12, 2**13, 2**14])
    print(script, size)
    assert_like_alone(ranks, draw.choice([1, 2, 2, 3]), script, size, tolerance=2e-5)

"""Public models and the losses of public fastNLP projects train as under fastNLP alone."""

from functools import partial

import pytest
import torch
import transformers
from fastNLP.models.torch import BiaffineParser
from fastNLP.modules.torch import LSTM, ConditionalRandomField
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from tests.support.sentences import NUM_TAGS, STAGES_AND_RANKS, Encoder, Script, assert_like_alone, padded
from tests.support.toy import STAGE_0, STAGE_1, STAGE_2, STAGE_3

SIZES = {"vocab_size": 23, "hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}


def bert_config():
    return transformers.BertConfig(
        **SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0, initializer_range=0.2
    )


def t5():
    sizes = {"vocab_size": 23, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def for_transformers(batch):
    named = {"input_ids": batch["words"], "attention_mask": (batch["words"] > 0).long(), "labels": batch["tags"]}
    return named | {"next_sentence_label": batch["label"] % 2}


def as_text(batch):
    words = batch["words"]
    return {"input_ids": words, "attention_mask": (words > 0).long(), "labels": words.masked_fill(words == 0, -100)}


def pretraining():
    return transformers.BertForPreTraining(bert_config())


def mixtral():
    experts = {"num_key_value_heads": 1, "num_local_experts": 4, "output_router_logits": True}
    config = transformers.MixtralConfig(**SIZES, **experts, router_aux_loss_coef=0.5, initializer_range=0.3)
    return transformers.MixtralForCausalLM(config)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.t5 = t5()

    def train_step(self, words):
        labels = words.masked_fill(words == 0, -100)[:, 1:].contiguous()
        return {"loss": self.t5(words, attention_mask=words > 0, labels=labels).loss}


def parser(encoder):
    return BiaffineParser(
        (23, 6), 7, 4, NUM_TAGS, rnn_hidden_size=8, arc_mlp_size=5, label_mlp_size=5, dropout=0.0, encoder=encoder
    )


def as_trees(batch):
    words, lengths = batch["words"], (batch["words"] > 0).sum(1)
    return {
        "words1": words,
        "words2": words % 7,
        "seq_len": lengths,
        "target1": words % lengths[:, None],
        "target2": words % NUM_TAGS,
    }


class ContrastiveGenerator(nn.Module):
    """As in CoNT: the reference is ranked above the model's own guesses, and above other samples' references."""

    def __init__(self):
        super().__init__()
        self.t5 = t5()
        self.projection = nn.Linear(8, 8)

    def pooled(self, hidden, mask):
        return (self.projection(hidden).relu() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def decoded(self, targets, source, mask):
        inputs = functional.pad(targets, (1, -1))
        return self.t5.decoder(inputs, encoder_hidden_states=source, encoder_attention_mask=mask, use_cache=False)[0]

    def train_step(self, words):
        mask, count = words > 0, len(words)
        source = self.t5.encoder(words, attention_mask=mask).last_hidden_state
        logits = self.t5.lm_head(self.decoded(words, source, mask))
        likelihood = functional.cross_entropy(logits.transpose(1, 2), words, ignore_index=0)
        guesses = (logits.detach().argmax(2).clamp(min=1) * mask)[:, None]
        candidates = torch.cat([guesses, words.expand(count, -1, -1)], 1)
        overlap = ((candidates == words[:, None]) & mask[:, None]).sum(2) + torch.arange(count + 1) / 100
        candidates = candidates.gather(
            1, overlap.argsort(1, descending=True)[:, :3, None].expand(-1, -1, words.shape[1])
        )
        each = candidates.shape[1]
        flat = candidates.flatten(0, 1)
        hidden = self.decoded(flat, source.repeat_interleave(each, 0), mask.repeat_interleave(each, 0))
        features = self.pooled(hidden, flat > 0).view(count, each, -1)
        likeness = torch.cosine_similarity(self.pooled(source, mask)[:, None], features, dim=2)
        ranking = sum((likeness[:, gap:] - likeness[:, :-gap] + 0.01 * gap).relu().mean() for gap in range(1, each))
        return {"loss": likelihood + ranking}


class ManyTasks(nn.Module):
    """As in fastHan: a batch is of one task, which is tagging with a CRF or parsing with a mean over the padding."""

    def __init__(self):
        super().__init__()
        self.encoder = Encoder()
        self.tagger = nn.Linear(10, NUM_TAGS)
        self.crf = ConditionalRandomField(NUM_TAGS)
        self.arcs = nn.Linear(10, 10)

    def train_step(self, words, task):
        hidden, mask = self.encoder(words), words > 0
        if task[0] == 0:
            return {"loss": 0.2 * self.crf(self.tagger(hidden), words % NUM_TAGS, mask).mean()}
        scores = (self.arcs(hidden) @ hidden.transpose(1, 2)).masked_fill(~mask[:, None], -torch.inf)
        heads = words % mask.sum(1, keepdim=True)
        return {"loss": (functional.cross_entropy(scores.transpose(1, 2), heads, reduction="none") * mask).mean()}


def with_tasks(samples):
    return padded(samples) | {"task": torch.tensor([sample["task"] for sample in samples])}


def a_task_for_each_step(samples, batch_size):
    return DataLoader(
        [sample | {"task": sample["index"] // 18 % 2} for sample in samples], batch_size, collate_fn=with_tasks
    )


class Extractor(nn.Module):
    """As in fastIE: spans are scored in a table, and the relations of the batch's entities in pairs."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(23, 6)
        self.lstm = LSTM(6, 5, bidirectional=True, batch_first=True)
        self.spans = nn.Bilinear(10, 10, 3)
        self.relations = nn.Linear(20, 4)

    def train_step(self, words, tags):
        mask = words > 0
        hidden = self.lstm(self.embedding(words), mask.sum(1))[0]
        starts, ends = torch.broadcast_tensors(hidden[:, :, None], hidden[:, None])
        is_span = (mask[:, :, None] & mask[:, None]).triu()
        kinds = functional.one_hot((words[:, :, None] + words[:, None]) % 3, 3).float()
        of_spans = functional.binary_cross_entropy_with_logits(self.spans(starts, ends), kinds, reduction="none")
        is_pair = is_span & (tags >= 0)[:, :, None] & (tags >= 0)[:, None]
        scores = self.relations(torch.cat([starts, ends], 3))[is_pair]
        relations = (tags[:, :, None] + tags[:, None])[is_pair] % 4
        of_pairs = functional.cross_entropy(scores, relations, reduction="sum") / is_pair.sum().clamp(min=1)
        return {"loss": (of_spans.sum(3) * is_span).sum() / is_span.sum() + of_pairs}


MODELS = {
    "BertForPreTraining": (Script(model=pretraining, trainer={"input_mapping": for_transformers}), "WEIGHTS"),
    "T5": (Script(model=Translator), "WEIGHTS"),
    "Mixtral": (Script(model=mixtral, trainer={"input_mapping": as_text}), "WEIGHTS"),
    "BiaffineParser": (Script(model=partial(parser, "lstm"), trainer={"input_mapping": as_trees}), "ROWS"),
    "BiaffineParser, variational": (
        Script(model=partial(parser, "var-lstm"), trainer={"input_mapping": as_trees}),
        "ROWS",
    ),
    "CoNT": (Script(model=ContrastiveGenerator), "ROWS"),
    "fastHan": (Script(model=ManyTasks, loader=a_task_for_each_step), "ROWS"),
    "fastIE": (Script(model=Extractor), "WEIGHTS"),
}


@pytest.mark.parametrize(("strategy", "num_ranks"), STAGES_AND_RANKS)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.core(
    ("name", "strategy", "num_ranks"),
    [
        ("BertForPreTraining", STAGE_3, 2),
        ("Mixtral", STAGE_2, 2),
        ("BiaffineParser", STAGE_1, 3),
        ("fastHan", STAGE_0, 2),
    ],
)
def test_a_model(ranks, name, strategy, num_ranks):
    script, way = MODELS[name]
    script = Script(
        **vars(script) | {"strategy": strategy, "num_samples": 29, "learning_rate": 0.03, "few_rows": num_ranks == 2}
    )
    assert_like_alone(ranks, num_ranks, script, way)

"""Train a small decoder whose feed-forward blocks are SwiGLU experts, spread over the ranks.

    python examples/moe_language_model.py
    python examples/moe_language_model.py --train docs.json --experts 8

It reports the perplexity of held-out words, and each expert's share of them. With no arguments it reads the docstrings
of Python's standard library.
"""

import fastnlp_ds  # this import is the whole set-up

import math
import sys

import torch
from fastNLP import Metric, Trainer, Vocabulary
from fastnlp_ds.data import read_documents
from fastnlp_ds.nn import MoE
from torch import nn
from torch.utils.data import DataLoader

import arguments
import datafiles
from metrics import Loss

LENGTH, MAX_WORDS, END, IGNORED = 64, 4000, "<end>", -100


class Block(nn.Module):
    def __init__(self, width, num_experts):
        super().__init__()
        self.attention_norm, self.experts_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.moe = MoE(width, 2 * width, num_experts=num_experts, top_k=min(2, num_experts))
        self.dropout = nn.Dropout(0.1)

    def forward(self, hidden, mask):
        heads = self.query_key_value(self.attention_norm(hidden)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.dropout(self.merge(attended.transpose(1, 2).flatten(2)))
        output, balance_loss, tokens_per_expert = self.moe(self.experts_norm(hidden), mask)
        return hidden + self.dropout(output), balance_loss, tokens_per_expert


class Decoder(nn.Module):
    def __init__(self, num_words, width, num_layers, num_experts):
        super().__init__()
        self.words, self.places = nn.Embedding(num_words, width), nn.Embedding(LENGTH, width)
        self.blocks = nn.ModuleList(Block(width, num_experts) for _ in range(num_layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, num_words)
        self.head.weight = self.words.weight
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, ids, target):
        hidden = self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        mask, balance_loss, loads = target != IGNORED, 0, []
        for block in self.blocks:
            hidden, own_loss, tokens_per_expert = block(hidden, mask)
            balance_loss = balance_loss + own_loss
            loads.append(tokens_per_expert)
        cross_entropy = nn.functional.cross_entropy(self.head(self.norm(hidden[mask])).float(), target[mask])
        return cross_entropy, balance_loss, torch.stack(loads)

    def train_step(self, ids, target):
        cross_entropy, balance_loss, _ = self(ids, target)
        return {"loss": cross_entropy + 0.01 * balance_loss, "cross_entropy": cross_entropy}

    def evaluate_step(self, ids, target):
        cross_entropy, _, loads = self(ids, target)
        return {"loss": cross_entropy, "loss_weight": (target != IGNORED).sum(), "loads": loads}


class Load(Metric):
    """For each layer, each expert's share of the choices."""

    def __init__(self):
        super().__init__(backend="torch")
        self.reset()

    def reset(self):
        self.counts = 0

    def update(self, loads):
        self.counts = self.counts + loads.cpu()

    def get_metric(self):
        counts = sum(self.all_gather_object(self.counts))
        shares = (counts / counts.sum(1, keepdim=True)).tolist()
        return {f"layer {number}": " ".join(f"{share:.0%}" for share in row) for number, row in enumerate(shares)}


def read_words(args):
    """The documents to train and to test on, each as its words."""

    def read(path):
        options = {"document_per_line": args.document_per_line, "text_column": args.text_column}
        return [[*datafiles.words(text), END] for text in read_documents(path, args.encoding, **options)]

    documents = read(args.train) if args.train else [[*datafiles.words(t), END] for t, _ in datafiles.docstrings()]
    train, test = (documents, read(args.test)) if args.test else datafiles.split(documents, len(documents) // 10)
    if not train or not test:
        raise ValueError("There are too few documents: give five or more, or some each to --train and --test.")
    return train, test


def rows(documents, vocabulary):
    """Every word is a target once. The last row is padded."""
    ids = torch.tensor([vocabulary.to_index(word) for document in [[END], *documents] for word in document])
    padding = (0, -(len(ids) - 1) % LENGTH)
    inputs, targets = nn.functional.pad(ids[:-1], padding), nn.functional.pad(ids[1:], padding, value=IGNORED)
    return [{"ids": a, "target": b} for a, b in zip(inputs.split(LENGTH), targets.split(LENGTH), strict=True)]


def main():
    kind = "a text, JSON, JSON Lines, CSV or TSV file of documents"
    flags = arguments.parser(__doc__, kind, held_out="a tenth of them", lr=3e-3, epochs=4, pretrained=False)
    flags.add_argument("--experts", type=arguments.positive(int), default=8, help="in each layer (default: 8)")
    flags.add_argument("--layers", type=arguments.positive(int), default=2, help="(default: 2)")
    flags.add_argument("--width", type=arguments.positive(int), default=96, help="a multiple of 4 (default: 96)")
    flags.add_argument("--document_per_line", "--document-per-line", action="store_true", help="in a text file")
    flags.add_argument("--text_column", "--text-column", help="of a table or a record (default: content or text)")
    arguments.add_encoding(flags)
    arguments.add_saving(flags, export=False)
    args = arguments.parse(flags)
    if args.width % 4:
        flags.error("--width must be a multiple of 4, the number of attention heads")
    try:
        train, test = read_words(args)
    except (ValueError, OSError) as error:
        sys.exit(str(error))

    vocabulary = Vocabulary(max_size=MAX_WORDS, min_freq=2).add_word_lst([word for words in train for word in words])
    torch.manual_seed(args.seed)
    model = Decoder(len(vocabulary), args.width, args.layers, args.experts)
    trainer = Trainer(
        model,
        DataLoader(rows(train, vocabulary), args.batch_size, shuffle=True),
        torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.1),
        driver="torch",
        device=args.devices,
        deepspeed_kwargs={"strategy": args.strategy, "precision": args.precision},
        n_epochs=args.epochs,
        evaluate_dataloaders=DataLoader(rows(test, vocabulary), args.batch_size),
        metrics={"held-out": Loss(), "load": Load()},
        callbacks=arguments.callbacks(args.save),
    )
    trainer.run(resume_from=fastnlp_ds.latest_checkpoint(args.save) if args.save else None)

    results = trainer.evaluator.run()
    if trainer.driver.is_global_zero():
        print(f"held-out perplexity: {math.exp(results['loss#held-out']):.1f}")


if __name__ == "__main__":
    main()

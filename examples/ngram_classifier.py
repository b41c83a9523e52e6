"""Train a classifier of hashed n-grams, whose table of millions of rows is split over the ranks.

    python examples/ngram_classifier.py
    python examples/ngram_classifier.py --train train.csv --test test.csv --rows 4000000

With no arguments it learns which package of Python's standard library a docstring comes from.
"""

import fastnlp_ds  # this import is the whole set-up

import itertools
import sys
import zlib

import torch
from fastNLP import Accuracy, DataSet, Trainer, prepare_torch_dataloader
from fastnlp_ds.nn import ShardedEmbedding
from torch import nn

import arguments
import datafiles

MAX_WORDS, PADDING = 64, 0


def hashed_ngrams(text, rows):
    """Words, pairs of words, and runs of 3 to 5 characters. Unlike hash(), crc32 is the same in every process."""
    words = [f"<{word}>" for word in datafiles.words(text)[:MAX_WORDS] or [""]]
    pairs = [first + second for first, second in itertools.pairwise(words)]
    runs = [word[at : at + size] for word in words for size in (3, 4, 5) for at in range(len(word) - size + 1)]
    return [1 + zlib.crc32(ngram.encode()) % (rows - 1) for ngram in words + pairs + runs]


class NgramClassifier(nn.Module):
    def __init__(self, rows, width, num_labels):
        super().__init__()
        self.table = ShardedEmbedding(rows, width, padding_idx=PADDING, std=0.01)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(width, num_labels))

    def forward(self, ids):
        return self.head(self.table(ids).sum(1) / (ids != PADDING).sum(1, keepdim=True))

    def train_step(self, ids, target):
        return {"loss": nn.functional.cross_entropy(self(ids).float(), target)}

    def evaluate_step(self, ids):
        return {"pred": self(ids).argmax(-1)}


def main():
    flags = arguments.parser(__doc__, "a CSV or TSV file with a text column and a label column", pretrained=False)
    flags.add_argument("--rows", type=arguments.positive(int), default=2_000_000, help="(default: 2000000)")
    flags.add_argument("--width", type=arguments.positive(int), default=64, help="(default: 64)")
    arguments.add_columns(flags)
    arguments.add_saving(flags, export=False)
    args = arguments.parse(flags)
    if args.rows < 2:
        flags.error("--rows must be 2 or more, since the first row is for padding")
    try:
        train, test, labels = datafiles.labelled_texts(args)
    except datafiles.DataError as error:
        sys.exit(str(error))

    def loader(pairs, shuffle):
        ids, targets = [hashed_ngrams(text, args.rows) for text, _ in pairs], [labels.index(y) for _, y in pairs]
        return prepare_torch_dataloader(DataSet({"ids": ids, "target": targets}), args.batch_size, shuffle=shuffle)

    torch.manual_seed(args.seed)
    model = NgramClassifier(args.rows, args.width, len(labels))
    trainer = Trainer(
        model,
        loader(train, shuffle=True),
        torch.optim.Adam(model.parameters(), lr=args.lr),
        driver="torch",
        device=args.devices,
        deepspeed_kwargs={"strategy": args.strategy, "precision": args.precision},
        n_epochs=args.epochs,
        evaluate_dataloaders=loader(test, shuffle=False),
        metrics={"test": Accuracy()},
        callbacks=arguments.callbacks(args.save),
    )
    trainer.run(resume_from=fastnlp_ds.latest_checkpoint(args.save) if args.save else None)

    results = trainer.evaluator.run()
    if trainer.driver.is_global_zero():
        print(f"test accuracy: {results['acc#test']:.4f}")


if __name__ == "__main__":
    main()

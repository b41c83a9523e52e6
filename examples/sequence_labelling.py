"""Train a tagger on DeepSpeed, and report its span F1.

    python examples/sequence_labelling.py
    python examples/sequence_labelling.py --train train.conll --test test.conll --model google-bert/bert-base-cased

With no arguments it learns which words had capitals in the lower-cased docstrings of Python's standard library.
"""

import fastnlp_ds  # noqa: F401  this import is the whole set-up

import re
import sys

import torch
from fastNLP import DataSet, SpanFPreRecMetric, Trainer, Vocabulary, prepare_torch_dataloader, seq_len_to_mask
from torch import nn

import arguments
import datafiles


class Tagger(nn.Module):
    """`starts` gives, for each word, the place of its first token in `ids`."""

    def scores(self, ids, mask, starts):
        scores = self(ids, mask)
        return scores.gather(1, starts[..., None].expand(-1, -1, scores.shape[-1])).float()

    def train_step(self, ids, mask, starts, target, seq_len):
        real = seq_len_to_mask(seq_len).bool()
        return {"loss": nn.functional.cross_entropy(self.scores(ids, mask, starts)[real], target[real])}

    def evaluate_step(self, ids, mask, starts):
        return {"pred": self.scores(ids, mask, starts).argmax(-1)}


class Convolutional(Tagger):
    def __init__(self, sentences, num_tags):
        super().__init__()
        self.vocabulary = Vocabulary(min_freq=2).add_word_lst([word.lower() for words in sentences for word in words])
        self.embedding = nn.Embedding(len(self.vocabulary), 64)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.context = nn.Sequential(nn.Dropout(0.3), nn.Conv1d(64, 128, 3, padding=1), nn.ReLU())
        self.head = nn.Linear(128, num_tags)

    def tokenize(self, words):
        return [self.vocabulary.to_index(word.lower()) for word in words], list(range(len(words)))

    def forward(self, ids, mask):
        return self.head(self.context((self.embedding(ids) * mask[..., None]).mT).mT)


class Pretrained(Tagger):
    def __init__(self, name, num_tags):
        import transformers

        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
        self.network = transformers.AutoModelForTokenClassification.from_pretrained(
            name, num_labels=num_tags, ignore_mismatched_sizes=True, dtype=torch.float32
        )
        self.max_tokens = min(self.tokenizer.model_max_length, 512)

    def tokenize(self, words):
        words = [word if self.tokenizer.tokenize(word) else "?" for word in words]
        encoding = self.tokenizer(words, is_split_into_words=True)
        if len(encoding["input_ids"]) > self.max_tokens:
            sys.exit(f"The sentence {' '.join(words[:8])!r}... has over {self.max_tokens} tokens. Split it.")
        return encoding["input_ids"], [encoding.word_ids().index(word) for word in range(len(words))]

    def forward(self, ids, mask):
        return self.network(input_ids=ids, attention_mask=mask).logits


def capitalised_names():
    sentences = []
    for text, _ in datafiles.docstrings():
        words, tags = re.findall(r"\w+|\S", text)[:60], []
        for before, word in zip([".", *words], words, strict=False):
            named = word[1:] != word[1:].lower() or (word[0].isupper() and before not in ".:")
            tags.append("O" if not named else "B-name" if tags[-1:] in ([], ["O"]) else "I-name")
        sentences.append(([word.lower() for word in words], tags))
    return sentences


def tag_vocabulary(seen):
    """Every tag of the scheme. fastNLP tells the scheme from the letters in use, and a small file may lack some."""
    used = {tag[0] for tag in seen}
    letters = "BMES" if "M" in used else "BIES" if used & {"E", "S"} else "BI"
    tags = seen | {letter + tag[1:] for tag in seen - {"O"} for letter in letters} | (set() if "M" in used else {"O"})
    return Vocabulary(padding=None, unknown=None).add_word_lst(sorted(tags))


def main():
    flags = arguments.parser(__doc__, "a CoNLL file with BIO, BIOES, BILOU or BMES tags")
    column = arguments.positive(int)
    flags.add_argument("--word-column", type=column, help="from 1 (default: the first that is not a number or an id)")
    flags.add_argument("--tag-column", type=column, help="from 1 (default: the last that holds tags)")
    arguments.add_encoding(flags)
    args = arguments.parse(flags)

    def read(path):
        return datafiles.read_conll(path, args.encoding, args.word_column, args.tag_column)

    try:
        rows = read(args.train) if args.train else capitalised_names()
        train, test = (rows, read(args.test)) if args.test else datafiles.split(rows)
    except datafiles.DataError as error:
        sys.exit(str(error))
    if not test:
        sys.exit(f"{args.train} is too small: without --test it needs five sentences.")

    tags = tag_vocabulary({tag for _, tags in train + test for tag in tags})
    torch.manual_seed(args.seed)
    model = Pretrained(args.model, len(tags)) if args.model else Convolutional([words for words, _ in train], len(tags))

    def loader(sentences, shuffle):
        ids, starts = zip(*(model.tokenize(words) for words, _ in sentences), strict=True)
        fields = {
            "ids": list(ids),
            "mask": [[1] * len(row) for row in ids],
            "starts": list(starts),
            "target": [[tags.to_index(tag) for tag in row] for _, row in sentences],
            "seq_len": [len(row) for row in starts],
        }
        return prepare_torch_dataloader(DataSet(fields), args.batch_size, shuffle=shuffle)

    trainer = Trainer(
        model,
        loader(train, shuffle=True),
        torch.optim.AdamW(model.parameters(), lr=args.lr),
        driver="torch",
        device=args.devices,
        deepspeed_kwargs={"strategy": args.strategy, "precision": args.precision},
        n_epochs=args.epochs,
        evaluate_dataloaders=loader(test, shuffle=False),
        metrics={"test": SpanFPreRecMetric(tags)},
        callbacks=arguments.callbacks(),
    )
    trainer.run()

    results = trainer.evaluator.run()
    if trainer.driver.is_global_zero():
        print(f"test span F1: {results['f#test']:.4f}")


if __name__ == "__main__":
    main()

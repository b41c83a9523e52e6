"""Train a text classifier on DeepSpeed.

    python examples/text_classification.py
    python examples/text_classification.py --train train.csv --test test.csv --model google-bert/bert-base-uncased

With no arguments it learns which package of Python's standard library a docstring comes from.
"""

import fastnlp_ds  # this import is the whole set-up

import sys
from pathlib import Path

import torch
from fastNLP import Accuracy, DataSet, Trainer, Vocabulary, prepare_torch_dataloader
from torch import nn

import arguments
import datafiles

MAX_TOKENS = 128


class Classifier(nn.Module):
    def train_step(self, ids, mask, target):
        return {"loss": nn.functional.cross_entropy(self(ids, mask).float(), target)}

    def evaluate_step(self, ids, mask):
        return {"pred": self(ids, mask).argmax(-1)}


class BagOfWords(Classifier):
    def __init__(self, texts, labels):
        super().__init__()
        self.vocabulary = Vocabulary().add_word_lst([word for text in texts for word in self.words(text)])
        self.embedding = nn.Embedding(len(self.vocabulary), 64)
        nn.init.normal_(self.embedding.weight, std=0.01)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(64, len(labels)))

    @staticmethod
    def words(text):
        return datafiles.words(text)[:MAX_TOKENS] or ["<unk>"]

    def tokenize(self, texts):
        return [[self.vocabulary.to_index(word) for word in self.words(text)] for text in texts]

    def forward(self, ids, mask):
        mask = mask[..., None]
        return self.head((self.embedding(ids) * mask).sum(1) / mask.sum(1))

    def export(self, folder):
        torch.save(self.state_dict(), Path(folder, "pytorch_model.bin"))
        self.vocabulary.save(str(Path(folder, "vocabulary.txt")))


class Pretrained(Classifier):
    def __init__(self, name, labels):
        import transformers

        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.network = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, id2label=dict(enumerate(labels)), ignore_mismatched_sizes=True, dtype=torch.float32
        )
        if self.network.config.pad_token_id is None:  # a decoder finds its last token by the padding
            self.network.config.pad_token_id = self.tokenizer.eos_token_id
        self.pad_id = self.network.config.pad_token_id

    def tokenize(self, texts):
        return self.tokenizer(list(texts), truncation=True, max_length=MAX_TOKENS)["input_ids"]

    def forward(self, ids, mask):
        return self.network(input_ids=ids.masked_fill(mask == 0, self.pad_id), attention_mask=mask).logits

    def export(self, folder):
        self.network.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def main():
    flags = arguments.parser(__doc__, "a CSV or TSV file with a text column and a label column")
    arguments.add_columns(flags)
    arguments.add_saving(flags)
    args = arguments.parse(flags)
    try:
        train, test, labels = datafiles.labelled_texts(args)
    except datafiles.DataError as error:
        sys.exit(str(error))

    torch.manual_seed(args.seed)
    model = Pretrained(args.model, labels) if args.model else BagOfWords([text for text, _ in train], labels)

    def loader(rows, shuffle):
        ids = model.tokenize([text for text, _ in rows])
        fields = {"ids": ids, "mask": [[1] * len(row) for row in ids], "target": [labels.index(y) for _, y in rows]}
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
        metrics={"test": Accuracy()},
        callbacks=arguments.callbacks(args.save),
    )
    trainer.run(resume_from=fastnlp_ds.latest_checkpoint(args.save) if args.save else None)
    if args.export:
        trainer.save_model(args.export, model_save_fn=model.export)

    results = trainer.evaluator.run()
    if trainer.driver.is_global_zero():
        print(f"test accuracy: {results['acc#test']:.4f}")


if __name__ == "__main__":
    main()

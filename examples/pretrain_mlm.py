"""Pretrain a small BERT on shards from `fastnlp-ds prepare`, and report its loss on held-out rows.

    fastnlp-ds prepare --tokenizer_path google-bert/bert-base-chinese --input_path docs.json --output_path shards
    python examples/pretrain_mlm.py --train shards --tokenizer google-bert/bert-base-chinese --export model

With no arguments it learns a tokenizer and a model from the docstrings of Python's standard library.
"""

import fastnlp_ds  # this import is the whole set-up

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from fastNLP import Trainer
from fastnlp_ds.data import MaskedLMDataset
from torch import nn
from torch.utils.data import DataLoader, Subset, default_collate

import arguments
import datafiles
from metrics import Loss


class Pretraining(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, input_ids, attention_mask, labels):
        """Logits are computed at the masked places alone, which are a seventh of all."""
        hidden = self.network.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        masked = labels != -100
        total = nn.functional.cross_entropy(self.network.cls(hidden[masked]).float(), labels[masked], reduction="sum")
        return {"loss": total / masked.sum().clamp(min=1), "loss_weight": masked.sum()}


def token_frequencies(rows, vocab_size):
    """The logarithm of each token's share of the text, counted in up to about 20,000 rows."""
    counts = torch.full((vocab_size,), 0.1)
    for batch in DataLoader(Subset(rows, range(0, len(rows), len(rows) // 20_000 + 1)), 256):
        ids = torch.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])
        counts += ids[batch["attention_mask"].bool()].bincount(minlength=vocab_size)
    return (counts / counts.sum()).log()


@torch.no_grad()
def new_bert(config, frequencies):
    """A BERT that starts out knowing how common each token is, and which places are near each other.

    From BERT's usual random weights, a short run learns the first of these and little else.
    """
    network, width = transformers.BertForMaskedLM(config), config.hidden_size
    network.cls.predictions.bias.copy_(frequencies)
    angles = torch.arange(config.max_position_embeddings)[:, None] * torch.linspace(0.02, 1, width // 2 + 1)
    waves = torch.cat([angles.sin(), angles.cos()], 1)
    network.bert.embeddings.position_embeddings.weight.copy_(0.04 * waves[:, :width])
    network.bert.embeddings.token_type_embeddings.weight.zero_()
    return network


def collate(rows):
    batch = default_collate(rows)
    longest = int(batch["attention_mask"].sum(1).max())
    return {name: values[:, :longest] for name, values in batch.items()}


def prepare_docstrings(folder):
    """Every rank does this for itself, and gets the same files."""
    texts = [text for text, _ in datafiles.docstrings()]
    counts = Counter(datafiles.words(" ".join(texts)))
    letters = sorted({letter for word in counts for letter in word})
    words = [word for word, count in counts.items() if count > 3 and len(word) > 1]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters), *words]
    transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}).save_pretrained(folder)
    (folder / "text.txt").write_text("\n\n".join(texts), encoding="utf-8")
    flags = [
        "--tokenizer_path",
        folder,
        "--input_path",
        folder / "text.txt",
        "--output_path",
        folder,
        "--seq_len",
        "64",
    ]
    subprocess.run([sys.executable, "-m", "fastnlp_ds", "prepare", *flags], check=True, capture_output=True)


def datasets(args, tokenizer):
    train = MaskedLMDataset(args.train, remask=not args.keep_masks, seed=args.seed)
    test = MaskedLMDataset(args.test or args.train)
    for dataset in (train, test):
        dataset.check_tokenizer(tokenizer)
    if args.test:
        return train, test, train.seq_len
    if train.dupe_factor > 1:
        raise ValueError("These shards repeat each row, so none can be held out. Pass --test, or use --dupe_factor 1.")
    learn, held_out = datafiles.split(range(len(train)), held_out=min(max(len(train) // 20, 1), 2000))
    return Subset(train, learn), Subset(test, held_out), train.seq_len


def main(scratch=None):
    flags = arguments.parser(__doc__, "a folder of shards", held_out="5%% of its rows", lr=2e-3)
    flags.add_argument("--tokenizer", help="the Hugging Face name or folder that the shards were made with")
    flags.add_argument("--keep-masks", action="store_true", help="train on the shards' own masks in every epoch")
    flags.add_argument("--layers", type=arguments.positive(int), default=2)
    flags.add_argument("--width", type=arguments.positive(int), default=128, help="a multiple of 64")
    arguments.add_saving(flags)
    args = arguments.parse(flags)
    args.tokenizer = args.tokenizer or args.model
    if bool(args.train) != bool(args.tokenizer):
        flags.error("--train and --tokenizer go together")
    if not args.train:
        args.train = args.tokenizer = scratch
        prepare_docstrings(scratch)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    try:
        train, test, seq_len = datasets(args, tokenizer)
    except (ValueError, FileNotFoundError) as error:
        sys.exit(str(error).replace("remask=False", "--keep-masks"))

    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        max_position_embeddings=seq_len,
        num_hidden_layers=args.layers,
        hidden_size=args.width,
        num_attention_heads=max(args.width // 64, 1),
        intermediate_size=4 * args.width,
        attention_probs_dropout_prob=0.0,
        hidden_dropout_prob=0.0,
    )
    frequencies = token_frequencies(train, len(tokenizer))
    options = {"strategy": args.strategy, "precision": args.precision}
    with fastnlp_ds.sharded_init(args.devices, options):
        torch.manual_seed(args.seed)
        if args.model:
            model = Pretraining(transformers.BertForMaskedLM.from_pretrained(args.model, dtype=torch.float32))
        else:
            model = Pretraining(new_bert(config, frequencies))

    trainer = Trainer(
        model,
        DataLoader(train, args.batch_size, shuffle=True, collate_fn=collate),
        torch.optim.AdamW(model.parameters(), lr=args.lr),
        driver="torch",
        device=args.devices,
        deepspeed_kwargs=options,
        n_epochs=args.epochs,
        evaluate_dataloaders=DataLoader(test, args.batch_size, collate_fn=collate),
        metrics={"held-out": Loss()},
        callbacks=arguments.callbacks(args.save),
    )
    trainer.run(resume_from=fastnlp_ds.latest_checkpoint(args.save) if args.save else None)
    if args.export:
        trainer.save_model(
            args.export, model_save_fn=lambda to: [x.save_pretrained(to) for x in (model.network, tokenizer)]
        )

    results = trainer.evaluator.run()
    if trainer.driver.is_global_zero():
        labels = torch.cat([batch["labels"][batch["labels"] != -100] for batch in DataLoader(test, 256)])
        print(f"by token frequencies alone: {-frequencies[labels].mean():.4f}")
        print(f"held-out loss: {results['loss#held-out']:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

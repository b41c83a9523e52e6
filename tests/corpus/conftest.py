"""Small tokenizers of each family, trained here, and a corpus to go with them."""

import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from fastnlp_ds.commands.cli import main
from fastnlp_ds.corpus import sources
from tests.support.corpus import line, read_shards

BERT_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def _train(family):
    if family == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(vocab_size=110, special_tokens=[*BERT_SPECIALS, "[unused1]"])
    elif family == "bpe":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=310, special_tokens=ROBERTA_SPECIALS, initial_alphabet=alphabet)
    else:
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.NFKC()
        first = [pre_tokenizers.WhitespaceSplit()] if family == "unigram" else []
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first, pre_tokenizers.Metaspace(split=bool(first))])
        trainer = trainers.UnigramTrainer(vocab_size=95, special_tokens=ROBERTA_SPECIALS, unk_token="<unk>")
    chance = random.Random(0)
    text = [line(chance).replace("<mask>", "< >").replace("</s>", "/") for _ in range(300)]
    trainer.show_progress = False
    tokenizer.train_from_iterator(text, trainer)
    return tokenizer


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    """The folder of each family's tokenizer. "unsplit" sees a whole line as one word, as Llama's does."""
    folders = {family: tmp_path_factory.mktemp(family) for family in ("wordpiece", "bpe", "unigram", "unsplit")}
    for family, folder in folders.items():
        _train(family).save(str(folder / "tokenizer.json"))
    return folders


@pytest.fixture
def prepare(tokenizers, tmp_path, capsys):
    """Runs the command, and returns each shard's datasets or else the error."""

    def run(source, *flags, out="out"):
        arguments = [
            "--tokenizer_path",
            tokenizers["wordpiece"],
            "--input_path",
            source,
            "--output_path",
            tmp_path / out,
        ]
        code = main(["prepare", *map(str, [*arguments, "--worker", 1, "--seq_len", 32, *flags])])
        run.printed = capsys.readouterr()
        return run.printed.err if code else read_shards(tmp_path / out)

    return run


@pytest.fixture
def warnings(monkeypatch):
    said = []
    for name in ("warn", "warn_once"):
        monkeypatch.setattr(sources.messages, name, said.append)
    return said

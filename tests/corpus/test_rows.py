"""Properties of the rows: nothing is lost, sentences and words stay whole, and the rates are right."""

import functools
import itertools
import json
import random

import numpy as np
import pytest
import rjieba
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from fastnlp_ds.corpus import masking, packing, vocabulary
from fastnlp_ds.corpus.sentences import sentence_starts
from fastnlp_ds.corpus.words import CachingTokenizer
from tests.support.corpus import WORDS, line

FAMILIES = ["wordpiece", "bpe", "unigram", "unsplit"]
ODD = ["\u0301", "\u200b", "\u00a0", "\u3000", "¨", "\x1f", "\x85", "Ａ", "İ", " ", "'s", "▁"]
LINES = st.lists(st.sampled_from(WORDS + ODD), min_size=1, max_size=25).map("".join).map(str.strip).filter(bool)
DOCUMENTS = st.lists(st.lists(LINES, min_size=1, max_size=3).map("\n".join), min_size=1, max_size=4)


@functools.cache
def loaded(folder):
    found, own = vocabulary.load(str(folder)), Tokenizer.from_file(str(folder / "tokenizer.json"))
    own.encode_special_tokens = True
    return found, CachingTokenizer(found.definition), own


def own_ids(tokenizer, document):
    return [i for text in document.split("\n") for i in tokenizer.encode(text, add_special_tokens=False).ids]


@pytest.mark.parametrize("family", FAMILIES)
@given(documents=DOCUMENTS, seq_len=st.integers(3, 40), across=st.booleans(), seed=st.integers(0, 9))
def test_unmasking_gives_the_tokenizers_ids_and_no_word_is_partly_chosen(
    tokenizers, family, documents, seq_len, across, seed
):
    found, encoder, own = loaded(tokenizers[family])
    if family.startswith("un"):  # this model finds special tokens in plain text, which another test forbids
        documents = [document.replace("<mask>", "mask").replace("</s>", "s") for document in documents]
    packed = packing.pack(documents, encoder, found, seq_len=seq_len, sentence_per_line=False, across=across)
    ids, roles, attention = packed.rows(np.arange(len(packed.starts)), found, seq_len)
    masked, labels = masking.mask(ids, roles, found.masking, 4, np.random.default_rng(seed))

    unmasked = np.where(labels == -1, masked, labels)
    rows = [row[:length].tolist() for row, length in zip(unmasked, attention.sum(1), strict=True)]
    assert all(row[0] == found.cls and row[-1] == found.sep and len(row) > 2 for row in rows)
    assert (unmasked[attention == 0] == found.pad).all()
    expected = [own_ids(own, document) for document in documents]
    assert [i for row in rows for i in row[1:-1] if i != found.sep] == [i for each in expected for i in each]
    if not across:
        row_ends = set(itertools.accumulate(len(row) - 2 for row in rows))
        assert set(itertools.accumulate(map(len, expected))) - {0} <= row_ends

    is_text = (attention == 1) & (unmasked != found.cls) & (unmasked != found.sep)
    chosen = (labels != -1)[is_text]
    assert chosen.sum() == (labels != -1).sum() and ((labels != -1).sum(1) <= 4).all()
    continues = ~encoder.encode_plainly("\n".join(documents)).starts_word
    assert (chosen[1:] == chosen[:-1])[continues[1:]].all()


@pytest.mark.parametrize("family", FAMILIES)
@given(documents=DOCUMENTS)
def test_the_cache_changes_no_id_and_no_word(tokenizers, family, documents):
    encoder, text = loaded(tokenizers[family])[1], "\n".join(documents)
    assert encoder.is_fast == (family != "unsplit")
    padded = "x\n" * 1000 + text  # so that the text lies beyond the part that is checked as it runs
    fast, plain = encoder.encode(padded), encoder.encode_plainly(padded)
    assert fast.ids.tolist() == plain.ids.tolist() and fast.starts_word.tolist() == plain.starts_word.tolist()


def words_of(encoder, text):
    tokens = encoder.encode(text)
    places = [*tokens.places[tokens.starts_word].tolist(), len(text)]
    return [word for start, stop in itertools.pairwise(places) if (word := text[start:stop].strip())]


@pytest.mark.parametrize("family", FAMILIES)
def test_words_are_the_tokenizers_and_in_chinese_jiebas(tokenizers, family):
    encoder = loaded(tokenizers[family])[1]
    assert words_of(encoder, "the unbelievably Debian tokenizers") == ["the", "unbelievably", "Debian", "tokenizers"]
    text = "我们处理中华人民共和国的T恤"
    assert words_of(encoder, text) == rjieba.cut(text) and "中华人民共和国" in rjieba.cut(text)


@pytest.mark.parametrize("family", FAMILIES)
def test_text_that_spells_a_special_token_stays_text(tokenizers, family):
    found, encoder, _ = loaded(tokenizers[family])
    ids = set(encoder.encode("[MASK] [SEP][CLS] [PAD] <mask> </s><s> <pad>").ids.tolist())
    assert ids.isdisjoint({found.cls, found.sep, found.pad, found.masking.mask})


def test_a_token_that_was_added_and_spans_a_space_is_kept(tokenizers, tmp_path):
    tokenizer = Tokenizer.from_file(str(tokenizers["wordpiece"] / "tokenizer.json"))
    tokenizer.add_tokens(["the debian", "天安门"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = "x\n" * 1000 + "the Debian 天安门"
    assert loaded(tmp_path)[1].encode(text).ids.tolist()[-2:] == tokenizer.encode(text).ids[-2:]


def test_a_folder_with_only_vocab_txt_follows_its_config(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[unused1]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nA\na\n")
    found = vocabulary.load(str(tmp_path))
    assert CachingTokenizer(found.definition).encode("A").ids.tolist() == [7] and found.masking.ordinary.tolist() == [
        6,
        7,
    ]
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert CachingTokenizer(vocabulary.load(str(tmp_path / "vocab.txt")).definition).encode("A").ids.tolist() == [6]


@pytest.mark.parametrize(
    "sentences",
    [
        [
            "Pi is 3.14, see https://a.org/x.html?Q=1. ",
            "Mr. J. Smith left, e.g. By car. ",
            '"Why?" she asked! ',
            "Yes.",
        ],
        ['He said "Stop." ', "(It ended.) ", "Then more"],
        ["他说：“走吧！”", "圆周率是3.14。", "真的吗？！", "《为什么？》，这是书名。", "好!", "完"],
        ["见http://a.com/搜索?关键词=1。", "完"],
    ],
)
def test_sentences_end_where_a_reader_would_end_them(sentences):
    assert sentence_starts("".join(sentences)) == list(itertools.accumulate(map(len, sentences)))[:-1]


def test_whole_sentences_are_packed_greedily_and_a_long_one_goes_on(tokenizers):
    found, encoder, _ = loaded(tokenizers["wordpiece"])

    def lengths(text, sentence_per_line=False):
        packed = packing.pack([text], encoder, found, seq_len=12, sentence_per_line=sentence_per_line, across=False)
        return (packed.stops - packed.starts).tolist()

    assert lengths("的的的。" * 5) == [8, 8, 4]
    assert lengths("的的的。\n的的的。的的的。", sentence_per_line=True) == [4, 8]
    assert lengths("的。" + "中华人民共和国" * 3) == [9, 7, 7]


def test_the_rates(prepare, tmp_path, tokenizers):
    chance = random.Random(0)
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": line(chance, 900)}) + "\n" for _ in range(150)))
    shard = prepare(tmp_path / "a.jsonl", "--seq_len", 256, "--dupe_factor", 2)["a.h5"]
    ids, labels = np.array(shard["input_ids"]), np.array(shard["masked_lm_positions"])
    chosen, found = labels != -1, loaded(tokenizers["wordpiece"])[0]
    assert chosen.sum() / (np.sum(shard["input_mask"]) - 2 * len(ids)) == pytest.approx(0.15, abs=0.002)
    assert (ids[chosen] == found.masking.mask).mean() == pytest.approx(0.8, abs=0.01)
    assert (ids[chosen] == labels[chosen]).mean() == pytest.approx(0.1, abs=0.01)
    assert ids[chosen & (ids != labels) & (ids != found.masking.mask)].min() == 6  # after the special and unused ones
    assert "mask rate:  15.0%" in prepare.printed.out and "documents:  150" in prepare.printed.out

    copies = {}
    for number, row in enumerate(np.where(chosen, labels, ids)):
        copies.setdefault(row.tobytes(), []).append(number)
    pairs = [numbers for numbers in copies.values() if (chosen[numbers[0]]).sum() > 9]
    assert all(len(numbers) == 2 and (chosen[numbers[0]] != chosen[numbers[1]]).any() for numbers in pairs)
    assert len({second - first for first, second in pairs}) > 50
    full = prepare(tmp_path / "a.jsonl", "--seq_len", 256, "--pack-documents", out="full")["a.h5"]
    assert np.mean(full["input_mask"]) > 0.98 > np.mean(shard["input_mask"])

"""Lines of mixed English and Chinese, and a reader of shards."""

import h5py

WORDS = [
    *("中华人民共和国", "北京", "天安门", "研究生", "自然语言", "处理", "我们", "的", "T恤", "𠀀"),
    *(" the", " unbelievably", " tokenizers", " Debian", " 3.14", " don't", " café", " https://a.org/x?y=1", " 🙂"),
    *(" [MASK]", " <mask>", " </s>", " [SEP]", "\t", "  ", "。", "！”", ". Next", ", "),
]


def line(chance, most=30):
    return "".join(chance.choices(WORDS, k=chance.randint(1, most))).strip() or "的"


def read_shards(folder):
    shards = {}
    for path in sorted(folder.glob("*.h5")):
        with h5py.File(path) as file:
            shards[path.name] = {name: file[name][:].tolist() for name in file}
    return shards

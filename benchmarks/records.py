"""The time that `ChatDataset` takes on one core, on all, and at a restart.

python -m benchmarks.records --data FILE [--model NAME] [--records 100000] [--rounds 3]

The file's records are repeated up to the number asked for. Each first start has an empty cache.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import transformers

from fastnlp_ds import lm
from fastnlp_ds.files.json_records import json_records
from fastnlp_ds.files.text import TextFile


def seconds(path, tokenizer, cores):
    os.sched_setaffinity(0, cores)
    start = time.perf_counter()
    lm.ChatDataset(path, tokenizer, 2048)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a JSON or JSON Lines file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would escape the limit to one core
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    records = itertools.cycle(record for _, record in json_records(TextFile(args.data)))
    cores = os.sched_getaffinity(0)
    ways = {"one core": {min(cores)}, f"all {len(cores)} cores": cores, "a restart, or another rank": cores}
    times = {name: [] for name in ways}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "records.jsonl")
        path.write_text("\n".join(map(json.dumps, itertools.islice(records, args.records))))
        for turn in range(args.rounds):
            for number, (name, own) in enumerate(ways.items()):
                os.environ["FASTNLP_DS_CACHE"] = f"{folder}/{turn}-{min(number, 1)}"
                times[name].append(seconds(path, tokenizer, own))
    for name, found in times.items():
        ratio = statistics.median(own / alone for own, alone in zip(found, times["one core"], strict=True))
        print(f"{name:<28}{statistics.median(found):8.2f} s{ratio:8.3f} of one core's")


if __name__ == "__main__":
    main()

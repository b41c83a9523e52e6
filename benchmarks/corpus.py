"""CPU time of `fastnlp-ds prepare` against the bare tokenizer, and its memory as a file grows tenfold.

python -m benchmarks.corpus --tokenizer NAME --documents docs.json [--ranks 2] [--millions 4] [--rounds 3]

The documents are repeated up to the number of tokens asked for. Repeats suit the cache, so one pass over them with an
empty cache is timed too.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from fastnlp_ds.corpus import vocabulary, workers
from fastnlp_ds.corpus.settings import Settings
from fastnlp_ds.corpus.sources import read_documents


def command(tokenizer, file, num_workers):
    """Its CPU seconds with its start-up and its workers, its wall seconds, and its largest process in MiB."""
    with tempfile.TemporaryDirectory() as out:
        arguments = ["prepare", "--tokenizer_path", tokenizer, "--input_path", file, "--output_path", out]
        arguments += ["--worker", str(num_workers)]
        timed = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, capture_output=True); "
        timed += "u = r.getrusage(r.RUSAGE_CHILDREN); print(u.ru_utime + u.ru_stime, u.ru_maxrss / 1024)"
        start = time.perf_counter()  # a small parent, since a child starts with its parent's peak
        printed = subprocess.check_output([sys.executable, "-c", timed, sys.executable, "-m", "fastnlp_ds", *arguments])
    seconds, mib = map(float, printed.split())
    return seconds, time.perf_counter() - start, mib


def cpu_seconds(function, *args):
    start = time.process_time()
    function(*args)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--documents", type=Path, required=True)
    parser.add_argument("--ranks", type=int, default=2, help="worker processes. No card is used")
    parser.add_argument("--millions", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    folder = (
        args.tokenizer if Path(args.tokenizer).exists() else snapshot_download(args.tokenizer, allow_patterns="tok*")
    )
    bare, found = Tokenizer.from_file(f"{folder}/tokenizer.json"), vocabulary.load(folder)
    documents = list(read_documents(args.documents))
    lines = "\n".join(documents).split("\n")
    per_pass = sum(map(len, bare.encode_batch_fast(lines, add_special_tokens=False)))
    repeats = int(-(-args.millions * 1e6 // per_pass))

    def encode(times):
        for _ in range(times):
            bare.encode_batch_fast(lines, add_special_tokens=False)

    with tempfile.TemporaryDirectory() as scratch:
        files = {times: Path(scratch, f"{times}.jsonl") for times in (repeats, 10 * repeats)}
        for times, file in files.items():
            file.write_text(
                "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents) * times
            )
        workers.Worker(found, Settings())(workers.DocumentWindow(documents[:1], False, (0,)))  # loads jieba
        rounds = []
        for _ in range(args.rounds):
            theirs, (ours, _, mib) = cpu_seconds(encode, repeats), command(folder, files[repeats], args.ranks)
            cold = cpu_seconds(workers.Worker(found, Settings()), workers.DocumentWindow(documents, False, (0,)))
            rounds.append((ours / theirs, cold / (theirs / repeats), per_pass * repeats / ours, mib))
        seconds, wall, large_mib = command(folder, files[10 * repeats], args.ranks)
    ratio, cold, speed, mib = map(statistics.median, zip(*rounds, strict=True))
    print(f"{args.tokenizer}, {per_pass * repeats / 1e6:.1f}M tokens: {speed:,.0f} tokens a CPU second")
    print(f"CPU time against encode_batch_fast: {ratio:.2f}; for one pass with an empty cache: {cold:.2f}")
    print(
        f"Largest process: {mib:.0f} MiB, and {large_mib:.0f} MiB at ten times the size, on {seconds / wall:.1f} cores"
    )


if __name__ == "__main__":
    main()

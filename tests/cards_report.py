"""`make cards`: the tests marked `cards`, the fused kernels and the benchmarks, into a report that grows as they go.

python -m tests.cards_report [--report cards-report.md] [--no-benchmark] [pytest's arguments]
"""

import argparse
import collections
import contextlib
import os
import platform
import signal
import subprocess
import sys
import time
from importlib import metadata

import psutil
import pytest
import torch

from fastnlp_ds.devices import accelerator, diagnosis
from tests.support.kernels import compare_kernels
from tests.support.pool import Pool, RanksFailed, is_simulated

LAST_TEST_SECONDS = 300  # no test starts later. One more may then take its ranks' start and a job's timeout
KERNELS_SECONDS = 120  # with the start of their rank
TOTAL_SECONDS = 460
NEVER_RUN = "NVMe offload, which needs a compiler; the launchers; several hosts"


def elapsed():
    return time.time() - psutil.Process().create_time()


def heading():
    """The first line says what the report is evidence of."""
    found = accelerator.detect()
    count, not_run = found.num_cards(), NEVER_RUN
    if found.on_cpu:
        first = f"No card: this ran on CPU ranks ({found.describe(0)}), and shows nothing of a GPU or NPU."
        first += f" {diagnosis.why_no_cards(unusable.kind)}" if (unusable := accelerator.first_unusable()) else ""
    else:
        first = f"{'Simulated, no real card: ' * is_simulated()}{count} x {found.describe(0)}, with {found.backend}."
    if count == 1:
        not_run += f"; {found.backend} between ranks, since two ranks share the one card and talk over gloo"
    versions = {"Python": platform.python_version(), "torch": torch.__version__, "CUDA": torch.version.cuda}
    for name in ("deepspeed", "fastNLP", *accelerator.PACKAGES):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    listed = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    return f"{first}\n\nVersions: {listed}.\n\nNot covered: {not_run}."


class Results:
    """A pytest plugin that writes each result when it is known."""

    def __init__(self, write):
        self.write, self.counts, self.out_of_time = write, collections.Counter(), False

    def pytest_runtest_setup(self):
        if elapsed() > LAST_TEST_SECONDS:
            self.out_of_time = True
            pytest.skip("The time for tests is used up.")

    def pytest_collectreport(self, report):
        if report.failed:  # a module of other tests may need a package that this host lacks
            self.write(f"- not collected: {report.nodeid}: {report.longreprtext.splitlines()[-1]}")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
            reason = f" {report.longrepr[2]}" if report.skipped else ""
            details = f"\n\n```\n{report.longreprtext[-3000:]}\n```\n" if report.failed else ""
            self.write(f"- {report.outcome}, {report.duration:.1f} s: {report.nodeid}{reason}{details}")


def kernels():
    """A line for each fused kernel, and whether all agree. A rank compares them, as one may leave its card unusable."""
    try:
        return Pool().run(1, compare_kernels, timeout=KERNELS_SECONDS)[0]
    except RanksFailed as error:
        return [f"FAILED: {str(error)[-3000:]}"], False


def benchmarks():
    size = "10M" if accelerator.detect().on_cpu or is_simulated() else "100M"
    return {
        "Fine-tuning on one card": ["benchmarks.one_card"],
        "An encoder on one card": ["benchmarks.one_card", "--encoder"],
        "A training step": ["benchmarks.step", "--sizes", size, "--rounds", "4"],
    }


def benchmark(file, arguments):
    """Returns whether it ended well. Its rows go straight into the report, so those that are done stay."""
    command = [sys.executable, "-u", "-m", *arguments]
    process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        return process.wait(max(TOTAL_SECONDS - elapsed(), 0)) == 0
    except subprocess.TimeoutExpired:
        print("\nThe time is used up, so the remaining rows were skipped.", file=file, flush=True)
        return True
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", default="cards-report.md")
    parser.add_argument("--no-benchmark", action="store_true")
    args, for_pytest = parser.parse_known_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the benchmark's ranks let go of the card
    with open(args.report, "w") as file:

        def write(text):
            print(text, file=file, flush=True)

        write(heading())
        lines, kernels_agree = kernels()
        write(
            "\n## Fused kernels, beside the plain way\n\n" + "".join(f"- {line}\n" for line in lines) + "\n## Tests\n"
        )
        results = Results(write)
        pytest.main(["-m", "cards", "-v", "--tb=short", "--continue-on-collection-errors", *for_pytest], [results])
        summary = ", ".join(f"{count} {outcome}" for outcome, count in results.counts.items()) or "No test ran"
        summary += ". INCOMPLETE: the time for tests ran out" * results.out_of_time
        summary += ". A fused kernel FAILED" * (not kernels_agree)
        write(f"\n{summary}.")
        measured = True
        for title, arguments in benchmarks().items():
            write(f"\n## {title}\n" + "\nSkipped, as asked." * args.no_benchmark)
            measured &= args.no_benchmark or benchmark(file, arguments)
        write(f"\n{'' if measured else 'A benchmark failed. '}It all took {elapsed():.0f} s.")
    print(f"{summary}. The report is {args.report}.")
    tests_pass = results.counts["passed"] and not results.counts["failed"] and not results.out_of_time
    return int(not (tests_pass and kernels_agree and measured))


if __name__ == "__main__":
    sys.exit(main())

"""Run as a script, on every rank that it starts: looks at the host, then trains. Findings go to standard output."""

import importlib
import sys

from fastnlp_ds.commands.doctor.report import Finding
from fastnlp_ds.config.presets import STRATEGIES, strategy_named
from fastnlp_ds.devices import accelerator, diagnosis
from fastnlp_ds.devices.accelerator import Accelerator


def main(wanted: str) -> int:
    """Send the findings, and return the exit code."""
    try:
        importlib.import_module("torch")
    except Exception as error:
        return _fail("import", f"torch: {diagnosis.explain_import_error(error)}")
    for name in ("deepspeed", "fastNLP"):
        try:
            importlib.import_module(name)
        except Exception as error:
            fix = "pip install 'setuptools<81'" if "pkg_resources" in str(error) else "pip check"
            return _fail("import", f"{name}: {type(error).__name__}: {error}. Run `{fix}`.")
    from fastnlp_ds.commands.doctor import trial
    from fastnlp_ds.devices.fused import listing
    from fastnlp_ds.distributed.launch import launch
    from fastnlp_ds.distributed.launch.placement import place
    from fastnlp_ds.zero.stage3 import nvme

    try:
        placement = place(-1, wanted, local_rank=0, local_world_size=None, running=None)
        chosen = placement.accelerator
        devices = [0] if chosen.num_cards() == 1 else [0, 1]
        chosen.activate(chosen.device(launch.local_rank()), trial.TIMEOUT)
    except (ValueError, RuntimeError) as error:
        return _fail("accelerator", str(error))

    Finding("accelerator", f"{chosen.kind}, with {chosen.backend}").send()
    for index, device in enumerate(placement.devices):
        Finding(str(device), chosen.describe(index)).send()
    for other in map(Accelerator, accelerator.KINDS):
        if chosen.on_cpu and not other.on_cpu and not other.num_cards():
            Finding(other.kind, f"none. {diagnosis.why_no_cards(other.kind)}").send()
    Finding("precisions", ", ".join(filter(chosen.supports, ("fp32", "bf16", "fp16")))).send()
    problem = nvme.build_problem(chosen)
    blocked = [name for name in STRATEGIES if problem and strategy_named(name).offload_optimizer == "nvme"]
    Finding("ready", ", ".join(name for name in STRATEGIES if name not in blocked)).send()
    for name in blocked:
        Finding("not ready", f"{name}, which compiles I/O operators. {problem}").send()

    failed = False
    for strategy in ("deepspeed_stage_2", "deepspeed_stage_3"):
        error_size = trial.distance_from_pytorch(strategy, chosen.kind, devices)
        wrong = not error_size <= trial.TOLERANCE
        verdict = f"FAILED, beyond {trial.TOLERANCE:g}" if wrong else "ok"
        text = f"{strategy} on {len(devices)} rank(s) ends {error_size:.1e} from plain PyTorch: {verdict}"
        Finding("training", text, fatal=wrong).send()
        failed |= wrong
    for line in listing.compare_all(chosen.device(launch.local_rank()))[0]:  # last, as one may leave a card unusable
        Finding("kernels", line).send()
    return int(failed)


def _fail(topic: str, text: str) -> int:
    Finding(topic, f"FAILED. {text}", fatal=True).send()
    print(text, file=sys.stderr)  # only this is seen of a rank other than the first
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

"""The doctor on this host. tests/test_simulated_npu.py has it on others."""

import sys
import textwrap
from pathlib import Path

import pytest

from fastnlp_ds.commands import cli
from fastnlp_ds.commands.doctor import report
from tests.support.pool import ROOT

WRONG_SUMS = """
    import wrapt

    @wrapt.when_imported("torch.distributed")
    def spoil(dist):
        for name in ("all_reduce", "isend"):
            def spoilt(tensor, *args, send=getattr(dist, name), **kwargs):
                return send(tensor.mul_(1.01) if tensor.is_floating_point() else tensor, *args, **kwargs)

            setattr(dist, name, spoilt)
"""


@pytest.mark.slow
def test_it_names_the_missing_compiler_and_fails_on_a_backend_that_sums_wrongly(cpu_script):
    cpu_script.write(
        (ROOT / "tests/support/site/sitecustomize.py").read_text() + textwrap.dedent(WRONG_SUMS),
        "site/sitecustomize.py",
    )
    environment = {"PATH": str(Path(sys.executable).parent), "PYTHONPATH": str(cpu_script.folder / "site")}
    job = cpu_script.start("-m", "fastnlp_ds", "doctor", env=environment)
    assert job.finish() == 1
    assert "not ready:   deepspeed_stage_3_offload_nvme" in job.output and "apt install g++" in job.output
    assert "from plain PyTorch: FAILED" in job.output, job.output


@pytest.mark.parametrize("cpu_script", ["warm"], indirect=True)
def test_its_examination_trains_on_two_ranks(cpu_script):
    output = cpu_script.run("-m", "fastnlp_ds.commands.doctor.examination", "cpu")
    assert output.count("on 2 rank(s) ends") == output.count("from plain PyTorch: ok") == 4, (
        output
    )  # each rank, each stage
    assert output.count('"kernels", "text": "none on cpu"') == 2


def test_it_reports_when_importing_torch_crashes_the_process(tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text("import os, sys; sys.stderr.write('Illegal instruction\\n'); os._exit(132)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert cli.main(["doctor"]) == 1
    assert "ended with code 132.\nIllegal instruction" in capsys.readouterr().out


def test_it_gives_up_on_a_hang(tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text("import time; time.sleep(100)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(report, "_SECONDS", 1)
    assert cli.main(["doctor"]) == 1
    assert "it hung for 1 s" in capsys.readouterr().out

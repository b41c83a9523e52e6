"""Scripts that start their own ranks, or are started by torchrun."""

import os
import pty
import socket
import sys
import threading
from pathlib import Path

import pytest
import torch

from tests.support import toy
from tests.support.scripts import TORCHRUN
from tests.support.toy import Job

TRAIN = """
    import os, sys
    import fastnlp_ds
    import torch
    from tests.support import toy

    assert "marked" in sys._xoptions  # the interpreter's flags reach every rank
    os.chdir("work")
    result = toy.train(toy.Job(strategy=sys.argv[1]), driver="auto", device=eval(sys.argv[2]))
    torch.save(result, f"{os.environ['RANK']}.pt")
"""


def assert_trained_like_plain(script, size):
    toy.assert_like_plain([torch.load(script.folder / f"work/{rank}.pt") for rank in range(size)], Job())


def test_python_starts_the_ranks_with_no_compiler_and_ends_quietly(cpu_script):
    script = cpu_script
    script.write(TRAIN, "my 项目/train.py")
    (script.folder / "work").mkdir()
    environment = {"PATH": str(Path(sys.executable).parent), "TORCH_EXTENSIONS_DIR": str(script.folder / "built")}
    output = script.run("-Xmarked", "my 项目/train.py", "deepspeed_stage_3_offload", "[0, 1, 2]", env=environment)
    assert_trained_like_plain(script, 3)
    assert output.count("means 3 CPU rank(s)") == 1
    titles = [line.split()[0].rstrip(":") for line in output.splitlines()[1:]]
    assert titles == ["Strategy", "Parameters", "Global", "Memory", "Loss", "Epoch", "Epoch", "Finished", "Peak"]
    assert not (script.folder / "built").exists()


@pytest.mark.slow
def test_two_jobs_share_a_host_and_a_master_port_and_one_is_a_module(cpu_script):
    script = cpu_script
    script.write(TRAIN, "work/train.py")
    script.write(TRAIN.replace("torch.save", "print"), "work/other.py")
    jobs = [
        script.start("-Xmarked", "-m", name, "deepspeed", devices, env={"MASTER_PORT": "29500"})
        for name, devices in (("work.train", "[0, 1, 2]"), ("work.other", "0"))
    ]
    assert [job.finish() for job in jobs] == [0, 0], [job.output for job in jobs]
    assert_trained_like_plain(script, 3)


@pytest.mark.slow
def test_torchrun_with_the_default_device(script):
    script.write(TRAIN, "work/train.py")
    script.run(
        *TORCHRUN,
        "--nproc-per-node=2",
        "--no-python",
        sys.executable,
        "-Xmarked",
        "work/train.py",
        "deepspeed_stage_2",
        "'cpu'",
    )
    assert_trained_like_plain(script, 2)


@pytest.mark.slow
def test_a_module_that_imported_fastnlps_driver_first_prints_once_in_a_terminal(script, request):
    script.write("""
        import warnings; warnings.simplefilter("ignore")
        from fastNLP.core.drivers.torch_driver.deepspeed import DeepSpeedDriver

        class Mine(DeepSpeedDriver):
            def step(self):
                self.num_steps = getattr(self, "num_steps", 0) + 1
                super().step()

        import fastnlp_ds
        from fastNLP import Accuracy, RichCallback, Trainer
        from torch.utils.data import DataLoader
        from tests.support import toy

        for kind in (DeepSpeedDriver, Mine):
            model, data = toy.Toy(), DataLoader(toy.samples(8), 2)
            driver = kind(model=model, parallel_device=[0, 1], output_from_new_proc="all")
            assert isinstance(driver, fastnlp_ds.DeepSpeedDriver) and isinstance(driver, kind)
            arguments = {"evaluate_dataloaders": data, "metrics": {"acc": Accuracy()}, "callbacks": [RichCallback(1)]}
            Trainer(model, data, toy.sgd(model), driver=driver, n_epochs=2, **arguments).run()
        assert driver.num_steps == 4
        try:
            DeepSpeedDriver(model=model, parallel_device=[0, 1, 2])
        except RuntimeError as error:
            assert "already runs on" in str(error)
        else:
            raise SystemExit(1)
    """)
    ours, theirs = pty.openpty()
    shown = []

    def read():
        try:
            while True:
                shown.append(os.read(ours, 4096))
        except OSError:  # the terminal closes with the job
            os.close(ours)

    taken = socket.create_server(("127.0.0.1", 0))  # as by another job with the same MASTER_PORT
    request.addfinalizer(taken.close)
    environment = {"TERM": "xterm", "COLUMNS": "120", "MASTER_PORT": str(taken.getsockname()[1])}
    job = script.start("-m", "train", stdin=theirs, stdout=theirs, env=environment)
    os.close(theirs)
    reader = threading.Thread(target=read)
    reader.start()
    assert job.finish() == 0, job.output
    reader.join()
    screen = b"".join(shown).decode()
    assert screen.count("Eval. results") == 4 and "Loss:" in screen

"""What the tests of torchrun, Slurm and DeepSpeed's launcher share."""

import os
import socket
import sys
from pathlib import Path

from tests.support.pool import ROOT

LAUNCH = ROOT / "configs/launch"
PATH = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
SCRIPT = """
    import os, pathlib, time, torch, fastnlp_ds
    from fastNLP import Callback, CheckpointCallback
    from fastnlp_ds.callbacks import PreemptionCallback
    from tests.support import toy

    class Pause(Callback):
        def on_train_batch_begin(self, trainer, batch, indices):
            if trainer.global_forward_batches == 4 and not os.path.exists("go on"):
                print(f"paused with {torch.get_num_threads()} thread(s)")
                while not os.path.exists("go on"):
                    time.sleep(0.1)
                if os.environ.get("FAILS"):
                    os._exit(1)
                time.sleep(1000 * ("BUSY" in os.environ))

    saving = CheckpointCallback("out", every_n_batches=2, save_object="trainer")
    job = toy.Job(options={"async_save": "ASYNC" in os.environ})
    trainer = job.new_trainer(Pause(), saving, *[PreemptionCallback()] * ("PREEMPT" in os.environ))
    trainer.run(resume_from=fastnlp_ds.latest_checkpoint("out"))
    torch.save(toy.weights_of(trainer.model), f"{os.environ['RANK']}.pt")
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])

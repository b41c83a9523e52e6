"""Checkpoints on disk: the stored one, damage to a file, and a save in the background beside one in the foreground."""

import dataclasses
import os
import threading

from fastNLP import Callback

from fastnlp_ds.checkpoint.format import files, manifest, verification
from fastnlp_ds.checkpoint.format.tensors import Store
from tests.support import toy
from tests.support.pool import ROOT

FORMAT_1 = ROOT / "tests/checkpoint/format_1"


def truncate(path):
    os.truncate(path, path.stat().st_size - 1)


def alter(path):
    content = bytearray(path.read_bytes())
    content[-30] ^= 1
    path.write_bytes(content)


def tensors_of(folder):
    store = Store(folder, verification.read_verified(folder))
    return {key: store[key].whole() for key in store.entries if not key.startswith("state")}


class HoldsBack(Callback):
    """The last rank writes nothing until three more batches are trained."""

    def __init__(self, folder):
        self.folder, self.may_write = folder, threading.Event()

    def on_train_batch_end(self, trainer):
        driver, write = trainer.driver, files._write
        if trainer.global_forward_batches == 2:
            driver._options = dataclasses.replace(driver._options, async_save=False)
            trainer.save_checkpoint(self.folder / "foreground")
            driver._options = dataclasses.replace(driver._options, async_save=True)
            if driver.global_rank == driver.world_size - 1:
                files._write = lambda *args: self.may_write.wait(100) and write(*args)
            trainer.save_checkpoint(self.folder / "background")
        if trainer.global_forward_batches == 5:
            assert not (self.folder / "background" / manifest.NAME).exists()
            driver.barrier()
            self.may_write.set()


def save_both_ways(job, folder):
    job.new_trainer(HoldsBack(folder)).run()
    assert (folder / "background" / manifest.NAME).exists()


def check_both_ways(ranks, size, job, folder):
    ranks.run(size, save_both_ways, job, folder)
    toy.assert_close(tensors_of(folder / "background"), tensors_of(folder / "foreground"), 0)

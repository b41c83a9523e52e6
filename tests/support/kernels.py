"""Comparing the fused kernels of this rank's device with the plain way."""

from fastnlp_ds.devices import accelerator
from fastnlp_ds.devices.fused import listing


def compare_kernels():
    found = accelerator.detect()
    found.activate(found.device(0), 60)
    return listing.compare_all(found.device(0))

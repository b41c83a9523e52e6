"""What `device` means. Hosts with cards are simulated by their count of cards."""

import ast
from pathlib import Path

import pytest
import torch

from fastnlp_ds.devices import accelerator
from fastnlp_ds.devices.accelerator import Accelerator
from fastnlp_ds.distributed.launch.placement import place


@pytest.fixture(autouse=True)
def _no_device_files(monkeypatch):
    monkeypatch.setattr("glob.glob", lambda pattern: [])


def placed(monkeypatch, device, cards, wanted="auto", local_world_size=None):
    monkeypatch.setattr(Accelerator, "num_cards", lambda self: cards if self.kind == "cuda" else 0)
    placement = place(device, wanted, local_rank=1, local_world_size=local_world_size, running=None)
    return " ".join(map(str, placement.devices)), (placement.warning or "")[:12]


@pytest.mark.parametrize(
    ("device", "cards", "devices", "warning"),
    [
        ([0, 1], 0, "cpu cpu", "No GPU or NP"),
        (0, 0, "cpu", "No GPU or NP"),
        (-1, 0, "cpu", "No GPU or NP"),
        ("cpu", 0, "cpu", ""),
        (None, 0, "cpu", ""),
        ([torch.device("cpu")] * 3, 0, "cpu cpu cpu", ""),
        ([5, 2], 8, "cuda:5 cuda:2", ""),
        (-1, 2, "cuda:0 cuda:1", ""),
        (1, 2, "cuda:1", ""),
        (torch.device("cuda", 1), 2, "cuda:1", ""),
        ("cuda", 2, "cuda:0", ""),
        ("cpu", 2, "cpu", "Training on "),
    ],
)
def test_without_a_launcher(monkeypatch, device, cards, devices, warning):
    assert placed(monkeypatch, device, cards) == (devices, warning)


@pytest.mark.parametrize(
    ("device", "wanted", "devices"),
    [
        ("cpu", "auto", "cuda:0 cuda:1"),
        (None, "auto", "cuda:0 cuda:1"),
        (1, "auto", "cuda:0 cuda:1"),
        ([3, 2], "auto", "cuda:3 cuda:2"),
        ("cpu", "cpu", "cpu cpu"),
    ],
)
def test_under_a_launcher(monkeypatch, device, wanted, devices):
    assert placed(monkeypatch, device, 4, wanted, local_world_size=2) == (devices, "")


def test_a_card_that_is_not_there(monkeypatch):
    with pytest.raises(ValueError, match="cuda:2 is not there: 2 are visible"):
        placed(monkeypatch, [0, 2], 2)
    with pytest.raises(ValueError, match="launcher started 2"):
        placed(monkeypatch, [0], 2, local_world_size=2)


@pytest.mark.parametrize("local_world_size", [None, 2])
def test_cards_that_torch_cannot_use_are_an_error_unless_they_were_hidden(monkeypatch, local_world_size):
    monkeypatch.setattr("glob.glob", lambda pattern: ["/dev/nvidia0"] * ("nvidia" in pattern))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(ValueError, match="has cuda devices, but they cannot be used"):
        placed(monkeypatch, [0, 1], 0, local_world_size=local_world_size)
    assert placed(monkeypatch, [0, 1], 0, "cpu", local_world_size) == ("cpu cpu", "")
    assert placed(monkeypatch, "cpu", 0) == ("cpu", "Training on ")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert placed(monkeypatch, [0, 1], 0, local_world_size=local_world_size) == ("cpu cpu", "No GPU or NP")


def test_no_other_module_names_a_kind_of_device():
    package = Path(accelerator.__file__).parents[1]
    found = []
    for file in set(package.rglob("*.py")) - {*package.glob("devices/**/*.py"), package / "nn/npu.py"}:
        for node in ast.walk(ast.parse(file.read_text())):
            word = getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "value", None)
            if word == "npu" and isinstance(node, ast.Name) and file.parent.name == "nn":
                continue  # the module of its kernels
            if word in ("cuda", "npu", "is_cuda", "is_npu", "is_cpu", "torch_npu", "nccl", "hccl"):
                found.append(f"{file.name}:{node.lineno}")
    assert found == []

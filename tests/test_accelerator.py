"""What `device` means. Hosts with cards are simulated by their count of cards."""

import pytest
import torch

from fastnlp_ds.accelerator import Accelerator, place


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

import pytest

from fastnlp_ds import messages


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(messages, "warn", (lines := []).append)
    return lines

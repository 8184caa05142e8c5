import pytest
import torch


@pytest.fixture
def seeded_directory(tmp_path, monkeypatch):
    """Run in an empty working directory, with a fixed PyTorch seed."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)

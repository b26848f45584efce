import pytest
import torch


@pytest.fixture(autouse=True)
def one_seeded_thread():
    """Tiny networks gain nothing from threads, and no test should depend on the one before."""
    torch.set_num_threads(1)
    torch.manual_seed(0)

import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """Tiny models spend more time waking threads than computing."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)

import pytest

from tests.support.jax_engine import devices


@pytest.fixture(autouse=True)
def _four_devices():
    assert len(devices()) == 4, "something started JAX before `devices` could"

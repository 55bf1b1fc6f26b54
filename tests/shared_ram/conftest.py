import contextlib

import pytest

from kvkeep import Store


@pytest.fixture
def open_store(ram_folder):
    """Opens stores on one shared tier. Each has its own mapping and locks, as another process would."""
    with contextlib.ExitStack() as stores:

        def opened(**settings):
            defaults = {"ram": "2MiB", "ram_folder": ram_folder, "disk": "off", "chunk_tokens": 16, "timeout": 30}
            return stores.enter_context(Store(**defaults | settings))

        yield opened

"""Engines that the tests share: one without kvkeep for each model, which gives the right answers."""

import contextlib
import functools

import pytest

from tests.sglang_front.engines import engine, save_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a family's tiny model."""
    return functools.cache(lambda family, seed=0: save_model(tmp_path_factory.mktemp(family), family, seed))


@pytest.fixture(scope="session")
def cold(model):
    """Asks a family's engine that has no cache at all."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(family, seed):
            arguments = {"disable_radix_cache": True, "sleep_on_idle": True, "page_size": 1}
            return stack.enter_context(engine(model(family, seed), **arguments))

        yield lambda *prompts, family="llama", seed=0, **options: start(family, seed).ask(*prompts, **options)

"""These tests run in `.venv-vllm` and the environments of later versions, which `make test` builds."""

import logging

import pytest

from tests.vllm_front.environment import MINOR


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.vllm_front.engines import save_model

    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def config(model):
    from tests.vllm_front.engines import configure

    return configure(model)


@pytest.fixture
def log(caplog):
    """vLLM's loggers, ours among them, do not propagate to pytest's."""
    caplog.set_level(logging.INFO, "kvkeep")
    logging.getLogger("kvkeep").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("kvkeep").removeHandler(caplog.handler)


def pytest_collection_modifyitems(config, items):
    def applies(since=0, until=MINOR):
        return since <= MINOR <= until

    left_out = [item for item in items if not all(applies(**mark.kwargs) for mark in item.iter_markers("vllm"))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]

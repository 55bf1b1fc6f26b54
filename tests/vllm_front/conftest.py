"""These tests run in `.venv-vllm`, which `make test` builds."""

import logging

import pytest

from tests.vllm_front.environment import ENGINE


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.vllm_front.engines import save_model

    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def config(model):
    from vllm import EngineArgs

    options = {"max_model_len": 1024, "block_size": 16, "max_num_batched_tokens": 128, "max_num_seqs": 16}
    return EngineArgs(model, skip_tokenizer_init=True, **options, **ENGINE).create_engine_config()


@pytest.fixture
def log(caplog):
    """vLLM's loggers, ours among them, do not propagate to pytest's."""
    caplog.set_level(logging.INFO, "kvkeep")
    logging.getLogger("kvkeep").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("kvkeep").removeHandler(caplog.handler)

"""Two machines with one pool, under `attach` and `Engine`."""

import pytest
import torch

import kvkeep
from tests.support.engine import sequence
from tests.support.models import VOCABULARY, tiny
from tests.support.servers import Valkey

PROMPT = [3 + token % (VOCABULARY - 3) for token in sequence(100)]


@pytest.fixture
def machines(tmp_path):
    with Valkey() as server:
        yield [{"pool": server.url, "disk": tmp_path / name, "ram": "64MiB", "timeout": 30} for name in "ab"]


def promoted(stats):
    return stats.saved_bytes["ram"] > 0, stats.saved_bytes["disk"] > 0, stats.saved_bytes["pool"] > 0


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
def test_attach_reuses_and_promotes_another_machines_prefill(machines, family):
    model, logits, reports = tiny(family), [], []
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for settings in machines:
        with kvkeep.attach(model, **settings) as kept:
            for _ in range(2):
                logits.append(torch.cat(model.generate(torch.tensor([PROMPT]), **options).logits))
                reports.append((kept.last.cached_tokens, kept.last.tier, kept.last.miss))
                kept.flush()
            stats = kept.stats()
    assert reports == [(0, None, "new"), (96, "ram", None), (96, "pool", None), (96, "ram", None)]
    assert promoted(stats) == (True, True, False)
    torch.testing.assert_close(logits[2], logits[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
def test_engine_reuses_and_promotes_another_machines_prefill(machines, family):
    model, answers = tiny(family), []
    for settings in machines:
        with kvkeep.Engine(model, device_size="8MiB", **settings) as engine:
            answers += engine.generate([PROMPT], 2)
            engine.flush()
            stats = engine.stats()
    assert [(done.cached_tokens, done.miss) for done in answers] == [(0, "new"), (96, None)]
    assert (stats.hit_tokens, promoted(stats)) == ({"pool": 96}, (True, True, False))
    assert answers[1].logprobs == pytest.approx(answers[0].logprobs, abs=1e-4)

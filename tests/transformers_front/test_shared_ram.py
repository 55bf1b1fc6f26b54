"""`attach` and `Engine` on a RAM tier that outlives them."""

import pytest
import torch

import kvkeep
from tests.support.models import tiny
from tests.support.serving import assert_answers, ids, least_size
from tests.transformers_front.test_engine import NEW, PROMPTS, reference

PROMPT = ids(100, 0)


@pytest.fixture
def settings(ram_folder):
    return {"ram_folder": ram_folder, "ram": "16MiB", "disk": "off", "timeout": 30}


@pytest.mark.parametrize("family", ["llama", "falcon_h1"])
def test_a_new_attachments_first_request_hits_from_ram(settings, family):
    model, logits, reports = tiny(family), [], []
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    for _ in range(2):
        with kvkeep.attach(model, **settings) as kept:
            logits.append(torch.cat(model.generate(torch.tensor([PROMPT]), **options).logits))
            reports.append((kept.last.cached_tokens, kept.last.tier))
    assert reports == [(0, None), (96, "ram")]
    torch.testing.assert_close(logits[1], logits[0], atol=1e-4, rtol=0)


def test_a_new_engines_first_request_hits_from_ram(settings):
    model, answers = tiny("llama"), []
    for _ in range(2):
        with kvkeep.Engine(model, device_size="8MiB", **settings) as engine:
            answers += engine.generate([PROMPT], 2)
            stats = engine.stats()
    assert ([done.cached_tokens for done in answers], stats.hit_tokens) == ([0, 96], {"ram": 96})
    assert answers[1].logprobs == pytest.approx(answers[0].logprobs, abs=1e-4)


@pytest.mark.slow
def test_an_engine_suspends_requests_into_it(settings):
    model, expected = reference("llama")
    with kvkeep.Engine(model, device_size=f"{least_size(model, 48) * 3 // 2}B", **settings) as engine:
        assert_answers(engine.generate(PROMPTS, NEW), expected, 2e-4)
        stats = engine.stats()
    assert (stats.suspended > 0, stats.recomputed) == (True, 0)

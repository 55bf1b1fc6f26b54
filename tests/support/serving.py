"""Compare an engine's answers with those of plain `generate`, one prompt at a time."""

import pytest
import torch

from kvkeep import Engine
from kvkeep.paged.claims import peak_pages
from tests.support.models import generate, log_probabilities, text


def ids(length, seed=0):
    return text(length, seed)[0].tolist()


def alone(model, prompt, new):
    """Tokens and their log-probabilities."""
    out = generate(model, torch.tensor([prompt], device=model.device), new)
    tokens = out.sequences[0, len(prompt) :]
    return tokens.tolist(), log_probabilities(out)[:, 0].gather(1, tokens[:, None])[:, 0].tolist()


def assert_answers(completions, expected, tolerance=2e-4):
    assert [done.token_ids for done in completions] == [tokens for tokens, _ in expected]
    for done, (_, logprobs) in zip(completions, expected, strict=True):
        assert done.logprobs == pytest.approx(logprobs, abs=tolerance)


def least_size(model, tokens):
    """The bytes of pages that one request of this length needs."""
    with Engine(model, device_size="1MiB", ram=0, disk="off") as engine:
        geometry = engine._cache.allocator.geometry
    return geometry.slabs_for(peak_pages(geometry.layout, tokens, 1)) * geometry.slab_bytes


def check_each_step(engine, monkeypatch):
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: (step(), engine._cache.check())[0])

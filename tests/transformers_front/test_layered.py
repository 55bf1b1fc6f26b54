"""A hit from RAM arrives while the model's first layers run."""

import pytest
import torch

import kvkeep
from kvkeep import TorchDevice
from tests.support.models import assert_as_cold, generate, joined, left_padded, text, tiny
from tests.support.serving import alone, assert_answers, check_each_step, ids, least_size
from tests.support.stages import LastStage

FAMILIES = ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma3_text", "deepseek_v3"))]


def watch(model, stage):
    model.model.layers[0].register_forward_hook(stage.first_layer_has_run)


@pytest.mark.parametrize("fails", [False, True], ids=["arrives", "fails"])
@pytest.mark.parametrize("family", FAMILIES)
def test_attach(monkeypatch, family, fails):
    model, prompt = tiny(family), text(100)
    with kvkeep.attach(model, disk="off", timeout=60) as kept:
        cold = generate(model, prompt)
        watch(model, stage := LastStage(monkeypatch, TorchDevice, fails))
        assert_as_cold(generate(model, prompt), cold)
        assert (kept.last.cached_tokens, kept.last.miss) == ((0, "io_error") if fails else (96, None))
        assert fails or stage.overlapped()


@pytest.mark.parametrize("fails", [False, True], ids=["arrives", "fails"])
def test_the_rows_of_a_batch(monkeypatch, fails):
    model, prompts = tiny(), [text(200), text(150, 1)]
    batch, mask = left_padded(*(joined(prompt, text(3, 2)) for prompt in prompts))
    cold = generate(tiny(), batch, attention_mask=mask)
    with kvkeep.attach(model, disk="off", timeout=60) as kept:
        for prompt in prompts:
            generate(model, prompt, new=1)
        watch(model, LastStage(monkeypatch, TorchDevice, fails))
        assert_as_cold(generate(model, batch, attention_mask=mask), cold)
        assert kept.last.cached_tokens == (0 if fails else 192 + 144)


def test_a_model_that_reads_a_later_layers_kv_gets_its_hit_whole(monkeypatch):
    model, prompt = tiny(), text(100)
    cache_names = ("cache", "past_key_values")

    def peek(layer, args, kwargs):
        last = next(kwargs[name] for name in cache_names if kwargs.get(name) is not None).layers[-1]
        return (args[0] + 0 * last.keys.sum() if last.get_seq_length() else args[0], *args[1:]), kwargs

    model.model.layers[0].register_forward_pre_hook(peek, with_kwargs=True)
    stage = LastStage(monkeypatch, TorchDevice)
    with kvkeep.attach(model, disk="off") as kept:
        cold = generate(model, prompt)
        assert_as_cold(generate(model, prompt), cold)
        assert (kept.last.cached_tokens, stage.events) == (96, [])


@pytest.mark.parametrize("fails", [False, True], ids=["arrives", "fails"])
@pytest.mark.parametrize("family", FAMILIES)
def test_engine_beside_requests_that_are_under_way(monkeypatch, family, fails):
    model, prompts = tiny(family), [ids(20, 1), ids(100), ids(100)[:70] + ids(9, 2), ids(5, 3)]
    expected = [alone(model, prompt, 6) for prompt in prompts]
    with kvkeep.Engine(model, device_size="1MiB", ram="64MiB", disk="off", timeout=60) as engine:
        engine.generate([prompts[1]], 1)
        engine.flush()
        allocator = engine._cache.allocator
        for page in [page for queue in allocator.queues.values() for page in queue]:
            allocator.discard(page)
        allocator.arena.pages[0][:] = 0xFF  # NaN
        answers = [engine.submit(prompts[0], 6)]
        engine.step()
        watch(model, stage := LastStage(monkeypatch, TorchDevice, fails))
        answers.append(engine.submit(prompts[1], 6))
        check_each_step(engine, monkeypatch)
        engine.step()
        answers += [engine.submit(prompt, 6) for prompt in prompts[2:]]
        while engine.pending:
            engine.step()
        assert_answers(answers, expected)
        assert (answers[1].cached_tokens, answers[1].miss) == ((0, "io_error") if fails else (96, None))
        assert fails or stage.overlapped()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_engine_under_pressure_with_layered_loads_that_often_fail(monkeypatch, family):
    model, calls, original = tiny(family), [], TorchDevice.to_segments
    prompts = [ids(40, seed % 3) + ids(3 + seed, seed) for seed in range(12)]
    expected = [alone(model, prompt, 20) for prompt in prompts]

    def unreliable(device, moves, segments):
        calls.append(segments)
        if len(calls) % 11 == 0:
            raise OSError("the device has failed")
        original(device, moves, segments)

    monkeypatch.setattr("kvkeep.core.stages.STRIPE_BYTES", 1)
    monkeypatch.setattr(TorchDevice, "overlaps", True)
    monkeypatch.setattr(TorchDevice, "to_segments", unreliable)
    size = least_size(model, 80) * 3 // 2
    with kvkeep.Engine(model, device_size=f"{size}B", ram="64MiB", disk="off", timeout=60) as engine:
        check_each_step(engine, monkeypatch)
        for _ in range(3):
            assert_answers(engine.generate(prompts, 20), expected)
        assert engine.stats().misses["io_error"] > 0 < engine.stats().suspended


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_on_an_accelerator(monkeypatch, family):
    device = torch.accelerator.current_accelerator()
    model, prompt = tiny(family).to(device), text(600).to(device)
    with kvkeep.attach(model, disk="off", timeout=60) as kept:
        cold = generate(model, prompt)
        watch(model, stage := LastStage(monkeypatch, TorchDevice))
        assert_as_cold(generate(model, prompt), cold, tolerance=2e-3)
        assert (kept.last.cached_tokens, stage.overlapped()) == (592, True)

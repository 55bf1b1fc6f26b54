"""`attach` and `Engine` on the copy kernel, in Triton's interpreter. What one path saves, the other loads."""

import pytest
import torch

import kvkeep
from tests.support.kernel import MODES, interpret
from tests.support.models import FAMILIES, KINDS, assert_as_cold, generate, text, tiny
from tests.support.stages import LastStage

CASES = [
    *((family, mode) for family in KINDS for mode in MODES),
    *(pytest.param(family, "direct", marks=pytest.mark.slow) for family in FAMILIES if family not in KINDS),
]


@pytest.mark.parametrize(("family", "mode"), CASES)
@pytest.mark.slow
def test_attach(monkeypatch, tmp_path, family, mode):
    work, model, prompt = interpret(monkeypatch, mode), tiny(family), text(100)
    cold = generate(model, prompt)
    for saver, loader in ("kernel", "torch"), ("torch", "kernel"):
        for copier, tiers in (saver, [None]), (loader, ["disk", "ram"]):
            work.clear()
            with kvkeep.attach(model, disk=tmp_path / saver, copier=copier, timeout=60) as kept:
                for tier in tiers:
                    out = generate(model, prompt)
                    assert (out.prefilled, kept.last.tier) == (4 if tier else 100, tier)
                    assert_as_cold(out, cold)
                    assert kept.flush()
            ran = bool(work[mode]), bool(work["to_host"]), bool(work["to_device"])
            assert ran == ((True, True, tier is not None) if copier == "kernel" else (False, False, False))


@pytest.mark.parametrize("mode", MODES)
def test_a_layered_load(monkeypatch, mode):
    work, model, prompt = interpret(monkeypatch, mode), tiny(), text(100)
    with kvkeep.attach(model, disk="off", copier="kernel", timeout=60) as kept:
        cold = generate(model, prompt)
        (stage := LastStage(monkeypatch, kvkeep.TorchDevice)).go.set()
        assert_as_cold(generate(model, prompt), cold)
        assert (kept.last.cached_tokens, work["to_device"], len(stage.events)) == (96, 6, 6)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", KINDS)
@pytest.mark.slow
def test_engine(monkeypatch, tmp_path, family, mode):
    work, model = interpret(monkeypatch, mode), tiny(family)
    prompts = [text(length, length)[0].tolist() for length in (70, 100)]
    for saver, loader in ("kernel", "torch"), ("torch", "kernel"):
        answers = []
        for copier in saver, loader:
            work.clear()
            with kvkeep.Engine(model, device_size="4MiB", disk=tmp_path / saver, copier=copier, timeout=60) as engine:
                answers.append(engine.generate(prompts, 4))
            assert bool(work["to_host" if copier == saver else "to_device"]) == (copier == "kernel")
        for cold, warm, hit in zip(*answers, (64, 96), strict=True):
            assert (cold.cached_tokens, warm.cached_tokens, warm.token_ids) == (0, hit, cold.token_ids)
            torch.testing.assert_close(warm.logprobs, cold.logprobs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("start", [kvkeep.attach, kvkeep.Engine])
def test_a_model_on_the_cpu_is_refused_at_the_start_though_there_is_a_gpu(monkeypatch, start):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(kvkeep.SettingsError, match="copier: the kernel cannot run on cpu"):
        start(model := tiny(), disk="off", copier="kernel")
    assert "generate" not in vars(model)

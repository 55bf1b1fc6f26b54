"""Attaching, detaching, threads, processes and faults."""

import copy
import gc
import itertools
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

import kvkeep
from kvkeep.devices.cpu import CpuCopier
from kvkeep.integrations.transformers.model_inputs import read_batch
from kvkeep.tiers.disk import tier
from tests.support.faults import Stall, flip, records, run_python
from tests.support.models import assert_as_cold, cache_of, generate, joined, log_probabilities, text, tiny

PROMPT = text(100)


def test_closing_restores_the_model_and_ends_every_thread(disk):
    model = tiny()
    generate(model, PROMPT)
    attributes, threads = set(vars(model)), set(threading.enumerate())
    with kvkeep.attach(model, disk=disk) as kept:
        generate(model, PROMPT)
        with pytest.raises(ValueError, match="attached already"):
            kvkeep.attach(model)
    kept.close()
    assert (set(vars(model)), model._forward_hooks) == (attributes, {})
    assert set(threading.enumerate()) <= threads
    assert generate(model, PROMPT).prefilled == 100


def test_mistakes_fail_at_the_start_and_change_nothing():
    model, threads = tiny(), set(threading.enumerate())
    with pytest.raises(kvkeep.SettingsError, match=r"chunk_tokens: 24 .* Example: 32"):
        kvkeep.attach(model, chunk_tokens=24)
    with pytest.raises(TypeError, match="can generate, not LlamaModel"):
        kvkeep.attach(model.model)
    assert "generate" not in vars(model)
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_an_attached_model_runs_on_its_own_weights(duplicate):
    model = tiny()
    with kvkeep.attach(model, disk="off"):
        generate(model, PROMPT)
        twin = duplicate(model)
        twin.load_state_dict(tiny(seed=1).state_dict())
        assert_as_cold(generate(twin, PROMPT), generate(tiny(seed=1), PROMPT))
        with kvkeep.attach(twin, disk="off"):
            assert [generate(twin, PROMPT).prefilled for _ in range(2)] == [100, 4]


@torch.no_grad()
def test_a_replica_for_data_parallel_runs_its_own_modules():
    model = tiny()
    with kvkeep.attach(model, disk="off"):
        replica = model._replicate_for_data_parallel()
        replica.lm_head = torch.nn.Identity()
        assert replica(PROMPT, logits_to_keep=1).logits.shape == (1, 1, 32)


def test_an_attachment_keeps_neither_the_model_nor_a_cache_alive():
    model = tiny()
    with kvkeep.attach(model, disk="off") as kept:
        gc.disable()
        try:
            keys = weakref.ref(cache_of(generate(model, PROMPT)).layers[0].keys)
            assert keys() is None
        finally:
            gc.enable()
        weights = weakref.ref(model.lm_head.weight)
        del model
        gc.collect()
        assert weights() is None
        assert kept.flush()


@pytest.mark.parametrize("dropout", [False, True])
def test_attaching_and_probing_draw_no_random_numbers(dropout):
    model = tiny("gpt2").train(dropout)
    state = torch.get_rng_state()
    kvkeep.attach(model, disk="off").close()
    assert torch.equal(state, torch.get_rng_state())


def test_another_threads_random_numbers_neither_fail_the_probe_nor_repeat():
    model, drawn = tiny(), []
    with ThreadPoolExecutor(1) as other:
        model.register_forward_pre_hook(lambda *_: drawn.append(other.submit(torch.rand, ()).result().item()))
        with kvkeep.attach(model, disk="off") as kept:
            assert kept.last.reason is None
    assert torch.rand(()).item() not in drawn


def test_the_probe_compiles_nothing():
    model, graphs = tiny(), []
    model.forward = torch.compile(model.forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with kvkeep.attach(model, disk="off"):
        assert not graphs


def test_inputs_are_read_whatever_the_default_device():
    model = tiny()
    arguments = {"cache": DynamicCache(config=model.config), "position_ids": torch.arange(100)[None]}
    with torch.device("meta"):  # It stands in for torch.set_default_device("cuda").
        assert read_batch(PROMPT, model.generation_config, arguments).pads == [0]


def test_inference_mode():
    with torch.inference_mode():
        model = tiny("qwen3_5_text")
        with kvkeep.attach(model, disk="off"):
            cold, out = generate(model, PROMPT), generate(model, PROMPT)
    assert out.prefilled == 4
    assert_as_cold(out, cold)


def test_a_returned_cache_is_ordinary_and_writing_to_it_harms_no_save(monkeypatch):
    model = tiny()
    with kvkeep.attach(model, disk="off", timeout=30):
        with Stall(monkeypatch, CpuCopier, "to_host"):
            cold = generate(model, PROMPT)
            assert type(cache_of(cold)) is DynamicCache
            assert vars(cache_of(cold)).keys() == vars(DynamicCache(config=model.config)).keys()
            for layer in cache_of(cold).layers:
                layer.values.zero_()
        out = generate(model, PROMPT)
    assert out.prefilled == 4
    assert_as_cold(out, cold)


def test_a_returned_cache_outlives_later_calls_and_the_attachment():
    model = tiny()
    with kvkeep.attach(model, disk="off"):
        out = generate(model, PROMPT)
        generate(model, text(100, 1))
    turn, name = joined(out.sequences, text(5)), "cache" if "cache" in out else "past_key_values"
    assert_as_cold(generate(model, turn, **{name: out[name]}), generate(model, turn))


def test_an_interrupted_call_keeps_what_it_had_computed():
    def interrupt(ids, *_, **__):
        if ids.shape[1] == 120:
            turns.append(ids)
            raise KeyboardInterrupt
        return torch.tensor([False])

    model, turns = tiny("qwen3_5_text"), []
    with kvkeep.attach(model, disk="off"):
        with pytest.raises(KeyboardInterrupt):
            generate(model, PROMPT, new=50, stopping_criteria=[interrupt])
        out = generate(model, turns[0])
    assert out.prefilled == 8
    assert_as_cold(out, generate(model, turns[0]))


def test_a_prefill_that_runs_out_of_memory_frees_its_cache_and_runs_uncached():
    def exhaust(module, args, kwargs):
        cache = next(value for value in kwargs.values() if isinstance(value, DynamicCache))
        if "update" in vars(cache):
            caches.append(weakref.ref(cache))
            raise torch.OutOfMemoryError
        assert caches[0]() is None

    model, caches = tiny(), []
    with kvkeep.attach(model, disk="off") as kept:
        model.model.layers[1].register_forward_pre_hook(exhaust, with_kwargs=True)
        gc.disable()
        try:
            out = generate(model, PROMPT)
        finally:
            gc.enable()
    assert "no memory" in kept.last.reason
    assert_as_cold(out, generate(tiny(), PROMPT))


@pytest.mark.parametrize("step", ["lookup", "load", "save"])
def test_a_call_survives_a_close_from_another_thread(step, monkeypatch):
    model, original = tiny(), getattr(kvkeep.Store, step)
    with kvkeep.attach(model, disk="off") as kept:
        cold = generate(model, PROMPT)
        monkeypatch.setattr(kvkeep.Store, step, lambda *args, **kwargs: kept.close() or original(*args, **kwargs))
        assert_as_cold(generate(model, PROMPT), cold)


@pytest.mark.slow
def test_conversations_on_threads_spill_to_disk_and_see_only_their_own(disk):
    def converse(secret):
        ids = joined(text(20), text(60, secret))
        for _ in range(3):
            out = model.generate(ids, max_new_tokens=8, return_dict_in_generate=True, output_logits=True)
            ids = joined(out.sequences, text(20, secret))
        return log_probabilities(out)

    model = tiny("gemma3_text")
    cold = [converse(secret) for secret in range(1, 9)]
    with (
        kvkeep.attach(model, disk=disk, ram="64KiB", chunk_tokens=32, timeout=30) as kept,
        ThreadPoolExecutor(4) as pool,
    ):
        torch.testing.assert_close(list(pool.map(converse, range(1, 9))), cold, atol=2e-4, rtol=0)
        stats = kept.stats()
    assert stats.hit_tokens.total() >= 8 * (80 + 112)
    assert stats.loaded_bytes["disk"] > 0


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_damage_to_any_record_is_recomputed_and_heals(family, disk):
    model = tiny(family)
    cold = generate(model, PROMPT)
    with kvkeep.attach(model, disk=disk, ram=0, chunk_tokens=32) as kept:
        generate(model, PROMPT)
        kept.flush()
        computed = set()
        for path in records(disk):
            flip(path, -1)
            out = generate(model, PROMPT)
            assert_as_cold(out, cold)
            assert kept.last.cached_tokens == 100 - out.prefilled
            computed.add(out.prefilled)
            kept.flush()
        assert generate(model, PROMPT).prefilled == 4
    assert 100 in computed
    assert family != "llama" or computed == {36, 68, 100}


@pytest.mark.parametrize(("owner", "name"), [(tier, "read_into"), (CpuCopier, "to_device")], ids=["disk", "device"])
def test_a_load_that_stalls_is_recomputed(disk, monkeypatch, owner, name):
    model = tiny()
    with kvkeep.attach(model, disk=disk, ram=0, timeout=0.4) as kept:
        cold = generate(model, PROMPT)
        kept.flush()
        with Stall(monkeypatch, owner, name):
            out = generate(model, PROMPT)
    assert out.prefilled == 100
    assert_as_cold(out, cold)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize(("value", "bad_pass", "sound"), [(torch.nan, 0, 0), (torch.inf, 0, 0), (torch.nan, 6, 96)])
def test_kv_that_is_not_finite_is_never_kept(family, value, bad_pass, sound, disk):
    def spoil(_, __, output):
        is_late = output.shape[1] == 1 and next(steps) == bad_pass
        return output * value if is_late or not bad_pass else output

    model, steps = tiny(family), itertools.count(1)
    with kvkeep.attach(model, disk=disk, chunk_tokens=32) as kept:
        hook = model.model.layers[0].mlp.register_forward_hook(spoil)
        turn = generate(model, PROMPT, new=20).sequences
        hook.remove()
        kept.flush()
        assert kept.stats().dropped_saves["not_finite"]
    with kvkeep.attach(model, disk=disk, chunk_tokens=32):
        out = generate(model, turn)
    assert out.prefilled == 120 - sound
    assert_as_cold(out, generate(model, turn))


def test_saves_are_dropped_while_earlier_calls_keep_too_much_memory(monkeypatch):
    monkeypatch.setattr("kvkeep.integrations.transformers.saver._MAX_RETAINED_BYTES", 1000)
    model = tiny()
    with kvkeep.attach(model, disk="off", timeout=30) as kept:
        with Stall(monkeypatch, CpuCopier, "to_host"):
            generate(model, PROMPT)
            generate(model, text(100, 1))
        kept.flush()
        assert kept.stats().dropped_saves == {"backpressure": 1}
        for ids, computed in ((PROMPT, 4), (text(100, 1), 100), (text(100, 1), 4)):
            assert generate(model, ids).prefilled == computed
            kept.flush()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_uncached_and_does_not_hang(disk):
    model = tiny()
    with kvkeep.attach(model, disk=disk) as kept:
        cold = generate(model, PROMPT)
        kept.flush()
        if not (child := os.fork()):
            try:
                same = torch.equal(generate(model, PROMPT).sequences, cold.sequences)
                kept.close()
                os._exit(0 if same and "forked" in kept.last.reason else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert generate(model, PROMPT).prefilled == 4


@pytest.mark.slow
def test_a_process_that_never_closes_serves_one_with_another_hash_seed():
    code = """
        import kvkeep
        from tests.support.models import generate, joined, log_probabilities, text, tiny

        for family in ("gemma3_text", "qwen3_5_text"):
            model = tiny(family)
            kvkeep.attach(model)
            out = generate(model, text(100))
            print(out.prefilled, log_probabilities(out).max(-1).values.sum().item())
    """
    first, second = (list(map(float, run_python(code, PYTHONHASHSEED=seed)[0].split())) for seed in "12")
    assert (first[::2], second[::2]) == ([100, 100], [4, 4])
    assert second[1::2] == pytest.approx(first[1::2], abs=1e-3)

"""KV that is not finite, or whose request vLLM reports as corrupted, is not kept."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import vllm.envs
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as specs

from kvkeep import Full, Group
from kvkeep.integrations.vllm.floats import floats_of
from kvkeep.store.transfer.finite import FORMATS, FiniteCheck, Floats
from tests.support.faults import records
from tests.vllm_front.engines import ask, assert_as_cold, engine, prompt, save_model
from tests.vllm_front.rig import Rig

A, B = prompt(100), prompt(100, 1)


class Spoiled(Rig):
    """The requests in `spoiled` leave one NaN in their second block on the last rank, and those in `corrupted` none.

    vLLM finds NaN in the logits of the first step of the latter.
    """

    def __init__(self, *arguments, **options):
        self.spoiled, self.corrupted = set(), set()
        super().__init__(*arguments, **options)

    def _forward(self, name, values, tables, start, rank):
        super()._forward(name, values, tables, start, rank)
        if name in self.spoiled and rank == len(self.devices) - 1:
            self.devices[rank].pages[0][tables[0][1]].view(np.float32)[5] = np.nan

    def _deliver(self, output, result):
        result.num_nans_in_logits = {name: int(name in self.corrupted) for name in output.num_scheduled_tokens}
        self.corrupted -= set(output.num_scheduled_tokens)
        super()._deliver(output, result)


@pytest.mark.parametrize("ram", ["16MiB", 0])
@pytest.mark.parametrize("tp", [1, 2])
def test_a_pass_with_nan_poisons_no_prefix_and_harms_no_neighbour(config, disk, log, monkeypatch, ram, tp):
    threads, check = set(), FiniteCheck.__call__
    monkeypatch.setattr(
        FiniteCheck, "__call__", lambda *given: threads.add(threading.current_thread()) or check(*given)
    )
    with Spoiled(config, runner="v2", tensors=True, tp=tp, disk=disk, ram=ram) as rig:
        rig.spoiled.add(rig.add(A).request_id)
        rig.ask(B[:20])
        for tokens, computed in ((B[:20], 4), (A, 100), (A, 4)):
            rig.forget()
            assert rig.ask(tokens) == computed
        assert rig.counts["dropped_saves/not_finite"] == 1
    assert len({record for record in log.records if "has written NaN" in record.message}) == 1
    assert threading.current_thread() not in threads
    with Rig(config, runner="v2", tensors=True, tp=tp, disk=disk) as rig:
        assert rig.ask(A) == 4


@pytest.mark.parametrize("runner", ["v2", "async"])
@pytest.mark.parametrize("new", [1, 40])
def test_nothing_is_kept_of_a_request_that_vllm_reports_as_corrupted(config, disk, monkeypatch, runner, new):
    monkeypatch.setattr(vllm.envs, "VLLM_COMPUTE_NANS_IN_LOGITS", True, raising=False)
    with Spoiled(config, runner=runner, disk=disk) as rig:
        rig.corrupted.add(rig.add(A, new).request_id)
        rig.settle()
        assert (records(disk), rig.counts["saved_bytes/ram"], rig.counts["dropped_saves/not_finite"]) == ([], 0, 1)
        for computed in (100, 4):
            rig.forget()
            assert rig.ask(A) == computed


def test_a_save_that_awaits_its_logits_through_a_sleep_is_dropped(config, monkeypatch):
    monkeypatch.setattr(vllm.envs, "VLLM_COMPUTE_NANS_IN_LOGITS", True, raising=False)
    with Rig(config, runner="v2") as rig:
        rig.run_until(rig.add(A).is_finished)
        rig.workers[0].unregister_kv_caches()
        rig.devices[0].launch(lambda: rig.devices[0].pages[0].fill(0))
        rig.workers[0].restore_kv_caches()
        rig.settle()
        rig.forget()
        assert rig.ask(A) == 100


@pytest.mark.parametrize("allows_infinity", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_each_number_is_judged_as_torch_judges_it(name, allows_infinity):
    dtype = getattr(torch, name)
    size, tops = dtype.itemsize, np.arange(256, dtype=np.uint64)
    shift = 8 * size - 8  # Every top byte, with the lower bits at each edge of the exponent and the mantissa.
    lows = {0, 1, 1 << shift >> 1, (1 << shift >> 1) + 1, (1 << shift >> 1) - 1, (1 << shift) - 1} if shift else {0}
    check = FiniteCheck(64 * size, [Floats(0, 64 * size, 0, 64 * size, name, allows_infinity)])
    for bits in (int(top) << shift | low for top in tops for low in lows):
        chunk = np.zeros(128, f"u{size}")
        chunk[bits % 128] = bits
        values = torch.from_numpy(chunk.view(np.uint8)).view(dtype).double()
        assert check(chunk.view(np.uint8)) == bool((~values.isnan() if allows_infinity else values.isfinite()).all())


def checked_bytes(layers, cache_dtype="auto", drafts=None):
    """The bytes of a chunk of two pages at which 0xFF is noticed."""
    config = SimpleNamespace(cache_config=SimpleNamespace(cache_dtype=cache_dtype), speculative_config=drafts)
    parts = [part for _, cache in layers for part in (cache if isinstance(cache, tuple) else [cache])]
    group = Group(Full(), 1, [part.nbytes for part in parts])
    check, noticed = FiniteCheck(group.page_bytes, floats_of(config, group, layers)), []
    for at in range(0, 2 * group.page_bytes, 4):
        chunk = np.zeros(2 * group.page_bytes, np.uint8)
        chunk[at : at + 4] = 0xFF
        noticed += [] if check(chunk) else range(at, at + 4)
    return noticed


def attention(dtype, size=32, cache_dtype="auto", **fields):
    """A layer's spec and one page."""
    mode = specs.get_kv_quant_mode(cache_dtype)
    spec = specs.AttentionSpec(
        block_size=1, num_kv_heads=1, dtype=dtype, kv_quant_mode=mode, **{"head_size": 16, **fields}
    )
    return spec, torch.zeros(size, dtype=torch.uint8).view(dtype)


def test_plain_layers_are_checked_and_packed_ones_beside_them_are_not():
    plain, (spec, page) = attention(torch.bfloat16), attention(torch.float32)
    layers = [plain, attention(torch.uint8), plain, (spec, (page, page)), attention(torch.half, state_content_bytes=72)]
    layers.append(attention(torch.half, num_head_slots=2, state_content_bytes=32))  # Keys and values lie apart.
    assert checked_bytes(layers) == [*range(64), *range(128, 320), *range(384, 448)]


@pytest.mark.parametrize(
    ("cache_dtype", "fields", "is_checked"),
    [
        ("fp8", {}, True),
        ("fp8_e5m2", {}, True),
        ("fp8", {"head_size": 132}, False),
        ("fp8_ds_mla", {}, False),
        ("fp8_per_token_head", {}, False),
        ("nvfp4", {}, False),
    ],
)
def test_fp8_is_checked_unless_its_pages_hold_scales(cache_dtype, fields, is_checked):
    layers = [attention(torch.uint8, 32, cache_dtype, **fields)]
    assert checked_bytes(layers, cache_dtype) == [*range(64 * is_checked)]


def test_where_fp8_has_no_minus_zero_its_largest_bytes_are_numbers(monkeypatch):
    monkeypatch.setattr(type(current_platform), "is_fp8_fnuz", lambda *_: True)
    assert checked_bytes([attention(torch.uint8, 32, "fp8")], "fp8") == []


@pytest.mark.parametrize(("drafts", "first"), [(None, 0), ("some", 16)])
def test_a_recurrent_state_is_checked_but_not_its_padding_nor_its_room_for_drafts(drafts, first):
    spec = SimpleNamespace(shapes=((2, 4), (2, 2, 2)), dtypes=(torch.bfloat16, torch.float32))
    layers = [(spec, torch.zeros(64, dtype=torch.int8))]
    assert checked_bytes(layers, drafts=drafts) == [*range(first, 48), *range(64 + first, 64 + 48)]


def spoil_one_pass(model):
    def spoil(_, __, output):
        hook.remove()
        return output * torch.nan

    hook = model.model.layers[0].feed_forward.register_forward_hook(spoil)


@pytest.mark.slow
def test_a_real_hybrid_recovers_from_a_pass_with_nan(tmp_path, disk):
    long = prompt(300)
    with engine(save_model(tmp_path / "model", "falcon_h1"), {"disk": disk}) as llm:
        cold = ask(llm, long, salt="another")
        llm.apply_model(spoil_one_pass)
        assert np.isnan(ask(llm, long, new=1).logprobs).all()
        for computed in (300, 12):
            assert llm.reset_prefix_cache()
            answer = ask(llm, long)
            assert answer.prefilled == computed
            assert_as_cold(answer, cold)

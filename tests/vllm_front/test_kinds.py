"""Each kind of cache that vLLM has is kept, left to vLLM, or refused by name."""

import dataclasses
import random
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from vllm.distributed.kv_events import BlockStored
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

from kvkeep import UnsupportedError
from kvkeep.integrations.vllm import groups, kinds
from tests.support.faults import ROOT
from tests.vllm_front import deepseek, dialect
from tests.vllm_front.engines import prompt
from tests.vllm_front.planned import Layer, PlannedRig
from tests.vllm_front.rig import ATTENTION, FULL, LOCAL, PART, SLIDING, STATE, Rig
from tests.vllm_front.test_keys import setting
from tests.vllm_front.test_reporting import publish

MODELS = {
    "V3.2": (deepseek.v32, 64),
    "V4": (deepseek.v4, 256),
    "V4.1": (partial(deepseek.v41, bounded_replay=False), 128),
}
"""With the step between hits."""
HIDDEN = {"KVCacheSpec", "UniformTypeKVCacheSpecs", "SingleTypeKVCacheManager"}
"""Bases, which no layer has as its own. Nor has any a `ComponentSpec`, which describes a part of a page."""


def classes():
    """The names of all the classes in vLLM's source that derive from a spec or a manager."""
    bases = {}
    for path in Path(specs.__file__).parents[1].rglob("*.py"):
        if b"Spec" in (text := path.read_bytes()):
            bases |= {
                name: re.findall(r"\w+", each) for name, each in re.findall(r"\nclass (\w+)\((.*?)\):", text.decode())
            }
    found = {"KVCacheSpec", *["SingleTypeKVCacheManager"] * dialect.HAS_MANAGERS}
    while more := {name for name, each in bases.items() if found.intersection(each)} - found:
        found |= more
    return {name for name in found - HIDDEN if not name.startswith("_") and not name.endswith("ComponentSpec")}


def test_every_kind_in_vllms_source_is_known_or_refused_for_a_reason_and_is_in_the_docs():
    names, page = classes(), (ROOT / "docs" / "vllm-support.md").read_text()
    assert len(names) > 12
    for name in names:
        assert (name in kinds.KNOWN) != name.startswith(tuple(kinds.REFUSED)), name
        assert f"`{re.sub('Spec$|Manager$|(?<=HiSparse).*', '', name)}`" in page


@pytest.mark.parametrize("start", kinds.REFUSED)
def test_a_kind_that_cannot_be_kept_is_refused_by_name(config, start):
    modules = (specs, managers) if dialect.HAS_MANAGERS else (specs,)
    found = [kind for module in modules for name, kind in vars(module).items() if name.startswith(start)]
    found = [kind for kind in found if issubclass(kind, specs.KVCacheSpec | managers.SingleTypeKVCacheManager)]
    assert found or start == "EncoderOnlyAttention"  # Such layers have no spec since 0.35.
    for kind in found:
        with pytest.raises(UnsupportedError, match=f"{kind.__name__}: {kinds.REFUSED[start]}"):
            Rig(config, [FULL, dialect.disguised(FULL, kind)])


def test_a_subclass_or_a_namesake_of_a_known_kind_is_refused(config):
    known = managers.FullAttentionManager if dialect.HAS_MANAGERS else specs.FullAttentionSpec
    for name in ("Novel", known.__name__):
        with pytest.raises(UnsupportedError, match=f"{name}: it is not known what this class of plugin retains"):
            Rig(config, [dialect.disguised(FULL, type(name, (known,), {"__module__": "plugin"}))])


def test_a_known_kind_with_a_parameter_that_changes_its_meaning_is_refused(config):
    with pytest.raises(UnsupportedError, match="mamba_cache_mode=none"):
        Rig(config, [dialect.mamba(keeps_states=False, **STATE)])
    if not dialect.HAS_MANAGERS:
        with pytest.raises(UnsupportedError, match="non_causal"):
            Rig(config, [dataclasses.replace(FULL, non_causal=True)])
        return
    params = dataclasses.make_dataclass(
        "Params", [("stride", int, 1)], bases=(SLIDING.manager_cls.Params,), frozen=True
    )
    plain, strided = (
        dataclasses.replace(SLIDING, manager_config=specs.ManagerConfig(SLIDING.manager_cls, params(40, stride=stride)))
        for stride in (1, 2)
    )
    assert kinds.retention(dialect.group(["layer"], plain)).size == 40
    with pytest.raises(UnsupportedError, match="SlidingWindowManager with stride"):
        Rig(config, [strided])


def test_a_manager_that_has_come_to_retain_more_is_refused(config, monkeypatch):
    monkeypatch.setattr(managers.SlidingWindowManager, "get_num_skipped_tokens", lambda _, length: max(length - 80, 0))
    with pytest.raises(UnsupportedError, match="SlidingWindowManager: at 1600 tokens it retains more"):
        Rig(config, "sliding")


def test_a_model_with_nothing_but_rings_is_refused(config):
    with pytest.raises(UnsupportedError, match="nothing to keep"):
        Rig(config, [dialect.layer("CircularBuffer", **ATTENTION)])


def test_chunked_local_attention_loads_only_the_part_that_it_has_reached(config, disk):
    layers = [FULL, LOCAL]
    with Rig(config, layers, "async", disk=disk) as rig:
        rig.ask(prompt(200))
    with Rig(config, layers, "async", disk=disk, ram=0) as rig:
        for length in (17, 48, 49, 65, 96, 97, 144, 145, 161, 200):
            rig.forget()
            rig.counts.clear()
            hit = (length - 1) // 16 * 16
            assert rig.ask(prompt(200)[:length], new=60) == length - hit
            assert rig.counts["loaded_bytes/disk"] == 8 * (hit % PART + hit)


def test_chunked_local_attention_alone_starts_a_part_with_nothing_to_load(config):
    with Rig(config, [LOCAL], change=setting("cache_config.enable_prefix_caching", False)) as rig:
        assert [rig.ask(prompt(4 * PART + 20), new=2) for _ in range(2)] == [20, 4]


@pytest.mark.parametrize("runner", ["v2", "async"])
@pytest.mark.parametrize("name", MODELS)
def test_deepseeks_prompts_replies_and_branches_hit_from_ram_and_after_a_restart(config, disk, name, runner):
    describe, step = MODELS[name]
    with PlannedRig(config, describe, runner, disk=disk) as rig:
        first = rig.add(prompt(735), new=40)
        rig.run_until(lambda: rig.let_jobs_end() or first.is_finished())
        rig.settle()
        turn = [*first.all_token_ids, 5]
        for tokens, shared in (turn, 774), (turn[:300] + prompt(9, 1), 300):
            rig.forget()
            assert rig.ask(tokens, new=2) == len(tokens) - shared // step * step
    with PlannedRig(config, describe, runner, disk=disk) as rig:
        assert rig.ask(turn, new=2) == len(turn) - 768
        assert rig.ask(turn[:600] + prompt(9, 2), new=2) == 609 - 600 // step * step


def test_twin_a_hit_that_leaves_a_group_of_deepseek_v4_out_is_caught(config, monkeypatch):
    retention = kinds.retention
    monkeypatch.setattr(kinds, "retention", lambda group: None if "0.state" in group.layer_names else retention(group))
    with PlannedRig(config, deepseek.v4) as rig:
        rig.ask(prompt(300))
        rig.forget()
        with pytest.raises(AssertionError, match=r"wrong bytes.*0\.state"):
            rig.ask(prompt(300))


def test_of_a_short_window_only_what_lies_before_a_hit_is_saved(config):
    with PlannedRig(config, deepseek.v4) as rig:
        rig.ask(prompt(2 * 256 - 20), new=21)
        reach = {"attn": 256, "index": 256, "window": 128, "1.state": 128, "state": 8, "index_state": 8}
        expected = 0
        for layers in groups.Groups(rig.scheduler.kv_cache_config).layers:
            for name, _ in layers:
                spec = dialect.spec_of(deepseek.v4(rig.config)[name].cache)
                expected += 2 * reach.get(name, reach[name[2:]]) // spec.block_size * rig.caches[name][0].nbytes
        assert rig.scheduler.connector._scheduler._manager.stats().ram_bytes == pytest.approx(expected, rel=0.05)


def test_rings_and_replayed_windows_are_left_to_vllm(config, disk):
    for computed in (600, 600 - 512 + deepseek.WINDOW):
        with PlannedRig(config, deepseek.v41, "async", disk=disk, change=publish) as rig:
            assert rig.ask(prompt(600), new=3) == computed
            events = [event for event in rig.events if isinstance(event, BlockStored)]
            (number,) = rig.scheduler.kv_cache_config.prefix_cacheable_group_ids
            assert {(event.medium, event.group_idx) for event in events} == {("CPU", number), ("GPU", number)}
    assert rig.counts["loaded_bytes/disk"] == 2 * 256 * (584 + deepseek.INDEX_BYTES)


def test_conversations_on_deepseek_v4_under_pressure_see_only_their_own_bytes(config, disk):
    chance = random.Random(0)
    with PlannedRig(config, deepseek.v4, "async", disk=disk, ram="4MiB") as rig:
        histories = [prompt(260) + prompt(200, secret) for secret in range(1, 4)]
        for _ in range(2):
            requests = [rig.add(history, new=chance.randrange(20, 60)) for history in histories]
            rig.settle()
            rig.forget()
            histories = [[*request.all_token_ids, *prompt(40)] for request in requests]
        assert rig.counts["hit_tokens/disk"] + rig.counts["hit_tokens/ram"] >= 3 * 256


def two_layers(config):
    cache = dialect.layer("FullAttention", **{**ATTENTION, "head_size": 8})
    return {"0.attn": Layer(cache), "1.attn": Layer(cache)}


@pytest.mark.parametrize(
    "split",
    [lambda kv: kv.chunk(2, -1), lambda kv: [kv[..., :12], None, kv[..., 12:], kv[..., :0]]],
    ids=["keys and values", "uneven, with unused parts"],
)
def test_a_layer_may_register_a_tuple_of_tensors(config, disk, split):
    for options, computed in ({"split": split}, 100), ({}, 100), ({"split": split}, 4):
        with PlannedRig(config, two_layers, disk=disk, **options) as rig:
            assert rig.ask(prompt(100)) == computed


@pytest.mark.parametrize(
    ("split", "words"),
    [
        (lambda kv: torch.stack(kv.chunk(2, -1)), r"512 blocks in a cache of shape \(2, "),
        (torch.Tensor.numpy, "ndarray"),
    ],
)
def test_a_cache_in_which_no_blocks_are_to_be_found_is_refused(config, split, words):
    with pytest.raises(UnsupportedError, match=words):
        PlannedRig(config, two_layers, split=split)


@pytest.mark.vllm(since=35)
@pytest.mark.parametrize("name", ["NVFP4AttentionSpec", "SelfAddressedMLASpec", "SdsaCoreSpec", "SdsaIndexerSpec"])
def test_a_format_is_kept_as_its_manager_says(config, name):
    """Their modules need CUDA, so a namesake stands in."""
    layer = dialect.disguised(FULL, type(name, (specs.AttentionSpec,), {"__module__": "vllm.models"}))
    with Rig(config, [layer, SLIDING]) as rig:
        for computed in (100, 4):
            assert rig.ask(prompt(100)) == computed
            rig.forget()


@pytest.mark.vllm(since=35)
@pytest.mark.parametrize("runner", ["v2", "async"])
def test_a_dflash_drafters_window_hits_where_vllm_has_backed_it(config, disk, runner):
    """vLLM gives it blocks only at the end of each step, and the drafter reads it only at the end of the prompt."""

    def describe(_):
        params = {"sliding_window": 32, "num_speculative_tokens": 3, "max_in_flight_steps": 2}
        window = dialect.layer("DFlashSlidingWindow", params=params, **ATTENTION)
        return {"0.attn": Layer(FULL), "1.attn": Layer(window, lambda start: start - 31, is_read_last=True)}

    turn = [*prompt(300), *prompt(5, 1)]
    for tokens, computed in (prompt(300), 300), (prompt(300), 12), (turn, 17), (turn[:200], 200 - 128):
        with PlannedRig(config, describe, runner, disk=disk) as rig:
            assert rig.ask(tokens, new=3) == computed

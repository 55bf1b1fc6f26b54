"""One engine with a RAM tier, and the requests that it gets."""

import itertools

import numpy as np
import pytest

from tests.sglang_front import ranks
from tests.sglang_front.engines import assert_as_cold, engine, prompt
from tests.support.faults import eventually

pytestmark = pytest.mark.slow
_seeds = itertools.count(100)


@pytest.fixture(scope="module")
def kept(model):
    with engine(model("llama"), {"timeout": 3}, max_total_tokens=2048, chunked_prefill_size=512) as started:
        yield started


@pytest.fixture
def saved(kept):
    """A prompt of 600 tokens that kvkeep has and the device has not."""
    ids = prompt(600, next(_seeds))
    assert kept.ask(ids).prefilled == 600
    kept.forget()
    yield ids
    kept.call(ranks.spoil_loads, None)


def test_a_hit_from_ram_is_as_cold_and_counts_as_the_hosts(kept, cold, saved):
    answer = kept.ask(saved)
    assert (answer.prefilled, answer.cached["host"]) == (8, 592)
    assert_as_cold(answer, cold(saved))


def test_the_comparison_notices_wrong_bytes(kept, cold, saved):
    kept.call(ranks.spoil_loads, "zeros 0")
    with pytest.raises(AssertionError):
        assert_as_cold(kept.ask(saved), cold(saved))


def test_the_next_turn_finds_the_reply(kept, cold, saved):
    turn = saved + kept.ask(saved, new=40).tokens + prompt(30)
    kept.forget()
    answer = kept.ask(turn)
    assert answer.prefilled == len(turn) - 624
    assert_as_cold(answer, cold(turn))


def test_a_hit_goes_on_from_what_the_device_has(kept, cold, saved):
    kept.ask(saved[:200])
    answer = kept.ask(saved)
    assert (answer.prefilled, answer.cached["device"], answer.cached["host"]) == (8, 192, 400)
    assert_as_cold(answer, cold(saved))


def test_queued_hits_that_do_not_fit_together_are_all_used(kept, cold):
    prompts = [prompt(600, next(_seeds)) for _ in range(8)]
    for ids in prompts:
        kept.ask(ids)
    kept.forget()
    answers = kept.ask(*prompts)
    assert answers[0].prefilled == 8 * 8
    for answer, right in zip(answers, cold(*prompts), strict=True):
        assert_as_cold(answer, right)


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_tenants_hit_only_their_own(kept, saved, field):
    assert kept.ask(saved, **{field: "a"}).prefilled == 600
    kept.forget()
    assert kept.ask(saved, **{field: "b"}).prefilled == 600
    assert kept.ask(saved, **{field: "a"}).prefilled == 8


def test_a_hint_keeps_a_request_out_and_a_bad_one_is_ignored(kept):
    for hints, prefilled in (({"save": False}, 600), ({"priority": "high"}, 8)):
        ids = prompt(600, next(_seeds))
        kept.ask(ids, sampling={"custom_params": {"kvkeep": hints}})
        kept.forget()
        assert kept.ask(ids).prefilled == prefilled


def test_embeddings_are_not_kept(kept):
    kept.forget()
    (before,) = kept.call(ranks.stats)
    embeddings = np.random.default_rng(0).normal(size=(100, 64)).tolist()
    assert len(kept.send(input_embeds=embeddings, sampling_params={"max_new_tokens": 2})["output_ids"]) == 2
    kept.settle()
    assert kept.call(ranks.stats)[0].saved_bytes == before.saved_bytes


def test_a_failed_load_is_recomputed(kept, cold, saved):
    kept.call(ranks.spoil_loads, "fail")
    answer = kept.ask(saved)
    assert answer.prefilled == 600
    assert_as_cold(answer, cold(saved))


def test_a_save_waits_for_the_pass_on_the_forward_stream(kept, cold):
    ids = prompt(300, next(_seeds))
    kept.forget()
    (before,) = kept.call(ranks.stats)
    kept.call(ranks.run_ahead)
    try:
        kept.ask(ids, new=1)
        eventually(lambda: kept.call(ranks.is_stalled)[0])
        assert kept.call(ranks.stats)[0].saved_bytes == before.saved_bytes
    finally:
        kept.call(ranks.catch_up)
    kept.forget()
    assert_as_cold(answer := kept.ask(ids), cold(ids))
    assert answer.prefilled == 12


def test_an_abort_in_mid_load_leaves_the_pages_to_the_copy_and_then_frees_them(kept, cold, saved):
    (free,) = kept.call(ranks.free_tokens)
    kept.call(ranks.spoil_loads, "stall")
    with kept.waiting_request(saved) as abort:
        eventually(lambda: kept.call(ranks.is_stalled)[0])
        abort()
    other = prompt(300, next(_seeds))
    meanwhile = kept.ask(other, new=20)
    kept.call(ranks.evict)
    assert kept.call(ranks.free_tokens)[0] <= free - 592
    kept.call(ranks.spoil_loads, None)
    kept.forget()
    assert kept.call(ranks.free_tokens) == [free]
    assert_as_cold(meanwhile, cold(other, new=20))
    assert_as_cold(again := kept.ask(saved), cold(saved))
    assert again.prefilled == 8

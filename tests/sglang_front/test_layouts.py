"""Kinds of cache, sizes of page, and two ranks."""

import pytest

from tests.sglang_front import ranks
from tests.sglang_front.engines import assert_as_cold, engine, prompt
from tests.support.faults import records

pytestmark = pytest.mark.slow
IDS = prompt(600)


@pytest.mark.parametrize(("family", "page_size"), [("llama", 1), ("gemma2", 1), ("gemma2", 16), ("deepseek_v3", 64)])
def test_a_hit_from_disk_is_as_cold_and_needs_every_group(model, cold, disk, family, page_size):
    """Gemma's window of 40 tokens has wrapped many times by then."""
    with engine(model(family), {"disk": disk, "ram": 0}, page_size=page_size) as kept:
        turn = IDS + kept.ask(IDS, new=70).tokens + prompt(20)
        right = cold(turn, family=family)
        kept.forget()
        answer = kept.ask(turn)
        assert answer.prefilled == len(turn) - (len(IDS) + 69) // page_size * page_size
        assert_as_cold(answer, right)
        for group in range(kept.call(ranks.groups)[0]):
            kept.forget()
            kept.call(ranks.spoil_loads, f"zeros {group}")
            with pytest.raises(AssertionError):
                assert_as_cold(kept.ask(turn), right)
        assert group == (family == "gemma2")


def test_a_recurrent_hybrid_goes_on_from_its_state(model, cold, disk):
    with engine(model("lfm2"), {"disk": disk, "ram": 0}, page_size=1) as kept:
        turn = IDS + kept.ask(IDS, new=10).tokens + prompt(1)
        kept.forget()
        answer = kept.ask(turn)
        assert answer.prefilled == 2
        assert_as_cold(answer, right := cold(turn, family="lfm2"))
        kept.forget()
        kept.call(ranks.spoil_loads, "zeros 1")
        with pytest.raises(AssertionError):
            assert_as_cold(kept.ask(turn), right)


@pytest.mark.parametrize(("family", "page_size"), [("gemma2", 16), ("deepseek_v3", 64), ("lfm2", 1)])
def test_the_copy_kernel_moves_each_kind_of_pool(model, cold, disk, monkeypatch, family, page_size):
    """In Triton's interpreter."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with engine(model(family), {"disk": disk, "ram": 0, "copier": "kernel"}, page_size=page_size) as kept:
        kept.call(ranks.count_launches)
        turn = IDS[:60] + kept.ask(IDS[:60], new=10).tokens + prompt(1)
        kept.forget()
        answer = kept.ask(turn)
        (launches,) = kept.call(ranks.count_launches)
    assert answer.prefilled == len(turn) - 69 // page_size * page_size
    assert min(launches["to_host"], launches["to_device"]) > 0
    assert_as_cold(answer, cold(turn, family=family))


def test_two_ranks_agree_on_every_hit(model, cold, disk):
    right = cold(IDS)
    with engine(model("llama"), {"disk": disk, "ram": 0}, tp_size=2) as kept:
        kept.ask(IDS)
        kept.forget()
        assert_as_cold(answer := kept.ask(IDS), right)
        assert answer.prefilled == 8

        kept.forget()
        kept.call(ranks.spoil_loads, "fail", 1)
        assert_as_cold(answer := kept.ask(IDS), right)
        assert answer.prefilled == 600

        kept.forget()
        kept.call(ranks.spoil_loads, None)
        kept.call(ranks.shorten_hits, 320, 1)
        assert_as_cold(answer := kept.ask(IDS), right)
        assert answer.prefilled == 280


def test_two_ranks_keep_their_one_latent_once(model, cold, tmp_path):
    for size in (1, 2):
        with engine(model("deepseek_v3"), {"disk": tmp_path / str(size), "ram": 0}, tp_size=size) as kept:
            kept.ask(IDS)
            kept.forget()
            assert_as_cold(answer := kept.ask(IDS), cold(IDS, family="deepseek_v3"))
            assert answer.prefilled == 8
    assert len(records(tmp_path / "2")) == len(records(tmp_path / "1"))

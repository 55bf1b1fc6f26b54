import numpy as np
import pytest
import torch

from kvkeep import Full, Group, Layout, OutOfPagesError, PagedCache, PagesLostError, SettingsError, Store
from tests.support.engine import FULL, HYBRID, sequence
from tests.support.paged import RECURRENT, CheckingEngine

TOKENS = sequence(64)


def lengths(ours):
    return ours.committed, ours.history, ours.capacity


def test_rejected_drafts_give_their_pages_back():
    with CheckingEngine(FULL, 4) as engine, engine.cache.open() as ours:
        engine.run(ours, TOKENS, 6)
        ours.resize(16)
        engine.launch(ours, TOKENS, 6, 7, drafts=[1] * 9)
        ours.advance(7)
        ours.resize(7)
        assert (lengths(ours), len(ours.table()), ours.table().dtype) == ((6, 7, 7), 2, np.int32)
        assert engine.serve(sequence(8, 1)) == 0
        engine.run(ours, TOKENS, 16)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda ours: ours.resize(17), OutOfPagesError, "no room"),
        (lambda ours: ours.resize(9), ValueError, "history <= capacity"),
        (lambda ours: ours.resize(-1), ValueError, "history <= capacity"),
        (lambda ours: ours.resize(12.0), TypeError, "integer"),
        (lambda ours: ours.advance(13), ValueError, "history <= capacity"),
        (lambda ours: ours.advance(9), ValueError, "cannot go back"),
        (lambda ours: ours.commit(TOKENS[4:11]), ValueError, "call advance first"),
        (lambda ours: ours.commit(TOKENS[:4]), ValueError, "not the prompt's tokens"),
        (lambda ours: ours.commit([-1]), ValueError, "integers from 0"),
        (lambda ours: ours.commit(b"abcd"), ValueError, "integers from 0"),
        (lambda ours: ours.fork(), ValueError, "before a fork"),
        (lambda ours: ours.resume(), RuntimeError, "active, not suspended"),
        (lambda ours: ours.table().fill(0), ValueError, "read-only"),
    ],
)
def test_a_failed_call_changes_nothing(call, error, cause):
    with CheckingEngine(FULL, 4) as engine, engine.cache.open(TOKENS) as ours:
        engine.run(ours, TOKENS, 4)
        engine.run(ours, TOKENS, 10, commit=False)
        ours.resize(12)
        before = ours.table().tolist()
        with pytest.raises(error, match=cause):
            call(ours)
        assert (lengths(ours), ours.table().tolist()) == ((4, 10, 12), before)
        engine.run(ours, TOKENS, 16)


@pytest.mark.parametrize("committing", [True, False])
def test_beams_share_whole_pages_and_copy_the_tail_and_the_state(committing):
    with CheckingEngine(HYBRID) as engine, engine.cache.open() as parent:
        if not committing:
            parent.stop_committing()
        engine.run(parent, TOKENS, 10, commit=committing)
        with parent.fork() as child:
            shared = [(parent.table(group) == child.table(group)).tolist() for group in range(4)]
            assert shared == [[True, True, False], [True, True, False], [False], [True, False]]
            engine.run(child, TOKENS[:10] + sequence(20, 1), commit=committing)
            engine.run(parent, TOKENS, 30, commit=committing)
            engine.run(child, TOKENS[:10] + sequence(21, 1), commit=committing)


def test_a_duplicate_commit_adopts_the_existing_page():
    with CheckingEngine(FULL) as engine, engine.cache.open() as first, engine.cache.open() as second:
        engine.run(first, TOKENS, 9)
        engine.run(second, TOKENS, 9, commit=False)
        assert not (first.table() == second.table()).any()
        second.commit(TOKENS[:9])
        assert (first.table() == second.table()).tolist() == [True, True, False]
        assert engine.cache.allocator.present == [4]


def test_nothing_is_shared_after_committing_stops():
    with CheckingEngine(FULL) as engine:
        with engine.cache.open() as ours:
            engine.run(ours, TOKENS, 8)
            ours.stop_committing()
            engine.run(ours, TOKENS, 20, commit=False)
            with pytest.raises(RuntimeError, match="stopped committing"):
                ours.commit(TOKENS[8:20])
        assert engine.serve(TOKENS) == 8


@pytest.mark.parametrize("save", ["eager", "on_eviction"])
@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_suspending_copies_nothing_until_the_memory_is_needed(save, tier, disk):
    tiers = {"ram": "1MiB"} if tier == "ram" else {"disk": disk}
    with CheckingEngine(HYBRID, 16, save=save, **tiers) as engine, engine.cache.open() as ours:
        stats = engine.cache.store.stats
        engine.run(ours, TOKENS, 21)
        ours.suspend()
        assert engine.cache.store.flush()
        ours.resume()
        assert not stats().saved_bytes
        assert not stats().loaded_bytes
        ours.suspend()
        with engine.cache.open() as rival:
            while not fills_up(rival):
                pass
            with pytest.raises(OutOfPagesError):
                ours.resume()
        assert ours.status == "suspended"
        ours.resume()
        assert stats().loaded_bytes[tier] > 0
        engine.run(ours, TOKENS, 30)


def fills_up(rival):
    try:
        rival.resize(rival.capacity + 1)
    except OutOfPagesError:
        return True
    return False


def test_with_no_tier_a_suspended_sequence_outlasts_the_cache_and_is_then_lost():
    with CheckingEngine(FULL, 8) as engine, engine.cache.open() as ours:
        engine.run(ours, TOKENS, 14)
        ours.suspend()
        for seed in (1, 2, 3):
            engine.serve(sequence(16, seed), priority=100)
        ours.resume()
        ours.suspend()
        engine.serve(sequence(20, 4))
        with pytest.raises(PagesLostError):
            ours.resume()
        assert (ours.status, lengths(ours), engine.cache.probe(TOKENS)) == ("suspended", (14, 14, 14), 12)


def test_only_marked_snapshots_and_the_latest_one_stay():
    with CheckingEngine(RECURRENT) as engine, engine.cache.open() as ours:
        for stop in range(4, 21, 4):
            engine.run(ours, TOKENS, stop, mark=stop == 8)
        assert [engine.cache.probe(TOKENS[:length]) for length in (5, 9, 17, 21)] == [0, 8, 8, 20]


def test_the_split_between_groups_follows_demand():
    """Small pages fill the memory first, scattered; then states need nearly all of it."""
    with CheckingEngine(HYBRID, 40) as engine:
        used, slab_pages = engine.cache.allocator.used, engine.cache.allocator.geometry.slab_pages
        with engine.cache.open() as long:
            tokens = sequence(2000)
            while not fills_up(long):
                long.advance(long.capacity)
                long.commit(tokens[long.committed : long.history])
            assert used[0] / slab_pages[0] > 30
        states = []
        with pytest.raises(OutOfPagesError):  # noqa: PT012
            while True:
                states.append(engine.cache.open())
        assert len(states) == 40 * slab_pages[2]


def test_pages_in_use_move_when_another_group_needs_their_slab():
    with CheckingEngine(HYBRID, 16) as engine:
        sequences = [engine.cache.open() for _ in range(16 * engine.cache.allocator.geometry.slab_pages[2])]
        for ours in sequences[1::2] + sequences[::2][:-2]:
            ours.close()
        kept = sequences[::2][-2:]
        for ours in kept:
            engine.run(ours, TOKENS, 3)
        copied, before = engine.arena.copied, [ours.table(2).tolist() for ours in kept]
        while not fills_up(kept[0]):
            pass
        assert engine.arena.copied > copied
        assert [ours.table(2).tolist() for ours in kept] != before
        for ours in kept:
            engine.run(ours, TOKENS, 4)


def test_tensors_are_typed_views_of_the_pages():
    layout = Layout((Group(Full(), 4, (64, 32)),))
    with PagedCache(layout, "model", device_size="960B", ram="1MiB", disk="off") as cache:
        keys = cache.tensor(0, 0, torch.float32, (4, 2, 2))
        assert (keys.shape, cache.tensor(0, 1, torch.float16).shape) == ((10, 4, 2, 2), (10, 16))
        with cache.open() as ours:
            ours.resize(8)
            keys[ours.table().tolist()] = 7.0
            ours.advance(8)
            ours.commit(TOKENS[:8])
        with cache.open() as rival:
            rival.resize(40)
            keys.zero_()
        with cache.open(torch.tensor(TOKENS)) as ours:
            assert (ours.history, keys[ours.table().tolist()].unique().tolist()) == (8, [7.0])
    with pytest.raises(RuntimeError, match="closed"):
        cache.open()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device_size": "lots"}, "device_size: 'lots' is not a size"),
        ({"device_size": 8}, "device_size: 8 needs a unit"),
        ({"device_size": "100B"}, "does not hold one page of each group. Example: 1KiB"),
        ({"device_size": "900TiB"}, "device_size: 900 TiB is more than the .* that cpu has free"),
        ({"save": "never"}, "save: 'never'"),
        ({"chunk_tokens": 6}, "chunk_tokens: 6"),
        ({"rams": 0}, "The nearest is ram"),
    ],
)
def test_bad_settings_are_named(options, cause):
    with pytest.raises(SettingsError, match=cause):
        PagedCache(FULL, "model", **{"device_size": "1MiB", "disk": "off", **options})


def test_a_store_that_was_given_stays_open():
    with Store(disk="off") as store:
        PagedCache(FULL, "model", device_size="1MiB", store=store).close()
        assert store.is_open

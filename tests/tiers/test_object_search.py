"""S3 and a shared folder find records by name: what hits, and how many requests that takes."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep import Full, Group, Layout, Span, State, Store, Window
from kvkeep.tiers.objects.folder import SharedFolder
from kvkeep.tiers.objects.tier import ObjectTier
from kvkeep.tiers.sealed.key import write_key
from tests.support.engine import FULL, HYBRID, Engine, sequence
from tests.support.object_pools import FolderPool, open_store

pytestmark = pytest.mark.slow

LAYOUTS = {
    "full": FULL,
    "hybrid": HYBRID,
    "window": Layout((Group(Window(10), 4, (48,)),)),
    "long window": Layout((Group(Window(70, sinks=5), 4, (48,)), Group(Full(), 4, (16,)))),
    "state": Layout((Group(State(), 8, (200,)),)),
}


@pytest.fixture
def rounds(monkeypatch):
    """How many requests each round has had."""
    sizes, ask = [], ObjectTier._ask

    def counting(tier, names):
        sizes.extend([len(names)] * bool(names))
        return ask(tier, names)

    monkeypatch.setattr(ObjectTier, "_ask", counting)
    monkeypatch.delattr(SharedFolder, "list")
    return sizes


def save(pool, engine, tokens, **options):
    with open_store(pool.url, **options) as store:
        engine.save(store, tokens)


def fetch(pool, engine, tokens, **options):
    with open_store(pool.url, **options) as store:
        return engine.fetch(store, tokens)


def save_needed(store, engine, tokens):
    """As an engine does that keeps no more of a window than it needs."""
    request = engine.compute(tokens)
    spans = [span.within(run) for span in request.spans for run in engine.layout.groups[span.group].needed(len(tokens))]
    store.save(request.keys, spans, fence=engine.device.fence(), lease=request.lease)
    assert store.flush()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_turn_of_a_chat_finds_the_last_on_another_host(object_pool, layout):
    engine, chat = Engine(LAYOUTS[layout]), sequence(240)
    with open_store(object_pool.url, chunk_tokens=32) as writer, open_store(object_pool.url, chunk_tokens=32) as reader:
        for turn, following in ((8, 50), (56, 57), (64, 70), (104, 239)):
            save_needed(writer, engine, chat[:turn])
            assert engine.fetch(reader, chat[:following]) == turn
        assert not reader.stats().faults


@settings(max_examples=40)
@given(st.sampled_from(list(LAYOUTS)), st.integers(1, 40), st.integers(1, 400), st.sampled_from([8, 32, 128]))
def test_a_turn_of_any_length_is_found_by_any_longer_prompt(tmp_path_factory, layout, pages, more, chunk_tokens):
    pool, engine = FolderPool(tmp_path_factory.mktemp("pool")), Engine(LAYOUTS[layout])
    chat = sequence(8 * pages + more)
    with open_store(pool.url, chunk_tokens=chunk_tokens) as store:
        save_needed(store, engine, chat[: 8 * pages])
    assert fetch(pool, engine, chat, chunk_tokens=chunk_tokens) == 8 * pages


@pytest.mark.parametrize("is_sealed", [False, True])
@pytest.mark.parametrize("length", [64, 72])
def test_the_same_prompt_hits_within_the_record_that_ends_it(folder, tmp_path, length, is_sealed):
    engine, options = Engine(FULL), {"key_file": tmp_path / "key"} if is_sealed else {}
    write_key(tmp_path / "key")
    save(folder, engine, sequence(length), **options)
    assert fetch(folder, engine, sequence(length), **options) == length - 4


def test_chats_with_one_system_prompt_each_find_their_own_tail(folder):
    engine = Engine(FULL)
    chats = [sequence(20) + sequence(length, seed=length) for length in (4, 8, 12, 40)]
    for chat in chats:
        save(folder, engine, chat, chunk_tokens=64)
    assert [fetch(folder, engine, [*chat, 1, 2], chunk_tokens=64) for chat in chats] == list(map(len, chats))


def test_a_branch_hits_to_the_end_of_a_chunk_and_a_hole_ends_a_hit(folder):
    engine, tokens = Engine(FULL), sequence(81)
    save(folder, engine, tokens[:32])
    before = set(folder.paths())
    save(folder, engine, tokens[:48])
    (third,) = set(folder.paths()) - before
    save(folder, engine, tokens)
    assert fetch(folder, engine, tokens[:60] + sequence(9, seed=1)) == 48
    folder.set(third, None)
    assert fetch(folder, engine, tokens) == 32


def test_a_branch_resumes_from_an_earlier_snapshot(folder):
    engine, chat = Engine(HYBRID, 1024), sequence(2000)
    for turn in (200, 1024, 1600):
        save(folder, engine, chat[:turn], chunk_tokens=128)
    hits = [fetch(folder, engine, chat[:fork] + sequence(50, 1), chunk_tokens=128) for fork in (900, 1590, 1700)]
    assert hits == [200, 1024, 1600]


def test_the_pool_adds_to_what_ram_has(folder):
    engine, chat = Engine(HYBRID), sequence(100)
    save(folder, engine, chat[:88])
    with open_store(folder.url, ram="1MiB") as store:
        engine.save(store, chat[:24])
        assert engine.fetch(store, chat) == 88


def test_a_growing_reply_leaves_only_the_tails_that_a_next_turn_may_need(object_pool):
    engine, chat = Engine(FULL), sequence(64)
    with open_store(object_pool.url, chunk_tokens=64) as store:
        for length in range(12, 49, 4):
            engine.save(store, chat[:length])
    assert len(object_pool.paths()) == 2
    assert fetch(object_pool, engine, chat, chunk_tokens=64) == 48
    assert fetch(object_pool, engine, chat[:12] + sequence(9, seed=1), chunk_tokens=64) == 12


def test_more_of_a_window_replaces_less_but_not_the_reverse(folder):
    engine, tokens = Engine(LAYOUTS["window"]), sequence(32)
    sizes = []
    for first in (5, 2, 6):
        with open_store(folder.url, chunk_tokens=32) as store:
            request = engine.compute(tokens)
            spans = [Span(0, first, request.spans[0].pages[first:])]
            store.save(request.keys, spans, fence=engine.device.fence(), lease=request.lease)
            store.flush()
            sizes.append(store.stats().saved_bytes["pool"] // 48)
    assert (sizes, len(folder.paths())) == ([3, 6, 0], 1)


@pytest.mark.parametrize(("saved", "asked"), [(8, 64), (64, 8), (24, 32), (32, 24)])
def test_engines_with_other_chunks_at_worst_miss_and_end_up_sharing(folder, saved, asked):
    engine, tokens = Engine(HYBRID), sequence(201)
    save(folder, engine, tokens, chunk_tokens=saved)
    with open_store(folder.url, chunk_tokens=asked) as store:
        engine.fetch(store, tokens)  # It checks the bytes.
        engine.save(store, tokens)
        assert not store.stats().faults
    assert [fetch(folder, engine, tokens, chunk_tokens=size) for size in (saved, asked)] == [200, 200]


def test_an_engine_with_other_pages_misses(folder):
    save(folder, Engine(FULL), sequence(65))
    assert fetch(folder, Engine(Layout((Group(Full(), 8, (64, 64, 32)),))), sequence(65)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("retention", [Full(), Window(1024), State()])
def test_a_lookup_of_32000_tokens_takes_three_rounds_at_most_and_a_miss_few_requests(folder, rounds, retention):
    layout = Layout((Group(Full(), 16, (8,)), Group(retention, 16, (8,))))
    engine, keys = Engine(layout, 2000), Engine(layout, 1).keys(sequence(32_000))
    with open_store(folder.url, chunk_tokens=256) as store:
        assert store.lookup(keys) == 0
        assert len(rounds) <= 3
        assert sum(rounds) <= 160
        request = engine.allocate(
            sequence(32_000)[:31_008], [(0, range(1938)), (1, layout.groups[1].needed(31_008)[0])]
        )
        store.save(request.keys, request.spans, fence=engine.device.fence(), lease=request.lease)
        store.flush()
    with open_store(folder.url, chunk_tokens=256) as store:
        rounds.clear()
        assert store.lookup(keys) == 31_008
        assert len(rounds) <= 3
        assert sum(rounds) <= 2 * (125 + 16)


@pytest.mark.slow
def test_a_record_costs_one_write_and_one_question_and_nothing_is_listed(s3):
    engine, tokens = Engine(FULL), sequence(161)
    with open_store(s3.url) as store:
        s3.requests.clear()
        engine.save(store, tokens)
        assert Counter(method for method, _ in s3.requests) == {"HEAD": 10, "PUT": 10}
        s3.requests.clear()
        engine.save(store, tokens)
        assert Counter(method for method, _ in s3.requests) == {"HEAD": 2}
    with open_store(s3.url) as store:
        s3.requests.clear()
        assert engine.fetch(store, tokens) == 160
    assert s3.count("GET") == 10
    assert 10 <= s3.count("HEAD") <= 12  # Two may come from marking the hit as used.
    assert not [target for _, target in s3.requests if "?" in target]


def test_a_save_notices_that_what_it_wrote_has_gone(object_pool):
    engine, tokens = Engine(FULL), sequence(81)
    with Store(ram="1MiB", disk="off", pool=object_pool.url, chunk_tokens=16, timeout=30) as store:
        engine.save(store, tokens)
        for path in object_pool.paths():
            object_pool.set(path, None)
        engine.save(store, tokens)
    assert fetch(object_pool, engine, tokens) == 80

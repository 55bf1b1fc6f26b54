import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep import OutOfPagesError, RequestTooLargeError, Scheduler, SettingsError
from tests.support.engine import FULL, HYBRID, sequence
from tests.support.paged import COMPRESSED, RECURRENT, WINDOWED, CheckingEngine, answer, next_token


def spans(step):
    return [(work.start, work.stop) for work in step]


def test_a_long_prompt_is_prefilled_in_chunks_beside_the_decodes():
    with CheckingEngine(FULL) as engine:
        scheduler = Scheduler(engine.cache, max_step_tokens=8)
        scheduler.add(sequence(3), 4)
        scheduler.add(sequence(17, 1), 2)
        expected = [[(0, 3), (0, 5)], [(3, 4), (5, 12)], [(4, 5), (12, 17)], [(5, 6), (17, 18)]]
        assert list(map(spans, engine.drain(scheduler))) == expected


@pytest.mark.parametrize(("layout", "tail"), [(FULL, 0), (HYBRID, 2)])
def test_requests_that_arrive_together_compute_their_common_prefix_once(layout, tail):
    with CheckingEngine(layout) as engine:
        scheduler = Scheduler(engine.cache)
        requests = [scheduler.add(sequence(34) + sequence(3, seed), 1) for seed in (1, 2, 3)]
        engine.drain(scheduler)
        assert [request.cached_tokens for request in requests] == [0, 34 - tail, 34 - tail]
        assert engine.computed == 37 + 2 * (3 + tail)


def test_the_next_turn_continues_from_the_last_page_of_the_reply():
    with CheckingEngine(HYBRID) as engine:
        scheduler = Scheduler(engine.cache)
        first = scheduler.add(sequence(13), 21)
        engine.drain(scheduler)
        turns = [scheduler.add(sequence(13) + first.output + [5], 1), scheduler.add(sequence(13), 1)]
        engine.drain(scheduler)
        assert [turn.cached_tokens for turn in turns] == [32, 8]


MIXES = {
    "shape": st.sampled_from([(FULL, 15), (WINDOWED, 5), (COMPRESSED, 14), (HYBRID, 14), (RECURRENT, 2)]),
    "schedule": st.sampled_from(["max_utilization", "no_evict"]),
    "ram": st.sampled_from([0, "8KiB", "4MiB"]),
    "step": st.sampled_from([3, 16, 512]),
    "asks": st.lists(st.tuples(st.integers(1, 30), st.integers(0, 2), st.integers(1, 30)), min_size=3, max_size=6),
}


def serve_any_mix(shape, schedule, ram, step, asks):
    with CheckingEngine(*shape, ram=ram) as engine:
        scheduler = Scheduler(engine.cache, max_batch_size=4, max_step_tokens=step, schedule=schedule)
        requests = [scheduler.add(sequence(length, seed), new) for length, seed, new in asks]
        steps = engine.drain(scheduler)
        assert [request.output for request in requests] == [answer(sequence(n, seed), new) for n, seed, new in asks]
        leaders = [requests.index(step[0].request) for step in steps]
        assert leaders == sorted(leaders)
        assert schedule == "max_utilization" or scheduler.suspended == scheduler.recomputed == 0


@pytest.mark.parametrize("examples", [12, pytest.param(100, marks=pytest.mark.slow)])
def test_every_request_gets_its_answer_and_the_oldest_never_waits(examples):
    settings(max_examples=examples)(given(**MIXES)(lambda **mix: serve_any_mix(**mix)))()


def test_a_large_request_is_not_starved_by_a_stream_of_small_ones():
    with CheckingEngine(FULL, 16) as engine:
        scheduler = Scheduler(engine.cache)
        scheduler.add(sequence(4), 6)
        large = scheduler.add(sequence(62, 1), 2)
        for seed in range(2, 10):
            scheduler.add(sequence(4, seed), 6)
            for work in scheduler.step():
                engine.launch(work.sequence, work.request.tokens, work.start, work.stop)
                scheduler.complete(work, next_token(work.request.tokens) if work.samples else None)
        assert large.output == answer(sequence(62, 1), 2)


@pytest.mark.parametrize("layout", [FULL, WINDOWED, COMPRESSED, HYBRID])
def test_a_request_that_can_never_fit_is_refused_with_a_size_in_which_it_does(layout):
    with CheckingEngine(layout, 4) as engine:
        scheduler, slab = Scheduler(engine.cache), engine.cache.allocator.geometry.slab_bytes
        with pytest.raises(RequestTooLargeError, match=r"70 tokens needs .* raise device_size to \d+KiB") as refusal:
            scheduler.add(sequence(60), 10)
        assert not len(scheduler)
    with CheckingEngine(layout, refusal.value.needed // slab) as engine:
        scheduler = Scheduler(engine.cache)
        requests = [scheduler.add(sequence(60), 10) for _ in range(2)]
        engine.drain(scheduler)
        assert [request.output for request in requests] == [answer(sequence(60), 10)] * 2


def test_requests_can_be_cancelled_while_waiting_running_suspended_or_in_flight():
    with CheckingEngine(FULL, 6, ram="1MiB") as engine:
        scheduler = Scheduler(engine.cache, max_batch_size=3)
        requests = [scheduler.add(sequence(8, seed), 12) for seed in range(5)]
        for _ in range(2):
            step = scheduler.step()
            for work in step:
                engine.launch(work.sequence, work.request.tokens, work.start, work.stop)
            if scheduler.suspended:
                for request in requests[1:4]:
                    scheduler.finish(request)
            for work in step:
                scheduler.complete(work, next_token(work.request.tokens))
        engine.drain(scheduler)
        assert [len(request.output) for request in requests] == [12, 1, 1, 0, 12]
        assert engine.cache.allocator.used == [0]


def test_misuse_is_named():
    with CheckingEngine(FULL, 4) as engine:
        for options in ({"max_batch_size": 0}, {"max_step_tokens": 1.5}, {"max_resident": True}, {"schedule": "x"}):
            with pytest.raises(SettingsError, match=next(iter(options))):
                Scheduler(engine.cache, **options)
        scheduler = Scheduler(engine.cache)
        with pytest.raises(ValueError, match="at least one token"):
            scheduler.add([], 1)
        scheduler.add([1, 2], 2)
        with engine.cache.open() as outsider:
            outsider.resize(16)
            with pytest.raises(OutOfPagesError, match="does not manage"):
                scheduler.step()
        (work,) = scheduler.step()
        with pytest.raises(ValueError, match="give a token"):
            scheduler.complete(work)
        scheduler.complete(work, 3)
        with pytest.raises(ValueError, match="completed already"):
            scheduler.complete(work, 3)

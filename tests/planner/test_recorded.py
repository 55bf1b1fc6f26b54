"""A plan from a recorded trace agrees with a live store of the planned size, whatever the size that recorded it."""

import json
import random

import pytest

import kvkeep
from kvkeep import Full, Group, Layout, Lease, Span, State, Store, Window
from kvkeep.devices.simulated import SimulatedDevice
from kvkeep.planner import Trace, TraceError, replay
from tests.support.commands import command

pytestmark = pytest.mark.slow

ATTENTION = Group(Full(), 16, (4096,))
LAYOUTS = {
    "full": Layout([ATTENTION]),
    "window": Layout([Group(Window(48), 16, (4096,))]),
    "hybrid": Layout([ATTENTION, Group(Window(48, sinks=4), 16, (4096,)), Group(State(), 16, (16384,))]),
    "recurrent": Layout([Group(State(), 16, (32768,))]),
}


def chats(count, seed=0):
    """Prompts with their replies, all shorter than a chunk. A next turn repeats both."""
    draw = random.Random(seed)

    def words(least, most):
        return draw.choices(range(3, 250), k=draw.randint(least, most))

    systems, histories = [words(20, 70) for _ in range(3)], []
    for _ in range(count):
        goes_on = histories and draw.random() < 0.7
        prompt = (histories.pop(draw.randrange(len(histories))) if goes_on else draw.choice(systems)) + words(1, 30)
        yield prompt, (reply := words(10, 60))
        histories += [prompt + reply] * (len(prompt) < 300) * draw.choice([1, 1, 2])


def serve(layout, at_once=1, hinted=False, **settings):
    """The hit rate of a store, as its counters have it."""
    device, traffic = SimulatedDevice(layout, 64), list(chats(120))

    def copy(call, keys, spans):
        spans = [Span(group, run.start, run) for group, run in spans if run]
        assert store.wait(call(keys, spans, fence=device.fence(), lease=Lease()))

    with Store(disk="off", timeout=60, **settings) as store:
        for start in range(0, len(traffic), at_once):
            running = []
            for prompt, reply in traffic[start : start + at_once]:
                keys = kvkeep.Keys(layout, "model", prompt, hints={"save": not (hinted and len(prompt) % 2)})
                if hit := store.lookup(keys):
                    copy(store.load, keys, [(at, run) for at, g in enumerate(layout.groups) for run in g.needed(hit)])
                running.append((keys, reply, hit))
            for keys, reply, hit in running:
                repeat = (len(keys) - 1) // 16
                keys.extend(reply)
                spans, end = [], len(keys) // 16
                for at, group in enumerate(layout.groups):
                    if group.retention == State():
                        spans += [(at, range(page - 1, page)) for page in {repeat, end} if page * 16 > hit]
                    else:
                        *sinks, recent = group.needed(hit) or [range(0)]
                        spans += [(at, run) for run in (*sinks, range(recent.start, end))]
                copy(store.save, keys, spans)
            store.flush()
        return store.stats().hit_tokens.total() / store.stats().lookup_tokens


@pytest.fixture
def plan(monkeypatch, capsys, tmp_path):
    def rates(*arguments):
        status, out, err = command(monkeypatch, capsys)("plan", str(tmp_path / "trace"), "--json", *arguments)
        assert status == 0, err
        return [result["hit_rate"] for result in json.loads(out)["results"]]

    return rates


@pytest.mark.parametrize(
    ("layout", "policy", "traffic"),
    [
        ("full", "adaptive", {}),
        ("full", "lru", {"at_once": 12}),
        ("full", "arc", {"hinted": True, "chunk_tokens": 64}),
        ("window", "lru", {"chunk_tokens": 32}),
        ("hybrid", "adaptive", {"chunk_tokens": 64}),
        ("recurrent", "lru", {}),
    ],
)
def test_the_plan_agrees_with_a_roomy_store_and_a_tight_one(plan, tmp_path, layout, policy, traffic):
    roomy = serve(LAYOUTS[layout], ram="64MiB", policy=policy, trace=tmp_path / "trace", **traffic)
    tight = serve(LAYOUTS[layout], ram="768KiB", policy=policy, **traffic)
    *planned, best_tight, best_roomy = plan("--sizes", "768KiB,64MiB", "--policy", f"{policy},optimal")
    assert roomy - 0.05 > tight > 0.05
    assert planned == pytest.approx([tight, roomy], abs=0.02)
    assert best_tight >= planned[0]
    assert best_roomy >= planned[1]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_it_agrees_with_attach_over_turns_that_repeat_the_replies(plan, tmp_path, family):
    import torch

    from tests.support.models import generate, text, tiny

    model, histories, reused, tokens = tiny(family), [text(50, seed % 2) for seed in range(3)], 0, 0
    with kvkeep.attach(model, ram="16MiB", disk="off", timeout=60, trace=tmp_path / "trace") as kept:
        for turn in range(7):
            histories.append(generate(model, torch.cat([histories.pop(0), text(9, 9 + turn)], 1), new=24).sequences)
            reused, tokens = reused + kept.last.cached_tokens, tokens + kept.last.prompt_tokens
    model.config.save_pretrained(tmp_path)
    assert reused / tokens > 0.4
    for options in ([], ["--model", str(tmp_path), "--dtype", "float32"]):
        assert plan("--sizes", "16MiB", "--policy", "lru", *options) == pytest.approx([reused / tokens], abs=0.02)


@pytest.mark.slow
def test_what_an_engine_found_on_its_device_is_a_hit_at_any_size(plan, tmp_path):
    from tests.support.models import tiny

    with kvkeep.Engine(tiny(), device_size="4MiB", ram="16MiB", disk="off", trace=tmp_path / "trace") as engine:
        prompts = [prompt for prompt, _ in chats(24)]
        live = sum(done.cached_tokens for done in engine.generate(prompts, 2)) / sum(map(len, prompts))
    assert live > 0.3
    assert plan("--blocks", "1,10000", "--policy", "lru") == pytest.approx([live, live], abs=0.02)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda line: line.pop("store"), "a trace of its own"),
        (lambda line: line.update(block_tokens=32), "a trace of its own"),
        (lambda line: line["store"].update(held=-1), "store.held: .*greater than"),
        (lambda line: line["store"].update(chunk_tokens=24), "do not fit"),
        (lambda line: line["store"]["groups"][0].update(page_tokens=8), "do not fit"),
    ],
)
def test_a_line_that_does_not_fit_is_named(tmp_path, change, cause):
    with Store(ram=0, disk="off", trace=tmp_path / "trace") as store:
        store.lookup(kvkeep.Keys(LAYOUTS["full"], "model", range(40)))
    line = json.loads(first := (tmp_path / "trace").read_text())
    change(line)
    (tmp_path / "trace").write_text(first + json.dumps(line))
    with pytest.raises(TraceError, match=f"line 2: .*{cause}"), Trace(tmp_path / "trace") as trace:
        replay(trace, [10])

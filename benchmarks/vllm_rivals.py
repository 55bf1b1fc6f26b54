"""kvkeep beside one rival, on the real vLLM.

python benchmarks/vllm_rivals.py vLLM       its own offloading, in the newest vLLM's environment
python benchmarks/vllm_rivals.py LMCache    in `.venv-rivals`, which has vLLM 0.33

All engines stay up, and take their turns in a rotating order, so that they share the machine's noise.
"""

import contextlib
import json
import statistics
import sys
import time
from collections import defaultdict

import vllm_common  # noqa: F401 (it finds the CPU kernels, and switches telemetry off)
from common import RESULTS, scratch_folder, spread, tokens
from rivals import engine
from rivals.systems import RAM, System

TIERS = {"vLLM": ["disk"], "LMCache": ["disk", "valkey"]}

HIT_BLOCKS, NEW, ROUNDS = 16, 16, 15
HIT_TOKENS, HIT_BYTES = HIT_BLOCKS * engine.BLOCK_TOKENS, HIT_BLOCKS * engine.BLOCK_BYTES
PROMPT = tokens(HIT_TOKENS + NEW, 0)[0].tolist()

CHATS, TURNS, OPENING, QUESTION, ANSWER = 10, 4, 272, 124, 4


def rotated(items, by):
    return items[by % len(items) :] + items[: by % len(items)]


def prefill(system):
    """Returns the answer after a hit in vLLM's own cache, which every load must reproduce."""
    system.call(engine.ask, PROMPT)
    system.call(engine.settle)
    time.sleep(1)  # LMCache's server writes to its lower tier unseen.
    return system.call(engine.ask, PROMPT)


def time_hit(system, expected, from_ram):
    system.call(engine.forget, ram=not from_ram)
    before = system.bytes_read()
    reply = system.call(engine.ask, PROMPT)
    system.call(engine.settle)
    assert round((system.bytes_read() - before) / HIT_BYTES) == (0 if from_ram else 1), f"{system.name}: another tier"
    assert reply[1:] == expected[1:], (system.name, reply, expected)
    return reply.seconds_to_kv * 1000


def time_hits(systems, expected, from_ram):
    """Milliseconds by tier and system. The first round is not counted."""
    times = defaultdict(dict)
    for round_ in range(ROUNDS + 1):
        for system in rotated(systems, round_):
            took = time_hit(system, expected[system], from_ram)
            if round_:
                times["ram" if from_ram else system.tier].setdefault(system.name, []).append(took)
    return times


def time_turn(system, turn, histories, totals):
    """Every chat takes one turn, so that each has left RAM by its next."""
    for chat, history in enumerate(histories):
        history += tokens(QUESTION if turn else OPENING, 1 + turn * CHATS + chat)[0].tolist()
    seconds, replies = system.call(engine.converse, histories, ANSWER)
    system.call(engine.settle)
    totals["seconds"] += seconds
    for history, reply in zip(histories, replies, strict=True):
        totals["prompt_tokens"] += len(history)
        totals["cached_tokens"] += reply.cached_tokens
        totals["seconds_to_kv"] += reply.seconds_to_kv
        history += reply.token_ids


def time_chats(systems):
    histories = {system: [[] for _ in range(CHATS)] for system in systems}
    totals = {system.name: defaultdict(int) for system in systems}
    for turn in range(TURNS):
        for system in rotated(systems, turn):
            time_turn(system, turn, histories[system], totals[system.name])
    return totals


def report(hits, chats):
    print(f"Hit to KV in place, {HIT_TOKENS} tokens ({HIT_BYTES / 1e6:.0f} MB): median (least-most) of {ROUNDS} rounds")
    for tier, times in hits.items():
        for name, took in sorted(times.items()):
            ratio = statistics.median(theirs / ours for theirs, ours in zip(took, times["kvkeep"], strict=True))
            print(f"  {tier:7} {name:8} {spread(took, 1)} ms, {ratio:.2f} times kvkeep's")
    print(f"{CHATS} chats of {TURNS} turns, with {RAM >> 20} MiB of RAM and a disk")
    for name, total in chats.items():
        rate = total["cached_tokens"] / total["prompt_tokens"]
        print(
            f"  {name:8} {total['seconds']:.1f} s, {total['seconds_to_kv']:.2f} s of it waiting for KV; {rate:.1%} hit"
        )


def main(rival):
    with scratch_folder() as folder, contextlib.ExitStack() as stack:
        systems = [System(name, tier, folder, stack) for tier in TIERS[rival] for name in ("kvkeep", rival)]
        with_disk = [system for system in systems if system.tier == "disk"]
        expected = {system: prefill(system) for system in systems}
        hits = time_hits(with_disk, expected, from_ram=True) | time_hits(systems, expected, from_ram=False)
        chats = time_chats(with_disk)
    report(hits, chats)
    results = {"hit_tokens": HIT_TOKENS, "hit_bytes": HIT_BYTES, "hit_ms": hits, "chats": chats}
    (RESULTS / f"{rival}.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])

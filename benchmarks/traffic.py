"""Generated traffic of several shapes, to try policies on more than the public traces. A request is its blocks' ids."""

import itertools
import random


def _in_time_order(timed, count):
    return [chain for _, chain in sorted(timed, key=lambda pair: pair[0])][:count]


def chat(count, seed=0):
    """Conversations behind a few system prompts. Most end at once, and one that has gone on is likely to go further."""
    rng, ids, timed, start = random.Random(seed), itertools.count(seed << 32), [], 0.0
    systems = [list(itertools.islice(ids, rng.randint(1, 4))) for _ in range(3)]
    while len(timed) < 2 * count:
        start += rng.expovariate(1)
        chain, when, stays = rng.choice(systems), start, rng.choice([0.1, 0.1, 0.3, 0.9])
        for turn in itertools.count():
            chain = [*chain, *itertools.islice(ids, int(rng.lognormvariate(0.5 if turn else 2, 0.8)) + 1)]
            timed.append((when, chain))
            when += rng.lognormvariate(4.5, 0.8)
            if rng.random() > stays:
                break
    return _in_time_order(timed, count)


def agents(count, seed=0):
    """Long sessions that return quickly, now and then pause, and sometimes rewrite the end of their context."""
    rng, ids, timed, start = random.Random(seed), itertools.count(seed << 32), [], 0.0
    while len(timed) < 2 * count:
        start += rng.expovariate(1 / 8)
        chain, when = list(itertools.islice(ids, rng.randint(10, 40))), start
        for _ in range(rng.randint(2, 40)):
            kept = len(chain) - (rng.randint(1, 8) if rng.random() < 0.15 else 0)
            chain = [*chain[:kept], *itertools.islice(ids, rng.randint(0, 4))]
            timed.append((when, chain))
            when += rng.lognormvariate(2.5, 0.5) if rng.random() < 0.9 else rng.lognormvariate(5, 1)
    return _in_time_order(timed, count)


def documents(count, seed=0):
    """Questions on documents whose popularity follows Zipf's law."""
    rng, ids = random.Random(seed), itertools.count(seed << 32)
    texts = [list(itertools.islice(ids, rng.randint(2, 30))) for _ in range(2000)]
    chosen = rng.choices(texts, [1 / rank for rank in range(1, len(texts) + 1)], k=count)
    return [[*text, *itertools.islice(ids, rng.randint(0, 2))] for text in chosen]


def loop(count, seed=0):
    """The same 300 prompts over and over, as in an evaluation."""
    return [[(seed << 32) + request % 300 * 10 + at for at in range(10)] for request in range(count)]


def recent(count, seed=0):
    """Half of all prompts repeat a recent one, whatever its past. No policy can expect to beat LRU here."""
    rng, ids, stack, requests = random.Random(seed), itertools.count(seed << 32), [], []
    for _ in range(count):
        depth = int(rng.expovariate(1 / 100))
        is_repeat = rng.random() < 0.5 and depth < len(stack)
        stack.append(stack.pop(-1 - depth) if is_repeat else list(itertools.islice(ids, rng.randint(1, 20))))
        requests.append(stack[-1])
    return requests


def shifting(count, seed=0):
    """Four kinds of traffic, one after the other."""
    shapes = (documents, agents, recent, chat)
    return [chain for at, shape in enumerate(shapes) for chain in shape(count // 4, 4 * seed + at)]


SHAPES = {shape.__name__: shape for shape in (chat, agents, documents, loop, recent, shifting)}

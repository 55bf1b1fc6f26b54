"""What kvkeep costs when nothing is reused: every prompt is new, and the time includes waiting for its saves.

The forward pass varies by more than kvkeep adds, so the time outside it is also given apart.
"""

import time

from common import NEW, PREFIX, generate, load_model, scratch_folder, spread, tokens

import kvkeep

ROUNDS = 8


def call(model, ids):
    """The seconds of a call, and those outside the decoder's forward pass."""
    marks = []

    def mark(*_):
        marks.append(time.perf_counter())

    with model.model.register_forward_pre_hook(mark), model.model.register_forward_hook(mark):
        seconds = generate(model, ids)
    return seconds, seconds - sum(marks[1::2]) + sum(marks[::2])


def with_kvkeep(model, ids, folder):
    with kvkeep.attach(model, disk=folder, ram="1GiB") as kept:
        seconds, outside = call(model, ids)
        start = time.perf_counter()
        kept.flush()
        saving = time.perf_counter() - start
        assert (kept.last.cached_tokens, kept.last.reason) == (0, None)
        assert kept.stats().saved_bytes["disk"] == kept.stats().saved_bytes["ram"] > 0
    return seconds + saving, outside, saving


def main():
    model = load_model()
    generate(model, tokens(PREFIX + NEW, 0))  # Warms up torch and the allocator.
    plain_rounds, kept_rounds = [], []
    with scratch_folder() as folder:
        for round_ in range(ROUNDS):
            ids = tokens(PREFIX + NEW, 1 + round_)
            for attached in (round_ % 2, not round_ % 2):
                if attached:
                    kept_rounds.append(with_kvkeep(model, ids, folder))
                else:
                    plain_rounds.append(call(model, ids))
    plain, plain_outside = zip(*plain_rounds, strict=True)
    kept, kept_outside, saving = zip(*kept_rounds, strict=True)
    ratios = [ours / theirs for ours, theirs in zip(kept, plain, strict=True)]
    print(f"A new {PREFIX + NEW}-token prompt, to its first token and saved: median (least-most) of {ROUNDS} rounds")
    print(f"  without kvkeep {spread(plain, 2)} s")
    print(f"  with kvkeep    {spread(kept, 2)} s, {spread(ratios)} times as long")
    print(f"  outside the forward pass: {spread(plain_outside)} s without, {spread(kept_outside)} s with")
    print(f"  then waiting for the saves: {spread(saving)} s")


if __name__ == "__main__":
    main()

"""What kvkeep costs when nothing is reused: every prompt is new, and the time includes waiting for its saves."""

import time

from common import NEW, PREFIX, generate, load_model, scratch_folder, spread, tokens

import kvkeep

ROUNDS = 8


def with_kvkeep(model, ids, folder):
    with kvkeep.attach(model, disk=folder, ram="1GiB") as kept:
        start = time.perf_counter()
        generate(model, ids)
        kept.flush()
        seconds = time.perf_counter() - start
        assert (kept.last.cached_tokens, kept.last.reason) == (0, None)
        assert kept.stats().saved_bytes["disk"] == kept.stats().saved_bytes["ram"] > 0
    return seconds


def main():
    model = load_model()
    generate(model, tokens(PREFIX + NEW, 0))  # Warms up torch and the allocator.
    plain, kept = [], []
    with scratch_folder() as folder:
        for round_ in range(ROUNDS):
            ids = tokens(PREFIX + NEW, 1 + round_)
            for attached in (round_ % 2, not round_ % 2):
                if attached:
                    kept.append(with_kvkeep(model, ids, folder))
                else:
                    plain.append(generate(model, ids))
    ratios = [ours / theirs for ours, theirs in zip(kept, plain, strict=True)]
    print(f"A new {PREFIX + NEW}-token prompt, to its first token and saved: median (least-most) of {ROUNDS} rounds")
    print(f"  without kvkeep {spread(plain, 2)} s")
    print(f"  with kvkeep    {spread(kept, 2)} s, {spread(ratios)} times as long")


if __name__ == "__main__":
    main()

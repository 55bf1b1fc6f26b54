"""Time to first token on a hit, beside the floor: the same call with the KV already in a DynamicCache.

Each round asks a new question, and runs the three cases in a rotating order, so that they share the machine's noise.
"""

import copy
import inspect
import os
from pathlib import Path

import torch
from common import NEW, PREFIX, generate, load_model, scratch_folder, spread, tokens
from transformers import DynamicCache

import kvkeep

ROUNDS = 45


def drop_page_cache(folder):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def twin(model):
    """Another model object on the same weights, so that each case has its own attachment."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def main():
    model = load_model()
    prefix = tokens(PREFIX, 0)
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    filled = DynamicCache(config=model.config)
    with torch.no_grad():
        model(prefix, logits_to_keep=1, **{cache_name: filled})

    ram_model, disk_model = twin(model), twin(model)
    with scratch_folder() as folder, kvkeep.attach(ram_model, disk=folder, ram="1GiB") as in_ram:
        cold = generate(ram_model, torch.cat([prefix, tokens(NEW, 1)], 1))
        in_ram.flush()

        def floor(ids):
            return generate(model, ids, **{cache_name: copy.deepcopy(filled)})

        def hit(model, kept, tier, ids):
            seconds = generate(model, ids)
            kept.flush()
            assert (kept.last.cached_tokens, kept.last.tier) == (PREFIX, tier), kept.last
            return seconds

        def from_disk(ids):
            drop_page_cache(folder)
            with kvkeep.attach(disk_model, disk=folder, ram="1GiB") as kept:  # A new store, as after a restart.
                return hit(disk_model, kept, "disk", ids)

        cases = [("floor", floor), ("ram", lambda ids: hit(ram_model, in_ram, "ram", ids)), ("disk", from_disk)]
        times = {name: [] for name, _ in cases}
        for round_ in range(ROUNDS):
            ids = torch.cat([prefix, tokens(NEW, 2 + round_)], 1)
            for name, case in cases[round_ % 3 :] + cases[: round_ % 3]:
                times[name].append(case(ids))

    print(f"Time to first token, {PREFIX} + {NEW} tokens: median (least-most) of {ROUNDS} rounds")
    print(f"  cold   {cold:.3f} s, one run")
    for name, seconds in times.items():
        ratios = [ours / floor for ours, floor in zip(seconds, times["floor"], strict=True)]
        print(f"  {name:6} {spread(seconds)} s, {spread(ratios, 2)} times the floor")


if __name__ == "__main__":
    main()

"""Scattered pages between JAX arrays and the store's RAM, beside a flat copy of as many bytes. It needs no torch.

Each save and load is timed from its submission until its bytes have arrived.
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from kvkeep import Full, Group, JaxDevice, Keys, Layout, Lease, Span, Store
from kvkeep.host.memory import allocate

PAGE = 16
MODELS = {
    "SmolLM2-135M, fp32": (60, (PAGE, 3, 64), jnp.float32, 256),
    "Llama-3-8B, bf16": (64, (PAGE, 8, 128), jnp.bfloat16, 96),
    "Llama-3-8B, FP8": (64, (PAGE, 8, 128), jnp.float8_e4m3fn, 192),
}
"""The arrays, one page of each, its dtype, and the pages that a job moves."""


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def flat_copies(size):
    """To the host and to the device. On the CPU JAX would copy nothing, so there both are a copy into used memory."""
    source, target = allocate(size), allocate(size)
    source[:] = target[:] = 1
    if jax.default_backend() == "cpu":
        return [lambda: timed(lambda: np.copyto(target, source))] * 2

    def get():
        fresh = jax.device_put(source).block_until_ready()  # An array remembers its host copy.
        return timed(lambda: jax.device_get(fresh))

    return get, lambda: timed(lambda: jax.device_put(source).block_until_ready())


def measure(count, page, dtype, moved, pool, rounds):
    """Seconds for each round's flat copy and kvkeep's, by direction."""
    kv = {0: [jnp.ones((pool, *page), dtype) for _ in range(count)]}
    layout = Layout([Group(Full(), PAGE, [array.nbytes // pool for array in kv[0]])])
    device = JaxDevice(layout, kv.__getitem__, kv.__setitem__)
    size = moved * layout.groups[0].page_bytes
    flat_get, flat_put = flat_copies(size)
    random = np.random.default_rng(0)
    seconds = {"save": [], "load": []}

    def save(keys, spans):
        store.save(keys, spans, fence=device.fence(), lease=Lease())
        assert store.flush()

    def load(keys, spans):
        ticket = store.load(keys, spans, fence=device.fence(), lease=Lease())
        assert store.wait(ticket)
        assert ticket.complete
        jax.block_until_ready(kv)

    with Store(ram=size * 5 // 4, disk="off") as store:
        for turn in range(-3, rounds):  # The first rounds touch the memory.
            keys = Keys(layout, str(turn), range(moved * PAGE))
            for name, flat, ours in (("save", flat_get, save), ("load", flat_put, load)):
                spans = [Span(0, 0, random.permutation(pool)[:moved])]
                pair = flat(), timed(lambda: ours(keys, spans))  # noqa: B023
                seconds[name] += [pair] * (turn >= 0)
    return size, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--pools", type=int, nargs="+", default=[2, 16], help="pool sizes, in multiples of a job")
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; median (least-most) of {options.rounds} rounds")
    for model, (count, page, dtype, moved) in MODELS.items():
        for multiple in options.pools:
            size, seconds = measure(count, page, dtype, moved, moved * multiple, options.rounds)
            for name, pairs in seconds.items():
                flat, ours = (size / statistics.median(column) / 1e9 for column in zip(*pairs, strict=True))
                shares = [limit / taken for limit, taken in pairs]
                print(
                    f"{model}: {name} {size / 1e6:.0f} MB of a {size * multiple / 1e9:.1f} GB pool at {ours:.1f} GB/s, "
                    f"flat {flat:.1f} GB/s: {statistics.median(shares):.0%} ({min(shares):.0%}-{max(shares):.0%})",
                    flush=True,
                )


if __name__ == "__main__":
    main()

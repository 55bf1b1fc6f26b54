"""A small paged-attention decoder on JAX, with random weights. It needs no torch.

Its cache is too small for its requests, so it evicts and suspends. Then a second process answers the same requests from
the disk. Each checks every logit against a run with no cache.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import kvkeep

LAYERS, HEADS, HEAD, VOCABULARY = 2, 4, 32, 256
WIDTH = HEADS * HEAD
PAGE, STEP_TOKENS, MAX_TOKENS, NEW_TOKENS = 16, 32, 256, 100
TOLERANCE = 1e-4


def make_weights():
    random = np.random.default_rng(0)

    def matrix(rows, columns):
        return jnp.asarray(random.standard_normal((rows, columns), np.float32) / rows**0.5)

    shapes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 2 * WIDTH), "down": (2 * WIDTH, WIDTH)}
    layers = [{name: matrix(*shape) for name, shape in shapes.items()} for _ in range(LAYERS)]
    tables = {"tokens": matrix(VOCABULARY, WIDTH), "positions": matrix(MAX_TOKENS, WIDTH)}
    return {**tables, "head": matrix(WIDTH, VOCABULARY), "layers": layers}


def forward(weights, tokens, positions, remember):
    """`remember(at, new)` takes the new keys or values of a layer, and returns those of all positions."""
    x = weights["tokens"][tokens] + weights["positions"][positions]
    mask = jnp.arange(MAX_TOKENS) <= positions[:, None]
    for at, layer in enumerate(weights["layers"]):
        q, k, v = (jax.nn.standardize(x) @ layer["qkv"]).reshape(-1, 3, HEADS, HEAD).swapaxes(0, 1)
        attended = jax.nn.dot_product_attention(q, remember(2 * at, k), remember(2 * at + 1, v), mask=mask)
        x += attended.reshape(-1, WIDTH) @ layer["out"]
        x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return jax.nn.standardize(x) @ weights["head"]


@jax.jit
def uncached(weights, tokens):
    return forward(weights, tokens, jnp.arange(MAX_TOKENS), lambda _, new: new)


@partial(jax.jit, donate_argnums=1)
def step(weights, kv, table, tokens, start, stop):
    """Computes positions `start` to `stop`. Returns the new arrays, and the last position's logits."""
    kv, positions = list(kv), start + jnp.arange(STEP_TOKENS)
    pages = jnp.where(positions < stop, table[positions // PAGE], len(kv[0]))  # Padding is written nowhere.

    def remember(at, new):
        kv[at] = kv[at].at[pages, positions % PAGE].set(new, mode="drop")
        return kv[at][table].reshape(MAX_TOKENS, HEADS, HEAD)

    logits = forward(weights, tokens, positions, remember)
    return kv, logits[stop - start - 1]


def padded(values, length):
    return np.pad(np.asarray(values, np.int32), (0, length - len(values)))


def serve(folder):
    weights, random = make_weights(), np.random.default_rng(1)
    document = random.integers(VOCABULARY, size=96).tolist()
    prompts = [document + random.integers(VOCABULARY, size=50).tolist() for _ in range(6)]

    page = jax.ShapeDtypeStruct((PAGE, HEADS, HEAD), jnp.float32)
    layout = kvkeep.Layout([kvkeep.Group(kvkeep.Full(), PAGE, [page.size * page.dtype.itemsize] * 2 * LAYERS)])
    device = kvkeep.JaxPages([page] * 2 * LAYERS)
    namespace = f"jax-decode, seed 0, {jax.default_backend()}"
    options = {"device_size": "1MiB", "save": "on_eviction", "ram": "64MiB", "disk": folder, "timeout": 30}
    with kvkeep.PagedCache(layout, namespace, device=device, **options) as cache:
        scheduler = kvkeep.Scheduler(cache, max_batch_size=4, max_step_tokens=STEP_TOKENS)
        requests = [scheduler.add(prompt, max_new_tokens=NEW_TOKENS) for prompt in prompts]
        seen = {id(request): [] for request in requests}
        computed = 0
        while len(scheduler):
            batch, results = scheduler.step(), []
            with cache.arrays() as kv:  # Only dispatch in here: the cache's copies wait for their turn.
                for work in batch:
                    table, tokens = padded(work.sequence.table(), MAX_TOKENS // PAGE), padded(work.tokens, STEP_TOKENS)
                    kv[0], logits = step(weights, kv[0], table, tokens, work.start, work.stop)
                    results.append(logits)
            for work, logits in zip(batch, results, strict=True):
                computed += work.stop - work.start
                if work.samples:  # A step that samples nothing may still be running when its pages are saved.
                    seen[id(work.request)].append(np.asarray(logits))
                scheduler.complete(work, int(seen[id(work.request)][-1].argmax()) if work.samples else None)
        stats = cache.store.stats()

    error = 0.0
    for prompt, request in zip(prompts, requests, strict=True):
        expected = uncached(weights, padded(prompt + request.output, MAX_TOKENS))[len(prompt) - 1 :][:NEW_TOKENS]
        error = np.maximum(error, np.abs(expected - np.stack(seen[id(request)])).max())
    print(
        f"computed {computed} tokens, reused {sum(request.cached_tokens for request in requests)}, "
        f"suspended {scheduler.suspended} requests, evicted {stats.saved_bytes['ram'] >> 10} KiB, "
        f"loaded {stats.loaded_bytes['ram'] >> 10} KiB from RAM and {stats.loaded_bytes['disk'] >> 10} KiB from disk; "
        f"logits within {error:.1e} of an uncached run"
    )
    return error < TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk", help="serve once, with this folder; by default, twice with a temporary one")
    if folder := parser.parse_args().disk:
        with jax.default_matmul_precision("highest"):
            sys.exit(0 if serve(folder) else "the logits differ")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("first process", "after a restart"):
            print(f"{name}: ", end="", flush=True)
            subprocess.run([sys.executable, __file__, "--disk", folder], check=True)


if __name__ == "__main__":
    main()

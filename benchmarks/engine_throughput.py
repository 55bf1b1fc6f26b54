"""`Engine` beside transformers' `generate_batch`, on SmolLM2-135M in fp32 with the same device memory for KV.

    python benchmarks/engine_throughput.py [fresh] [chats]

Both sides get pages of 16 tokens, batches of 8 and steps of 512 tokens, and keep their cache from turn to turn.
Both gather one layer's KV at a time into memory beyond the pages. kvkeep's RAM tier is on and its disk tier is off.
"""

import sys
import time

from common import load_model, tokens
from transformers import ContinuousBatchingConfig, GenerationConfig

import kvkeep

PAGE, BATCH, STEP = 16, 8, 512
TOKEN_BYTES = 46_080


def ours(model, device_tokens):
    options = {"max_batch_size": BATCH, "max_step_tokens": STEP, "ram": "1GiB", "disk": "off"}
    engine = kvkeep.Engine(model, device_size=device_tokens * TOKEN_BYTES, **options)
    assert engine.stats().device_bytes == device_tokens * TOKEN_BYTES

    def generate(prompts, new):
        return [done.token_ids for done in engine.generate(prompts, new, stop_token_ids=[])]

    return generate, engine.close


def theirs(model, device_tokens):
    batching = ContinuousBatchingConfig(
        page_size=PAGE, num_blocks=device_tokens // PAGE, max_batch_tokens=STEP, max_requests_per_batch=BATCH
    )

    def generate(prompts, new):
        config = GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1, pad_token_id=0)
        results = model.generate_batch(prompts, config, batching, persistent_manager=True)
        return [result.generated_tokens for result in results.values()]

    return generate, model.destroy_cached_continuous_batching_manager


def fresh(generate):
    """16 prompts of 32 to 272 tokens with nothing in common, and 32 new tokens each."""
    return generate([tokens(32 + 16 * (index * 7 % 16), index)[0].tolist() for index in range(16)], 32)


def chats(generate):
    """8 chats of 6 turns. Each opens with 400 tokens; a turn adds 12, and gets 8 back."""
    histories = [tokens(400, 100 + chat)[0].tolist() for chat in range(8)]
    for turn in range(6):
        for chat, history in enumerate(histories):
            history += tokens(12, 1000 + 100 * turn + chat)[0].tolist()
        for history, reply in zip(histories, generate(histories, 8), strict=True):
            history += reply
    return histories


WORKLOADS = {"fresh": (fresh, 4096), "chats": (chats, 8 * 520 // 4)}
"""With the tokens that the device holds: for the chats, a quarter of their final history."""


def measure(start_side, workload, device_tokens):
    """The outputs, and the seconds that each call took."""
    generate, close = start_side(load_model(), device_tokens)
    generate([tokens(64, 9999)[0].tolist()], 4)
    seconds = []

    def timed(prompts, new):
        start = time.perf_counter()
        replies = generate(prompts, new)
        seconds.append(time.perf_counter() - start)
        return replies

    outputs = workload(timed)
    close()
    return outputs, seconds


def main():
    for name in sys.argv[1:] or WORKLOADS:
        workload, device_tokens = WORKLOADS[name]
        print(f"{workload.__doc__} Device memory: {device_tokens * TOKEN_BYTES / 2**20:.0f} MiB")
        outputs, seconds = zip(*(measure(side, workload, device_tokens) for side in (ours, theirs)), strict=True)
        rows = {f"turn {turn}": pair for turn, pair in enumerate(zip(*seconds, strict=True), 1) if name == "chats"}
        for label, (kept, plain) in {**rows, "in all": map(sum, seconds)}.items():
            print(f"  {label}: kvkeep {kept:.1f} s, generate_batch {plain:.1f} s, {plain / kept:.2f} times as fast")
        same = sum(a == b for a, b in zip(*outputs, strict=True))
        print(f"  {same} of {len(outputs[0])} outputs are the same, token for token")


if __name__ == "__main__":
    main()

"""What FP8 pages cost in accuracy: SmolLM2-135M's predictions over 2,048 tokens of Python's reference manual."""

from pydoc_data.topics import topics

import torch
from common import MODEL
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvkeep

TOKENS = 2048


def predictions(model, ids, kv_dtype):
    """The log-probabilities after every token of a prompt, as the engine computes it in chunks."""
    with kvkeep.Engine(model, device_size="128MiB", kv_dtype=kv_dtype, ram=0, disk="off") as engine:
        hidden = []
        with model.model.norm.register_forward_hook(lambda _, __, output: hidden.append(output[0])):
            engine.generate([ids], 1)
    with torch.inference_mode():
        return model.lm_head(torch.cat(hidden)).float().log_softmax(-1)


def main():
    ids = AutoTokenizer.from_pretrained(MODEL)(topics["compound"][:16_000]).input_ids[: TOKENS + 1]
    exact = None
    print(f"{'model':>9} {'pages':>6} {'perplexity':>11} {'KL from fp32':>13} {'same top token':>15}")
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        for kv_dtype in ("auto", "fp8"):
            ours = predictions(model, ids[:-1], kv_dtype)
            exact = ours if exact is None else exact
            perplexity = torch.nn.functional.nll_loss(ours, torch.tensor(ids[1:])).exp()
            divergence = torch.nn.functional.kl_div(ours, exact, reduction="batchmean", log_target=True)
            same = (ours.argmax(-1) == exact.argmax(-1)).float().mean()
            print(
                f"{str(dtype)[6:]:>9} {kv_dtype:>6} {perplexity:>11.3f} {divergence:>13.5f} {same:>15.1%}", flush=True
            )


if __name__ == "__main__":
    main()

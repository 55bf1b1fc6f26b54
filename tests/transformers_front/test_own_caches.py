"""`generate` with a static cache, compiled or not, or with an empty cache of the caller's."""

import pytest
import torch
from transformers import CompileConfig, DynamicCache, StaticCache

import kvkeep
from tests.support.models import KINDS, assert_as_cold, cache_name, generate, joined, left_padded, text, tiny

pytestmark = pytest.mark.slow

PROMPT = text(70)
CACHES = {
    "static": lambda _: {"cache_implementation": "static"},
    "StaticCache": lambda model: {cache_name(model): StaticCache(model.config, max_cache_len=128)},
    "DynamicCache": lambda model: {cache_name(model): DynamicCache(config=model.config)},
    "bare DynamicCache": lambda model: {cache_name(model): DynamicCache()},
}
CASES = [(family, "static") for family in KINDS] + [("gemma3_text", kind) for kind in list(CACHES)[1:]]


@pytest.mark.parametrize(("family", "kind"), [*CASES, ("qwen3_5_text", "DynamicCache")])
def test_the_prompt_and_the_reply_are_reused(family, kind):
    model = tiny(family)
    with kvkeep.attach(model, disk="off"):
        first, again = (generate(model, PROMPT, new=14, **CACHES[kind](model)) for _ in range(2))
        turn = joined(first.sequences, text(3, 1))
        after = generate(model, turn)
    assert (first.prefilled, again.prefilled, after.prefilled) == (70, 6, 7)
    assert_as_cold(again, generate(model, PROMPT, new=14, **CACHES[kind](model)))
    assert_as_cold(after, generate(model, turn))


def test_the_callers_cache_is_filled_as_without_kvkeep():
    model = tiny()
    ours, theirs = DynamicCache(), DynamicCache()
    with kvkeep.attach(model, disk="off"):
        generate(model, PROMPT)
        assert generate(model, PROMPT, **{cache_name(model): ours}).prefilled == 6
    generate(model, PROMPT, **{cache_name(model): theirs})
    torch.testing.assert_close(*([(each.keys, each.values) for each in cache.layers] for cache in (ours, theirs)))


@pytest.mark.parametrize("beams", [1, 2])
def test_a_padded_batch_on_a_static_cache(beams):
    model, (ids, mask) = tiny("gemma3_text"), left_padded(PROMPT, text(50, 1))
    options = {"attention_mask": mask, "cache_implementation": "static", "num_beams": beams}
    with kvkeep.attach(model, disk="off"):
        generate(model, ids, **options)
        out = generate(model, ids, **options)
    assert out.prefilled <= beams * (6 + 2)
    assert_as_cold(out, generate(model, ids, **options))


@pytest.mark.slow
@pytest.mark.parametrize("by", ["generate", "forward"])
def test_compiled_steps_stay_one_graph_and_hits_add_none(by):
    def backend(graph, *_, **__):
        graphs.append(graph)
        return graph

    def run(model, ids):
        return model.generate(ids, max_new_tokens=14, return_dict_in_generate=True, output_logits=True, **options)

    model, plain, graphs = tiny(num_hidden_layers=1), tiny(num_hidden_layers=1), []
    options = {"cache_implementation": "static", "max_cache_len": 128, "do_sample": False}
    if by == "forward":
        model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    else:
        options["compile_config"] = CompileConfig(fullgraph=True, backend=backend, mode=None)
        options["compile_config"]._compile_all_devices = True
    torch.compiler.reset()
    with kvkeep.attach(model, disk="off") as kept:
        turn = joined(run(model, PROMPT).sequences, text(3, 1))
        compiled = len(graphs)
        out = run(model, turn)
    assert (kept.last.cached_tokens, compiled, len(graphs)) == (80, 1, 1)
    assert_as_cold(out, generate(plain, turn, new=14))

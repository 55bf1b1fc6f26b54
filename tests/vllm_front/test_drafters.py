"""EAGLE and MTP, whose layers have their KV in the model's blocks."""

import pytest
import torch
from vllm.config import KVTransferConfig

from kvkeep.integrations.vllm.config import transfer_config
from tests.vllm_front import dialect, drafters
from tests.vllm_front.engines import ask, assert_as_cold, configure, engine, prompt
from tests.vllm_front.environment import NEEDS_TRITON
from tests.vllm_front.planned import Layer, PlannedRig
from tests.vllm_front.rig import ATTENTION, Rig
from tests.vllm_front.test_reporting import described, publish

DRAFTERS = {"eagle": drafters.eagle, "mtp": drafters.mtp}
A = prompt(100)


def drafting(model, speculative_config):
    transfer = KVTransferConfig(**transfer_config())
    return configure(model, speculative_config=speculative_config, kv_transfer_config=transfer)


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_drafters_weights_are_in_the_namespace(tmp_path, disk, name):
    for folder, seed, computed in ("a", 1, 100), ("b", 2, 100), ("c", 1, 4):
        with Rig(drafting(*DRAFTERS[name](tmp_path / folder, seed)), runner="v2", disk=disk) as rig:
            assert rig.ask(A) == computed


def test_since_0_34_a_drafters_configuration_and_next_token_count_too(tmp_path, disk):
    config, branch = drafting(*drafters.eagle(tmp_path)), [*A[:96], 1, 2]
    with Rig(config, runner="v2", disk=disk) as rig:
        rig.ask(A)
    with Rig(config, runner="v2", disk=disk) as rig:
        assert rig.ask(branch) == (18 if NEEDS_TRITON else 2)
    config.speculative_config.draft_model_config.hf_config.rms_norm_eps = 0.5
    with Rig(config, runner="v2", disk=disk) as rig:
        assert rig.ask(A) == (100 if NEEDS_TRITON else 4)


def looking_ahead(config, monkeypatch, lookahead, runner="v2", **options):
    """A rig whose second layer's KV depends on the next tokens, as vLLM's hashes then do."""
    monkeypatch.setattr(type(config), "num_hash_lookahead_tokens", property(lambda _: lookahead), raising=False)
    cache = dialect.layer("FullAttention", **ATTENTION)
    layers = {"0.attn": Layer(cache), "1.attn": Layer(cache, lookahead=lookahead)}
    return PlannedRig(config, lambda _: layers, runner, **options)


@pytest.mark.parametrize("runner", ["v2", "async"])
@pytest.mark.parametrize("lookahead", [1, 3])
def test_a_hit_needs_the_tokens_that_the_drafter_has_seen_after_it(config, monkeypatch, disk, lookahead, runner):
    with looking_ahead(config, monkeypatch, lookahead, runner, disk=disk) as rig:
        first = rig.add(A, new=40)
        rig.settle()
    known = list(first.all_token_ids)
    for shared in (*range(95, 101), 127 + lookahead, 128 + lookahead):
        with looking_ahead(config, monkeypatch, lookahead, runner, disk=disk) as rig:
            assert rig.ask([*known[:shared], 1]) == shared + 1 - (shared - lookahead) // 16 * 16
    with looking_ahead(config, monkeypatch, lookahead, runner, disk=disk) as rig:
        assert rig.ask(known[: 96 + lookahead]) == lookahead


def test_twin_keys_that_ignore_the_next_token_are_caught(config, monkeypatch):
    monkeypatch.setattr("kvkeep.core.keys.Keys.add_media", lambda *_: None)
    with looking_ahead(config, monkeypatch, 1) as rig:
        rig.ask(A)
        rig.forget()
        with pytest.raises(AssertionError, match="wrong bytes"):
            rig.ask([*A[:96], 1])


def test_events_name_the_next_tokens_as_vllms_own_do(config, monkeypatch):
    with looking_ahead(config, monkeypatch, 2, change=publish) as rig:
        rig.ask(prompt(97), new=50, cache_salt="tenant")
        ahead = {
            medium: [tokens for event in rig.events if event.medium == medium for tokens in event.lookahead_token_ids]
            for medium in ("CPU", "GPU")
        }
        assert (described(rig, "CPU"), ahead["CPU"]) == (described(rig, "GPU"), ahead["GPU"])
        assert len(ahead["CPU"]) == 9


def drafted(llm, tokens):
    """The answer with one new token more than the prefill's, and what the drafter's attention made of the prompt."""
    layers, seen = llm.llm_engine.vllm_config.compilation_config.static_forward_context, []
    (attention,) = [layer for name, layer in layers.items() if name.endswith("attn") and "layers.4." in name]
    with attention.register_forward_hook(lambda *call: seen.append(call[2].clone())):
        answer = ask(llm, tokens, new=2)
    assert llm.reset_prefix_cache()
    return answer, seen[0]


@pytest.mark.slow
@pytest.mark.vllm(since=34)
@pytest.mark.parametrize("name", DRAFTERS)
def test_the_real_drafter_attends_to_what_it_would_have_computed(tmp_path, disk, name):
    model, speculative_config = DRAFTERS[name](tmp_path)
    prompts = {12: prompt(300), 44: prompt(300)[:288] + prompt(12, 1)}
    with engine(model, {"disk": disk}, speculative_config=dict(speculative_config)) as llm:
        drafted(llm, prompts[12])
    with engine(model, speculative_config=dict(speculative_config)) as llm:
        cold = {computed: drafted(llm, tokens) for computed, tokens in prompts.items()}
    with engine(model, {"disk": disk}, speculative_config=dict(speculative_config)) as llm:
        for computed, tokens in prompts.items():
            answer, attended = drafted(llm, tokens)
            assert len(attended) == computed
            assert_as_cold(answer, cold[computed][0])
            torch.testing.assert_close(attended, cold[computed][1][-computed:], atol=1e-3, rtol=0)

"""The real `LLM`, compared with one that has no connector."""

import functools
import json

import pytest
import torch
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from tests.support.faults import flip, records
from tests.vllm_front.engines import MODELS, Answer, answer_of, ask, assert_as_cold, engine, prompt, save_model

pytestmark = pytest.mark.slow

PROMPT = prompt(300)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """For a family: a model's folder, its cold answer to `PROMPT`, the next turn, and its cold answer to that."""

    @functools.cache
    def compute(family):
        model = save_model(tmp_path_factory.mktemp(family), family)
        with engine(model) as llm:
            first = ask(llm, PROMPT, new=60)
            llm.reset_prefix_cache()
            turn = PROMPT + first.tokens + prompt(9, 1)
            return model, first, turn, ask(llm, turn)

    return compute


@pytest.mark.parametrize("family", MODELS)
def test_a_round_trip_through_ram_a_restart_and_damage(family, reference, disk):
    model, first, turn, second = reference(family)

    with engine(model, {"disk": disk, "chunk_tokens": 128}) as llm:
        for computed, new in (300, 60), (12, 4):
            answer = ask(llm, PROMPT, new)
            assert answer.prefilled == computed
            assert_as_cold(answer, Answer(first.tokens[:new], first.logprobs[:new], computed))
            assert llm.reset_prefix_cache()
        assert ask(llm, PROMPT, salt="another tenant").prefilled == 300

    with engine(model, {"disk": disk, "chunk_tokens": 128, "ram": 0}) as llm:
        for damaged in (False, True, False):
            for path in records(disk) if damaged else ():
                flip(path, -1)
            answer = ask(llm, turn)
            assert answer.prefilled == len(turn) if damaged else answer.prefilled <= 17
            assert_as_cold(answer, second)
            assert llm.reset_prefix_cache()


@pytest.mark.parametrize(
    ("family", "parallel", "shards"),
    [
        ("llama", "tensor_parallel_size", 2),
        pytest.param("deepseek_v3", "tensor_parallel_size", 1, marks=pytest.mark.vllm(until=33)),
        ("llama", "pipeline_parallel_size", 2),
    ],
)
def test_two_ranks_as_real_processes(family, parallel, shards, reference, disk):
    model, first, turn, second = reference(family)
    settings, options = {"disk": disk, "chunk_tokens": 128}, {parallel: 2, "distributed_executor_backend": "mp"}

    with engine(model, settings, **options) as llm:
        for computed, new in (300, 60), (12, 4):
            answer = ask(llm, PROMPT, new)
            assert answer.prefilled == computed
            assert_as_cold(answer, Answer(first.tokens[:new], first.logprobs[:new], computed))
            assert llm.reset_prefix_cache()
    assert len(records(disk)) == 3 * shards

    with engine(model, settings, **options) as llm:
        answer = ask(llm, turn)
    assert answer.prefilled == 17
    assert_as_cold(answer, second)


@pytest.mark.parametrize(
    ("family", "heads"),
    [
        pytest.param("llama", 4, id="divided heads"),
        pytest.param("llama", 1, id="replicated heads", marks=pytest.mark.vllm(until=33)),
        pytest.param("deepseek_v3", 4, id="MLA", marks=pytest.mark.vllm(until=33)),
    ],
)
def test_two_ranks_decode_what_one_has_prefilled_and_the_reverse(family, heads, tmp_path, valkey):
    model = save_model(tmp_path / "model", family, num_attention_heads=4, num_key_value_heads=heads)
    settings = {"pool": valkey.url, "chunk_tokens": 128, "kv_shards": 4}
    ranks = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
    with engine(model, settings, **ranks) as two, engine(model, settings) as one:
        for seed, (prefiller, decoder) in enumerate([(two, one), (one, two)]):
            tokens = prompt(300, seed)
            cold = ask(decoder, tokens, salt="cold")
            assert (cold.prefilled, ask(prefiller, tokens, new=1).prefilled) == (300, 300)
            wait_for_saves(prefiller)
            answer = ask(decoder, tokens)
            assert answer.prefilled == 12
            assert_as_cold(answer, cold)


def wait_for_saves(llm):
    while llm.llm_engine.engine_core.engine_core.scheduler.has_requests():
        llm.llm_engine.step()


@pytest.mark.vllm(since=34)
@pytest.mark.parametrize("family", ["gemma3_text", "falcon_h1"])
def test_async_scheduling(family, reference, disk):
    model, first, turn, second = reference(family)
    with engine(model, {"disk": disk}, async_scheduling=True) as llm:
        assert type(llm.llm_engine.engine_core.engine_core.scheduler).__name__ == "AsyncScheduler"
        for tokens, new, cold, computed in (PROMPT, 60, first, 300), (turn, 4, second, 17):
            answer = ask(llm, tokens, new)
            assert answer.prefilled <= computed
            assert_as_cold(answer, cold)
            assert llm.reset_prefix_cache()


def test_seeded_samples_are_as_cold_and_each_reply_is_kept_under_its_own_tokens(model, disk):
    def sample(llm, seed):
        options = {"temperature": 1.5, "top_p": 0.95, "top_k": 50, "logprobs": 0, "ignore_eos": True}
        sampling = SamplingParams(n=3, seed=seed, max_tokens=22, detokenize=False, **options)
        before = llm.collective_rpc("computed_tokens")[0]
        replies = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)[0].outputs
        prefilled = llm.collective_rpc("computed_tokens")[0] - before - 3 * 21
        assert llm.reset_prefix_cache()
        return [answer_of(reply, prefilled) for reply in replies]

    with engine(model) as llm:
        cold = sample(llm, 7)
        turns = [PROMPT + reply.tokens + [5] for reply in cold]
        cold_turns = [ask(llm, turn) for turn in turns]
    assert len({tuple(reply.tokens) for reply in cold}) == 3

    with engine(model, {"disk": disk}) as llm:
        ask(llm, PROMPT)
    with engine(model, {"disk": disk}) as llm:
        for reply, expected in zip(sample(llm, 7), cold, strict=True):
            assert reply.prefilled == 3 * 12
            assert_as_cold(reply, expected)
        for turn, expected in zip(turns, cold_turns, strict=True):
            answer = ask(llm, turn)
            assert answer.prefilled == 3
            assert_as_cold(answer, expected)
            assert llm.reset_prefix_cache()
        assert sample(llm, 70)[0].tokens != cold[0].tokens


def save_adapter(folder, seed):
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    name = "base_model.model.model.layers.0.self_attn.v_proj"
    weights = {f"{name}.lora_A.weight": torch.randn(8, 128) / 4, f"{name}.lora_B.weight": torch.randn(64, 8) / 4}
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}))


def test_an_adapter_that_is_reloaded_in_place_and_a_reset(model, tmp_path):
    def answers(llm):
        for seed in (1, 2, 1):
            save_adapter(tmp_path / "adapter", seed)
            llm.llm_engine.add_lora(LoRARequest("mine", 1, str(tmp_path / "adapter"), load_inplace=True))
            yield ask(llm, PROMPT, lora_request=LoRARequest("mine", 1, str(tmp_path / "adapter")))
            assert llm.reset_prefix_cache()
        yield ask(llm, PROMPT)
        assert llm.reset_prefix_cache(reset_connector=True)
        yield ask(llm, PROMPT)

    with engine(model, enable_lora=True) as llm:
        cold = list(answers(llm))
    with engine(model, {}, enable_lora=True) as llm:
        kept = list(answers(llm))
    assert [answer.prefilled for answer in kept] == [300, 300, 12, 300, 300]
    assert cold[0].logprobs != pytest.approx(cold[1].logprobs, abs=0.01)
    for answer, expected in zip(kept, cold, strict=True):
        assert_as_cold(answer, expected)

"""What outlives an engine, and what must not be taken from there."""

import shutil

import pytest

from tests.sglang_front import ranks
from tests.sglang_front.engines import assert_as_cold, engine, prompt
from tests.support.faults import eventually, flip, records
from tests.support.servers import Valkey

pytestmark = pytest.mark.slow
PROMPTS = [prompt(600, seed) for seed in range(8)]


@pytest.fixture(scope="module")
def written(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written") / "kv"
    with engine(model("llama"), {"disk": folder}, served_model_name="tiny") as first:
        for ids in PROMPTS:
            first.ask(ids)
        first.settle()
    return folder


@pytest.fixture
def filled(written, disk):
    """A copy of the folder that an earlier engine has saved `PROMPTS` to."""
    return shutil.copytree(written, disk)


def test_after_a_restart_hits_come_from_the_disk_and_queued_ones_through_ram(model, cold, filled):
    with engine(model("llama"), {"disk": filled}, max_total_tokens=2048) as restarted:
        answers = restarted.ask(*PROMPTS, new=20)
        assert answers[0].prefilled == 8 * 8
        assert [answer.cached["storage"] for answer in answers] == [592] * 8
        assert restarted.call(ranks.stats)[0].prefetched_bytes["disk"]
    for answer, right in zip(answers, cold(*PROMPTS, new=20), strict=True):
        assert_as_cold(answer, right)


def test_other_weights_under_the_same_name_miss(model, cold, filled):
    with engine(model("llama", seed=1), {"disk": filled}, served_model_name="tiny") as other:
        answer = other.ask(PROMPTS[0])
        eventually(lambda: "tiny starts cold: weights was" in (other.control / "log").read_text())
    assert answer.prefilled == 600
    assert_as_cold(answer, cold(PROMPTS[0], seed=1))


def test_damaged_records_are_recomputed_and_replaced(model, cold, filled):
    for record in records(filled):
        flip(record, -1)
    with engine(model("llama"), {"disk": filled, "ram": 0}) as restarted:
        answer = restarted.ask(PROMPTS[0])
        assert answer.prefilled == 600
        assert_as_cold(answer, cold(PROMPTS[0]))
        assert restarted.call(ranks.stats)[0].faults
        restarted.forget()
        assert_as_cold(again := restarted.ask(PROMPTS[0]), cold(PROMPTS[0]))
        assert again.prefilled == 8


def test_shared_ram_several_drives_and_a_pool_under_a_key(model, cold, tmp_path, ram_folder):
    (key := tmp_path / "key").write_text("5a" * 32)
    with Valkey() as valkey:
        tiers = [
            ({"ram_folder": ram_folder}, "host"),
            ({"disk": [tmp_path / "a", tmp_path / "b"]}, "storage"),
            ({"pool": valkey.url}, "storage"),
        ]
        everything = {name: value for settings, _ in tiers for name, value in settings.items()}
        with engine(model("llama"), {**everything, "key_file": key}) as first:
            first.ask(PROMPTS[0])
            first.settle()
        for settings, level in tiers:
            with engine(model("llama"), {**settings, "key_file": key}) as restarted:
                answer = restarted.ask(PROMPTS[0])
            assert (answer.prefilled, answer.cached[level]) == (8, 592)
            assert_as_cold(answer, cold(PROMPTS[0]))


def test_a_flush_or_an_update_leaves_no_stale_hit(model, cold, filled):
    ids = PROMPTS[0]
    with engine(model("llama"), {"disk": filled}) as kept:
        assert kept.ask(ids).prefilled == 8
        kept.settle()
        assert kept.flush_cache().success
        assert kept.ask(ids).prefilled == 600
        kept.forget()
        assert kept.ask(ids).prefilled == 8

        kept.settle()
        assert kept.update_weights(model("llama", seed=1), flush_cache=False)
        kept.ask(ids)  # This builds on the KV that SGLang itself still has.
        kept.forget()
        assert_as_cold(kept.ask(ids), cold(ids, seed=1))

        kept.settle()
        assert kept.update_weights(model("llama"), flush_cache=True)
        assert_as_cold(kept.ask(ids), cold(ids))
        kept.forget()
        assert_as_cold(answer := kept.ask(ids), cold(ids))
        assert answer.prefilled == 8


def test_adapters_run_uncached_and_leave_the_base_models_hits_alone(model, cold, filled, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    adapter = LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model("llama")), adapter).save_pretrained(tmp_path / "lora")
    lora = {"enable_lora": True, "lora_paths": [f"one={tmp_path / 'lora'}"], "lora_backend": "torch_native"}
    with engine(model("llama"), {"disk": filled}, **lora) as kept:
        adapted = kept.ask(PROMPTS[0], lora_path=["one"])
        kept.forget()
        assert not kept.call(ranks.stats)[0].saved_bytes
        plain = kept.ask(PROMPTS[0])
    assert (adapted.prefilled, plain.prefilled) == (600, 8)
    assert adapted.logprobs != pytest.approx(plain.logprobs, abs=1e-3)
    assert_as_cold(plain, cold(PROMPTS[0]))

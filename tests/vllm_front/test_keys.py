"""What the namespace and the keys cover, and what is refused."""

import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from kvkeep import SettingsError, UnsupportedError
from kvkeep.integrations import weight_files as files
from tests.support.faults import flip
from tests.vllm_front.engines import prompt
from tests.vllm_front.rig import Rig

A = prompt(100)


def setting(path, value):
    *owners, name = path.split(".")

    def change(config):
        for owner in owners:
            config = getattr(config, owner)
        setattr(config, name, value)

    return change


def computed(config, disk, **options):
    with Rig(config, disk=disk, **options) as rig:
        return rig.ask(A)


def test_other_weights_in_the_same_folder_miss_and_the_same_in_another_hit(config, model, disk, tmp_path):
    folder = shutil.copytree(model, tmp_path / "moved")
    moved = setting("model_config.model", str(folder))
    assert [computed(config, disk, tp=2), computed(config, disk, tp=2, change=moved)] == [100, 4]
    flip(folder / "model.safetensors", -1000)
    assert [computed(config, disk, tp=2, change=moved) for _ in range(2)] == [100, 4]


def test_unchanged_weight_files_are_read_once(config, disk, monkeypatch):
    computed(config, disk)
    monkeypatch.setattr(files, "contents", None)
    assert computed(config, disk) == 4


@pytest.mark.parametrize(
    "change",
    [
        setting("instance_id", "1"),
        setting("load_config.load_format", "dummy"),
        setting("model_config.model_weights", "s3://x"),
    ],
    ids=["changed since the start", "dummy", "streamed"],
)
def test_weights_that_cannot_be_identified_share_nothing(config, disk, log, change):
    assert [computed(config, disk, change=change) for _ in range(2)] == [100, 100]
    assert "cannot be identified" in log.text


def backend(name):
    layer = mock.Mock(get_attn_backend=lambda: type(name, (), {}))
    return setting("compilation_config.static_forward_context", {"0.0.0": layer})


@pytest.mark.parametrize(
    "options",
    [
        {"change": setting("cache_config.cache_dtype", "fp8")},
        {"change": setting("cache_config.kv_cache_layout", "LBNHC")},
        {"change": setting("model_config.dtype", torch.bfloat16)},
        {"change": setting("model_config.hf_config.rms_norm_eps", 0.5)},
        {"change": backend("Other")},
        {"tp": 2},
    ],
    ids=["KV dtype", "layout", "dtype", "configuration", "backend", "shards"],
)
def test_a_restart_with_another_set_up_misses(config, disk, options):
    assert [computed(config, disk), computed(config, disk, **options), computed(config, disk)] == [100, 100, 4]


def test_the_size_of_vllms_cache_and_of_chunks_do_not_matter(config, disk):
    computed(config, disk)
    assert computed(config, disk, blocks=40, chunk_tokens=32, change=setting("model_config.max_model_len", 512)) == 4


def test_salts_share_nothing(config):
    with Rig(config) as rig:
        for salt, expected in (("a", 100), ("b", 100), (None, 100), ("a", 4)):
            rig.forget()
            assert rig.ask(A, cache_salt=salt) == expected


def ask_with_image(rig, identifier, image):
    feature = MultiModalFeatureSpec(None, "image", identifier, PlaceholderRange(offset=40, length=20))
    rig.scheduler._try_schedule_encoder_inputs = lambda request, computed, new, budget, **_: ([], new, budget, [], [])
    return rig.ask(A, mm_features=[feature], seed=image)


def test_with_another_image_the_hit_stops_before_it(config):
    with Rig(config) as rig:
        for image, expected in ((1, 100), (2, 68), (1, 4)):
            rig.forget()
            assert ask_with_image(rig, f"digest {image}", image) == expected


def test_media_that_vllm_only_numbers_is_not_cached(config):
    with Rig(config, change=setting("cache_config.enable_prefix_caching", False)) as rig:
        assert [ask_with_image(rig, "0-image-0", image) for image in (1, 2)] == [100, 68]


def test_prompt_embeddings_are_not_cached(config):
    with Rig(config) as rig:
        for _ in range(2):
            assert rig.ask(A, prompt_embeds=torch.rand(100, 8)) == 100


class Adapter:
    """An adapter's folder, whose one weight is what the rig's model computes with once it is loaded."""

    def __init__(self, rig, folder, number):
        self.rig, self.folder, self.request = rig, folder, LoRARequest(f"name {number}", number, str(folder))
        folder.mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text("{}")

    def write(self, weight):
        (self.folder / "adapter_model.safetensors").write_text(str(weight))
        return self

    def load(self):
        self.rig.adapters[self.request.lora_int_id] = WorkerLoRAManager._load_adapter(None, self.request)
        return self

    def ask(self, tokens=A, forget=True):
        if forget:
            self.rig.forget()
        return self.rig.ask(tokens, lora_request=self.request)


@pytest.fixture
def lora_rig(config, monkeypatch):
    def read(_, lora):
        return int(Path(lora.lora_path, "adapter_model.safetensors").read_text())

    monkeypatch.setattr(WorkerLoRAManager, "_load_adapter", read)
    with Rig(config, change=setting("lora_config", LoRAConfig(max_cpu_loras=1))) as rig:
        yield rig


def test_adapters_are_known_by_their_contents_and_hashed_off_the_schedulers_thread(lora_rig, tmp_path, monkeypatch):
    a, b, twin = (
        Adapter(lora_rig, tmp_path / f"{n}", n).write(weight).load() for n, weight in ((1, 7), (2, 8), (3, 7))
    )
    threads, signature = set(), files.signature
    monkeypatch.setattr(
        files, "signature", lambda paths: threads.add(threading.current_thread().name) or signature(paths)
    )
    assert [a.ask(), b.ask(), lora_rig.ask(A), a.ask(), twin.ask()] == [100, 100, 100, 4, 4]
    assert threads == {"kvkeep-adapters"}


def test_an_adapter_that_is_reloaded_under_its_old_name_misses(lora_rig, tmp_path):
    adapter = Adapter(lora_rig, tmp_path / "adapter", 1)
    assert [adapter.write(weight).load().ask() for weight in (7, 80, 80, 7)] == [100, 100, 4, 4]


def test_files_that_change_without_a_reload_neither_hit_nor_poison(lora_rig, tmp_path):
    adapter = Adapter(lora_rig, tmp_path / "adapter", 1)
    adapter.write(80).load().ask()
    adapter.write(7).load().write(80)
    assert [adapter.ask(), adapter.ask(prompt(100, 1))] == [100, 100]
    assert [adapter.load().ask(), adapter.ask(prompt(100, 1))] == [4, 100]


def test_stale_blocks_in_vllms_own_cache_are_not_saved_for_a_reloaded_adapter(lora_rig, tmp_path):
    adapter = Adapter(lora_rig, tmp_path / "adapter", 1)
    adapter.write(7).load().ask()
    with pytest.raises(AssertionError, match="wrong bytes"):  # vLLM's own cache knows the adapter by name.
        adapter.write(80).load().ask(forget=False)
    lora_rig.errors.clear()
    assert adapter.ask() == 100


def with_layer(kind):
    return setting("compilation_config.static_forward_context", {"0.0.0": object.__new__(kind)})


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"change": setting("parallel_config.decode_context_parallel_size", 2)}, "decode_context_parallel_size"),
        ({"change": setting("parallel_config.prefill_context_parallel_size", 2)}, "prefill_context_parallel_size"),
        ({"change": setting("scheduler_config.scheduler_cls", "vllm.PrefixLMScheduler")}, "PrefixLMScheduler"),
        ({"change": with_layer(PrefillPrefixLMAttention)}, "PrefillPrefixLMAttention.*non_causal"),
    ],
)
def test_what_is_not_understood_is_refused_by_name_at_the_start(config, options, name):
    with pytest.raises(UnsupportedError, match=name):
        Rig(config, **options)


def test_bad_settings_are_refused_at_the_start(config):
    with pytest.raises(SettingsError, match="chunk_tokens: 24"):
        Rig(config, chunk_tokens=24)
    with pytest.raises(SettingsError, match="nearest is ram"):
        Rig(config, change=setting("kv_transfer_config.kv_connector_extra_config", {"rom": "1GiB"}))


def test_a_configuration_written_by_hand_recomputes_and_has_no_disk(config, tmp_path):
    def by_hand(config):
        config.kv_transfer_config.kv_role = "kv_both"
        config.kv_transfer_config.kv_load_failure_policy = "fail"
        config.kv_transfer_config.kv_connector_extra_config = {}

    with Rig(config, change=by_hand) as rig:
        rig.ask(A)
        assert rig.scheduler.recompute_kv_load_failures
    assert not (tmp_path / "cache" / "kvkeep").exists()

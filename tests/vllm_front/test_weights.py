"""Which weights an instance's KV belongs to: at the start, and through sleep, pauses and updates."""

import contextlib
import copy
import json
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.model_executor import model_loader
from vllm.v1.core.sched.interface import PauseState

from kvkeep.integrations import weight_files as files
from kvkeep.integrations.vllm import fingerprint
from kvkeep.integrations.vllm.checksum import weights_checksum
from kvkeep.integrations.vllm.config import combine, transfer_config
from tests.vllm_front import engines
from tests.vllm_front.engines import ask, assert_as_cold, engine, prompt
from tests.vllm_front.rig import Rig
from tests.vllm_front.test_keys import ask_with_image
from tests.vllm_front.test_siblings import Greeter, configuration

A, B = prompt(100), prompt(100, 1)


def loading(name, streamed="", **extra):
    def change(config):
        config.load_config.load_format, config.load_config.model_loader_extra_config = name, extra
        config.model_config.model_weights = streamed

    return change


def computed(config, disk, change=None, **settings):
    with Rig(config, disk=disk, change=change, **settings) as rig:
        return rig.ask(A)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (loading("tensorizer", tensorizer_uri="other.tensors"), "the load format tensorizer"),
        (loading("ipc_cache"), "the load format ipc_cache"),
        (loading("npcache"), "the load format npcache"),
        (loading("from_a_plugin"), "the load format from_a_plugin"),
        (loading("sharded_state", pattern="tuned-{rank}-{part}.safetensors"), "option pattern"),
        (loading("runai_streamer", "s3://bucket/model"), "not a local folder"),
        (loading("auto", "."), "may not read ."),
    ],
)
def test_weights_from_an_unknown_source_hit_across_instances_only_by_name(config, disk, log, change, cause):
    assert [computed(config, disk, change) for _ in range(2)] == [100, 100]
    assert cause in log.text
    assert [computed(config, disk, change, weights_id=name) for name in ("a", "b", "a")] == [100, 100, 4]


@pytest.mark.parametrize("change", [loading("safetensors", num_threads=2), loading("runai_streamer", concurrency=4)])
def test_a_known_loader_hits_after_a_restart(config, disk, change):
    assert [computed(config, disk, change) for _ in range(2)] == [100, 4]


def test_a_plugin_that_replaces_a_known_loader_is_unknown(config, disk, monkeypatch):
    monkeypatch.setitem(model_loader._LOAD_FORMAT_TO_MODEL_LOADER, "auto", type("Other", (), {}))
    assert [computed(config, disk) for _ in range(2)] == [100, 100]


@pytest.mark.parametrize("loaded", [{"secondary_weights": ["audio"]}, {"allow_patterns_overrides": ["tower/*.pt"]}])
def test_a_model_that_loads_from_other_folders_is_unknown(config, log, loaded):
    assert fingerprint.weights_digest(config, SimpleNamespace(**loaded), None) is None
    assert "from other folders" in log.text


def test_named_weights_are_not_read_and_their_loader_does_not_matter(config, disk, monkeypatch):
    monkeypatch.setattr(files, "listed", None)
    changes = (
        None,
        loading("runai_streamer", "s3://bucket/model"),
        lambda c: setattr(c.model_config, "dtype", torch.half),
    )
    assert [computed(config, disk, change, weights_id="a") for change in changes] == [100, 4, 100]


def test_replicas_under_ray_hit_and_still_notice_files_that_change_during_the_start(config, model, disk, tmp_path):
    def replica(number, copies=False):
        def change(config):
            config.instance_id += f"_dp{number}"
            if copies:
                config.model_config.model = str(shutil.copytree(model, tmp_path / "late"))

        return change

    assert [computed(config, disk, replica(number)) for number in (0, 0, 11)] == [100, 4, 4]
    assert computed(config, disk, replica(0, copies=True)) == 100


class EngineCore(Rig):
    """The rig, with the calls of vLLM's engine that go with an update. Its weights are a tensor too."""

    def __init__(self, *arguments, is_repacked=False, **options):
        self.model, self._version = torch.nn.Sequential(torch.nn.Linear(1, 1)), "default"
        self.model[0].weight.data, self.model[0].bias.data = torch.zeros(0 if is_repacked else 1), torch.zeros(1)
        self.model_executor = mock.Mock()
        self.model_executor.collective_rpc.side_effect = lambda call: [call(self)]
        super().__init__(*arguments, **options)

    @property
    def vllm_config(self):
        return self.config

    def get_model(self):
        return self.model

    def update(self, weights):
        self.weights = weights
        self.model[0].weight.data.fill_(weights)

    def collective_rpc(self, method):
        pass

    def set_weight_version(self, version):
        self._version = version

    def get_weight_version(self):
        return self._version

    def is_sleeping(self):
        return self.scheduler.pause_state != PauseState.UNPAUSED

    @contextlib.contextmanager
    def paused(self, clears):
        self.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        if clears:
            self._reset_caches()
        yield
        self.scheduler.set_pause_state(PauseState.UNPAUSED)

    def _reset_caches(self):
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)

    def ask_anew(self, tokens=A):
        self.forget()
        return self.ask(tokens)


def test_hits_go_on_after_a_pause_and_stay_shared(config, disk):
    with EngineCore(config, disk=disk) as rig:
        rig.ask(A)
        with rig.paused(clears=True):
            rig.model_executor.reset_mock()
            rig.forget()
            rig.model_executor.collective_rpc.assert_not_called()  # Asleep, the weights are not mapped.
        assert [rig.ask(A), rig.ask(B)] == [4, 100]
        assert rig.counts["hit_tokens/ram"] == 96
    with Rig(config, disk=disk) as rig:
        assert rig.ask(B) == 4


def in_a_pause(rig):
    with rig.paused(clears=True):
        rig.update(1)


def after_a_pause(rig):
    with rig.paused(clears=True):
        pass
    rig.update(1)


def before_a_reset_of_vllms_cache(rig):
    rig.update(1)
    rig.forget()


def by_a_call(method):
    return lambda rig: (rig.forget(), rig.update(1), rig.collective_rpc(method))


@pytest.mark.parametrize(
    "update",
    [
        in_a_pause,
        after_a_pause,
        before_a_reset_of_vllms_cache,
        *map(by_a_call, ["reload_weights", "apply_model", print]),
    ],
)
def test_an_update_without_a_name_is_noticed_and_is_private(config, disk, update):
    for first in (100, 4):
        with EngineCore(config, disk=disk) as rig:
            assert rig.ask(A) == first
            update(rig)
            assert [rig.ask(A), rig.ask_anew()] == [100, 4]
            rig.update(0)
            assert rig.ask_anew() == 4


def test_no_request_waits_for_a_checksum_after_a_reset_of_vllms_own_cache(config):
    with EngineCore(config) as rig:
        rig.ask(A)
        rig.forget()
        rig.model_executor.reset_mock()
        rig.collective_rpc("has_incomplete_weight_update")
        assert rig.ask(A) == 4
        rig.model_executor.collective_rpc.assert_not_called()


def test_weights_that_are_unmapped_behind_the_engines_back_are_read_only_for_the_next_request(config, monkeypatch):
    weights = SimpleNamespace(tag="weights", is_asleep=False)
    allocator = SimpleNamespace(pointer_to_data={0: weights})
    monkeypatch.setattr("vllm.device_allocator.get_mem_allocator_instance", lambda: allocator)
    with EngineCore(config, change=lambda config: setattr(config.model_config, "enable_sleep_mode", True)) as rig:
        rig.ask(A)
        weights.is_asleep = True
        with mock.patch.object(rig, "get_model") as read:
            rig.forget()
        read.assert_not_called()
        weights.is_asleep = False
        rig.update(1)
        assert rig.ask(A) == 100


def test_after_an_update_media_is_saved_again_once_vllms_encoder_cache_is_reset(config):
    with EngineCore(config) as rig:

        def ask_twice():
            return [rig.forget() or ask_with_image(rig, "digest", 1) for _ in range(2)]

        assert ask_twice() == [100, 4]
        rig.update(1)
        assert ask_twice() == [100, 100]
        rig.scheduler.reset_encoder_cache()
        assert ask_twice() == [100, 4]


@pytest.mark.parametrize("order", ["update name reset", "update reset name", "name update reset", "reset update name"])
def test_replicas_that_give_the_same_weights_the_same_name_share_again(config, disk, order):
    def after(weights, name):
        with EngineCore(config, disk=disk, change=loading("dummy")) as rig:
            rig.ask(A)
            steps = {
                "update": lambda: rig.update(weights),
                "name": lambda: rig.set_weight_version(name),
                "reset": lambda: rig.scheduler.reset_prefix_cache(reset_connector=True),
            }
            for step in order.split():
                steps[step]()
            return rig.ask(A)

    assert [after(1, "step 1"), after(1, "step 1"), after(2, "step 1"), after(1, "step 2")] == [100, 4, 100, 100]


def test_an_operators_reset_is_cold_through_later_pauses_until_a_new_name(config, disk):
    with EngineCore(config, disk=disk) as rig:
        for name in ("default", "step 1"):
            rig.set_weight_version(name)
            rig.ask_anew()
            assert rig.scheduler.reset_prefix_cache(reset_connector=True)
            with rig.paused(clears=True):
                pass
            assert [rig.ask(A), rig.ask(B)] == [100, 100]
    with EngineCore(config, disk=disk) as rig:
        rig.set_weight_version("step 1")
        assert [rig.ask(A), rig.ask(B)] == [4, 100]


@pytest.mark.parametrize("make", [EngineCore, Rig], ids=["weights in reach", "weights out of reach"])
def test_an_update_in_a_pause_that_keeps_requests_leads_to_no_stale_hit_or_save(config, disk, make):
    with make(config, disk=disk) as rig:
        rig.ask(B)
        rig.forget()
        request = rig.add(A, new=60)
        rig.run_until(lambda: request.num_tokens > 105)
        with EngineCore.paused(rig, clears=False):
            rig.update(1) if make is EngineCore else setattr(rig, "weights", 1)
        follower = rig.add([*A, *prompt(50, 2)])  # It starts from the old weights' blocks in vLLM's own cache.
        rig.run_until(lambda: request.is_finished() and follower.is_finished())
        rig.devices[0].fence().wait(0)
        assert {name for name, *_ in rig.errors} == {request.request_id, follower.request_id}
        rig.errors.clear()
        assert rig.ask(B) == 100
        for tokens, expected in ((follower.prompt_token_ids, 150), (request.all_token_ids, 160 - 96), (B, 4)):
            rig.forget()
            assert rig.ask(tokens) == expected
    with Rig(config, disk=disk) as rig:
        assert rig.ask(request.all_token_ids) == 160 - 96


def test_weights_that_a_backend_has_repacked_count_as_changed_by_vllms_update_until_they_are_named(config, disk):
    for named in (100, 4):
        with EngineCore(config, disk=disk, is_repacked=True) as rig:
            rig.ask(A)
            with rig.paused(clears=True):
                pass
            assert rig.ask(A) == 4
            with rig.paused(clears=True):
                rig.update(1)
                rig.collective_rpc("finish_weight_update")
            assert [rig.ask(A), rig.ask_anew()] == [100, 4]
            rig.set_weight_version("step 1")
            assert rig.ask_anew() == named


def checksum(**tensors):
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return weights_checksum(SimpleNamespace(get_model=lambda: module))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int8])
def test_the_checksum_notices_one_value_and_one_swap_anywhere(dtype):
    whole = (torch.randn(301, 401, generator=torch.Generator().manual_seed(0)) * 20).to(dtype)
    for tensor in (whole, whole.t(), whole[1:], whole[:, ::2], whole[:1, :2]):
        before, rows, columns = checksum(w=tensor), *tensor.shape
        assert checksum(w=copy.deepcopy(tensor)) == before
        for place in ((0, 0), (rows // 2, 1), (rows - 1, columns - 1)):
            changed = copy.deepcopy(tensor)
            changed[place] = 3 if changed[place].item() != 3 else 4
            assert checksum(w=changed) != before
        swapped = copy.deepcopy(tensor)
        swapped[0, 0], swapped[-1, -1] = tensor[-1, -1], tensor[0, 0]
        assert checksum(w=swapped) != before
    assert checksum(scale=torch.tensor(1).to(dtype)) != checksum(scale=torch.tensor(2).to(dtype))


def test_weights_that_cannot_be_read_have_no_checksum(log):
    assert checksum(w=torch.zeros(4, device="meta")) is None
    assert "count as changed" in log.text


def scale_values(model):
    model.model.layers[0].self_attn.qkv_proj.weight.data.mul_(2)


@pytest.mark.slow
def test_real_engines_sleep_pause_and_are_updated_alone_and_beside_another_connector(model, disk):
    long = prompt(300)

    with engine(model, {"disk": disk}) as llm:
        old = ask(llm, long)
        llm.sleep(level=1)
        llm.wake_up()
        assert_as_cold(hit := ask(llm, long), old)
        llm.sleep(level=1)
        llm.wake_up()
        worker = llm.llm_engine.model_executor.driver_worker
        scale_values(worker.get_model())  # As a trainer in the same process does, with no call to vLLM.
        new = ask(llm, long)
        llm.update_weight_version("step 1")
        assert llm.reset_prefix_cache(reset_connector=True)
        named = ask(llm, long)
    assert [hit.prefilled, new.prefilled, named.prefilled] == [12, 300, 300]
    assert new.logprobs != pytest.approx(old.logprobs, abs=0.01)

    beside = combine(json.dumps(configuration(Greeter)), transfer_config(disk=disk, timeout=30))
    with mock.patch.object(engines, "transfer_config", return_value=beside), engine(model, {}) as llm:
        assert_as_cold(hit := ask(llm, long), old)
        assert llm.reset_prefix_cache()
        core = llm.llm_engine.engine_core.engine_core
        core.pause_scheduler("keep", clear_cache=False)
        scale_values(core.model_executor.driver_worker.get_model())
        core.resume_scheduler()
        assert_as_cold(unnamed := ask(llm, long), new)
        assert llm.reset_prefix_cache()
        llm.update_weight_version("step 1")
        assert_as_cold(shared := ask(llm, long), new)
    assert [hit.prefilled, unnamed.prefilled, shared.prefilled] == [12, 300, 12]

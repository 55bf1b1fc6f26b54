"""What an operator sees and can erase under vLLM."""

import pytest

from kvkeep import operations
from kvkeep.operations import clearing
from tests.support.faults import records
from tests.vllm_front.rig import Rig
from tests.vllm_front.test_keys import A, computed, setting


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    monkeypatch.setattr(clearing, "_CONFIRM_SECONDS", 60)


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_idle_engine_forgets_a_tenant_on_all_ranks(config, disk, ram_folder, is_shared):
    with Rig(config, disk=disk, tp=2, ram="8MiB", ram_folder=str(ram_folder) if is_shared else "off") as rig:
        assert [rig.ask(A, cache_salt=salt) for salt in ("acme", "other")] == [100, 100]
        cleared = operations.clear(salt="acme", disk=disk)
        assert (cleared.chunks, len(records(disk)), cleared.confirmed) == (4, 4, True)
        rig.forget()
        assert [rig.ask(A, cache_salt=salt) for salt in ("acme", "other")] == [100, 4]
        assert set(rig.counts) & {"hit_tokens/ram", "hit_tokens/disk"} == {"hit_tokens/ram"}


def test_a_request_that_runs_through_an_erasure_keeps_nothing(config, disk):
    with Rig(config, disk=disk) as rig:
        request = rig.add(A, 100, cache_salt="acme")
        rig.run_until(lambda: rig.let_jobs_end() or records(disk))
        operations.clear(salt="acme", disk=disk)
        rig.run_until(request.is_finished)
        rig.settle()
        rig.forget()
        assert (records(disk), rig.ask(A, cache_salt="acme")) == ([], 100)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"change": setting("cache_config.cache_dtype", "fp8")}, "KV dtype was float32, is fp8"),
        ({"change": setting("model_config.hf_config.rms_norm_eps", 0.5)}, "config.rms_norm_eps was 1e-06, is 0.5."),
        ({"tp": 2}, "tensor_parallel_size was 1, is 2"),
        ({"weights_id": "v2"}, "weights_id was not set, is v2"),
    ],
)
def test_a_cold_start_is_explained_in_one_line(config, disk, log, options, cause):
    assert [computed(config, disk), computed(config, disk, **options), computed(config, disk)] == [100, 100, 4]
    (line,) = {message for message in log.messages if "starts cold" in message}
    assert f"starts cold: {cause}" in line
    assert [cause.partition(" was")[0] in kept.differs_in for kept in operations.status(disk=disk).namespaces] == [
        True
    ] * 2

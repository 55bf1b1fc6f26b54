"""Versions of vLLM that kvkeep has not seen, patch releases, and what earlier releases of kvkeep have stored."""

import abc
import ast
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from vllm import envs
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.platforms import current_platform
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

import kvkeep
from kvkeep import UnsupportedError, operations
from kvkeep.integrations.vllm import contract
from kvkeep.integrations.vllm.config import transfer_config
from kvkeep.integrations.vllm.names import NAMES
from kvkeep.operations import diagnosis
from tests.vllm_front import dialect
from tests.vllm_front.engines import configure, prompt
from tests.vllm_front.environment import MINOR
from tests.vllm_front.rig import ATTENTION, GROUPS, Rig

A = prompt(100)
RECORDS = Path(__file__).with_name("records_0_33")


def computed(config, disk, *groups, **options):
    with Rig(config, *groups, disk=disk, **options) as rig:
        return rig.ask(A)


def warnings(log):
    return {record for record in log.records if "is tested with vLLM" in record.getMessage()}


@pytest.fixture
def newer(monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.99.0")


def test_a_tested_version_runs_with_no_warning(config, disk, log):
    assert (computed(config, disk), warnings(log)) == (100, set())


@pytest.mark.parametrize("version", ["0.99.0", "1.0.0rc1", "0.1.dev1+g1234567"])
def test_a_newer_version_runs_with_one_warning(config, disk, log, monkeypatch, version):
    monkeypatch.setattr("vllm.__version__", version)
    assert computed(config, disk, tp=2) == 100
    (warning,) = warnings(log)
    assert (warning.levelname, version in warning.getMessage()) == ("WARNING", True)
    assert computed(config, disk, tp=2) == 4


def test_an_older_version_is_refused(config, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.32.1")
    with pytest.raises(UnsupportedError, match=r"vLLM 0\.32\.1: it is too old\. It is tested with vLLM 0\.33 to"):
        Rig(config)


@pytest.mark.usefixtures("newer")
@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [
        (Request, "num_tokens", None, "Request.num_tokens is gone"),
        (Request, "__init__", lambda self: None, "Request.request_id is gone"),
        (BlockPool, "touch", None, "BlockPool.touch is gone"),
        (BlockPool, "touch", lambda self, blocks, owner: None, r"BlockPool.touch takes \(self, blocks, owner\)"),
        (BlockPool, "touch", lambda self, group, blocks=(): None, r"BlockPool.touch takes \(self, group, blocks\)"),
        (KVConnectorBase_V1, "reset_cache", None, "hook KVConnectorBase_V1.reset_cache is gone"),
        (KVConnectorBase_V1, "wait_for_save", lambda self, step=0: None, r"wait_for_save takes \(self, step\)"),
        (KVConnectorBase_V1, "requires_kv_delivery", lambda self: True, r"requires_kv_delivery takes \(self\)"),
        (KVConnectorBase_V1, "drain", abc.abstractmethod(lambda self: None), "hook drain is new, and required"),
    ],
)
def test_a_change_is_refused_by_name(config, monkeypatch, owner, name, value, words):
    monkeypatch.delattr(owner, name) if value is None else monkeypatch.setattr(owner, name, value, raising=False)
    with pytest.raises(UnsupportedError, match=rf"cannot run with vLLM 0\.99\.0: .*{words}"):
        Rig(config)


@pytest.mark.usefixtures("newer")
def test_a_renamed_parameter_an_optional_one_and_a_hook_with_a_default_do_no_harm(config, disk, monkeypatch):
    touch = BlockPool.touch
    monkeypatch.setattr(BlockPool, "touch", lambda self, pages, owner=None: touch(self, pages))
    monkeypatch.setattr(KVConnectorBase_V1, "drain", lambda self: None, raising=False)
    assert [computed(config, disk) for _ in range(2)] == [100, 4]


@pytest.mark.usefixtures("newer")
def test_a_name_that_the_connector_imports_is_missed_in_plain_words(monkeypatch):
    contract.load_connector()
    for module in ("entry", "connector"):
        monkeypatch.delitem(sys.modules, f"kvkeep.integrations.vllm.{module}", raising=False)
    monkeypatch.delattr("vllm.v1.metrics.cache_hit_source.CacheHitSource")
    with pytest.raises(UnsupportedError, match=r"0\.99\.0: vllm.v1.metrics.cache_hit_source.CacheHitSource is gone"):
        _ = kvkeep.KVKeepConnector


def test_the_contract_covers_each_name_that_kvkeep_imports():
    listed = " ".join(f"{path} {members}" for path, members in NAMES.items())
    for path in Path(contract.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm"):
                assert all(name.name in listed for name in node.names), f"{path.name}:{node.lineno}"


@pytest.mark.slow
@pytest.mark.vllm(since=34)
@pytest.mark.parametrize(
    ("harm", "level", "words"),
    [
        ("", "warning", "All that it relies on is there"),
        ("import vllm.v1.request; del vllm.v1.request.Request.num_tokens", "problem", "Request.num_tokens is gone"),
    ],
    ids=["sound", "changed"],
)
def test_the_doctor_checks_a_newer_version(monkeypatch, tmp_path, harm, level, words):
    (tmp_path / "sitecustomize.py").write_text(harm)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(diagnosis, "_installed", {"vllm": "0.99.0"}.get)
    (found,) = (finding for finding in diagnosis.doctor(disk="off") if finding.name == "vllm")
    assert (found.level, words in found.detail) == (level, True)


@pytest.mark.parametrize(
    ("stored", "restarted", "expected"),
    [
        (".0", ".3", 4),
        (".1", ".1.post1", 4),
        (".0+cu130", ".2+cu130", 4),
        (".0+cu130", ".0+rocm720", 100),
        (".0", ".1rc1.dev5+g1234567", 100),
        (".0", "0.0", 100),
    ],
)
def test_only_patch_releases_of_one_build_share_hits(config, disk, monkeypatch, stored, restarted, expected):
    for ending, tokens in (stored, 100), (restarted, expected):
        monkeypatch.setattr("vllm.__version__", f"0.{MINOR}{ending}")
        assert computed(config, disk) == tokens


@pytest.mark.parametrize(("dtype", "expected"), [(torch.uint8, 100), (torch.float8_e4m3fn, 100), (torch.float32, 4)])
def test_8_bit_kv_is_not_shared_between_the_variants_of_fp8(config, disk, monkeypatch, dtype, expected):
    groups = [dialect.layer("FullAttention", **{**ATTENTION, "dtype": dtype})]
    for is_fnuz, tokens in (False, 100), (True, expected), (True, 4):
        monkeypatch.setattr(type(current_platform), "is_fp8_fnuz", lambda _, is_fnuz=is_fnuz: is_fnuz)
        assert computed(config, disk, groups) == tokens


def test_vllm_itself_refuses_expandable_segments_unless_its_own_allocator_holds_the_cache(model, monkeypatch):
    config = configure(model, kv_transfer_config=KVTransferConfig(**transfer_config()))
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    with pytest.raises(ValueError, match="KVKeepConnector is incompatible with PYTORCH_CUDA_ALLOC_CONF"):
        config._verify_kv_transfer_compat()
    config.model_config.enable_cumem_allocator = True
    config._verify_kv_transfer_compat()


def fixed_model(model, folder):
    """A configuration that depends on no version of transformers, and weights that depend on none of torch."""
    folder = shutil.copytree(model, folder)
    config = configure(str(folder))
    for path in folder.iterdir():
        path.unlink()
    (folder / "model.safetensors").write_bytes(b"weights")
    config.model_config.hf_config.to_dict = lambda: {"hidden_size": 128}
    return config


@pytest.mark.vllm(until=33)
@pytest.mark.parametrize("version", ["0.33.0", "0.33.2"])
def test_what_the_first_release_stored_still_hits(model, disk, tmp_path, monkeypatch, version):
    """Never edit the folder: `computed` filled it under that release of kvkeep, for each of `GROUPS`."""
    config = fixed_model(model, tmp_path / "model")
    config.cache_config.mamba_ssm_cache_dtype = "auto"  # These two depend on the CPU.
    monkeypatch.setitem(vars(envs), "VLLM_SSM_CONV_STATE_LAYOUT", None)
    monkeypatch.setattr("vllm.__version__", version)
    shutil.copytree(RECORDS, disk)
    operations.verify(disk=disk, repair=True)
    assert [computed(config, disk, groups) for groups in GROUPS] == [4, 4, 4]

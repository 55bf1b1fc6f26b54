import json
import subprocess
import sys
from pathlib import Path

import pytest

from kvkeep.eviction import DEFAULT_POLICY
from kvkeep.integrations.vllm.config import vllm_settings


def vllm_config(*arguments):
    return subprocess.run([sys.executable, "-m", "kvkeep", "vllm-config", *arguments], capture_output=True, text=True)


def test_it_prints_the_whole_configuration_with_no_disk_by_default():
    assert json.loads(vllm_config().stdout) == {
        "kv_connector": "KVKeepConnector",
        "kv_connector_module_path": "kvkeep",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {
            "ram": "auto",
            "disk": "off",
            "disk_size": "auto",
            "pool": "off",
            "policy": DEFAULT_POLICY,
            "chunk_tokens": "auto",
            "timeout": 2,
            "copier": "auto",
            "trace": "off",
        },
    }


def test_the_server_reads_back_what_was_given_whatever_its_environment(monkeypatch, tmp_path):
    folder = tmp_path / 'my "kv" [1]'
    monkeypatch.setenv("KVKEEP_DISK_SIZE", "1.5G")
    printed = json.loads(vllm_config("--ram", "64KiB", "--disk", folder).stdout)
    monkeypatch.setenv("KVKEEP_DISK_SIZE", "9G")
    settings = vllm_settings(**printed["kv_connector_extra_config"])
    assert (settings.ram, settings.disk, settings.disk_size) == (65536, folder, 1_500_000_000)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--ram", "64"], "needs a unit"),
        (["--disk", __file__], "not a folder"),
        (["--role", "kv_producer"], "a kv_producer needs one"),
        (["--role", "prefill"], "is not kv_both"),
        (["redis://:s3cret@host"], "redis://...@host"),
    ],
)
def test_a_mistake_prints_no_configuration(arguments, cause):
    done = vllm_config(*arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert cause in done.stderr


def test_a_pools_password_goes_to_a_private_file_and_not_into_what_vllm_logs():
    done = vllm_config("--role", "kv_consumer", "--pool", "valkeys://an%40n:s3cr@t@a:1,b/0?ttl=1h")
    assert "s3cr" not in done.stdout + done.stderr
    printed = json.loads(done.stdout)
    url = vllm_settings(**printed["kv_connector_extra_config"]).pool
    assert (printed["kv_role"], str(url), url.user) == ("kv_consumer", "valkeys://a:1,b:6379", "an@n")
    path = Path(url.options["password_file"])
    assert (path.read_text(), path.stat().st_mode & 0o777, url.options["ttl"]) == ("s3cr@t", 0o600, 3600)
    assert str(path) in done.stderr

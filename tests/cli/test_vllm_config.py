import json
import subprocess
import sys
from pathlib import Path

import pytest

from kvkeep import SettingsError
from kvkeep.eviction import DEFAULT_POLICY
from kvkeep.integrations.vllm.config import combine, transfer_config, vllm_settings


def vllm_config(*arguments):
    return subprocess.run([sys.executable, "-m", "kvkeep", "vllm-config", *arguments], capture_output=True, text=True)


def test_it_prints_the_whole_configuration_with_no_disk_by_default():
    assert json.loads(vllm_config().stdout) == {
        "kv_connector": "KVKeepConnector",
        "kv_connector_module_path": "kvkeep",
        "kv_role": "kv_producer",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {
            "role": "kv_both",
            "ram": "auto",
            "ram_folder": "off",
            "key_file": "off",
            "kv_shards": "off",
            "max_age": "off",
            "disk": "off",
            "disk_size": "auto",
            "pool": "off",
            "policy": DEFAULT_POLICY,
            "chunk_tokens": "auto",
            "timeout": 2,
            "copier": "auto",
            "trace": "off",
            "weights_id": "off",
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
        (["--weights-id", " "], "not a name"),
        (["--with", "{'kv_connector': 1}"], "not JSON"),
    ],
)
@pytest.mark.slow
def test_a_mistake_prints_a_value_that_is_no_configuration(arguments, cause):
    done = vllm_config(*arguments)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "kvkeep-vllm-config-failed\n", 1)
    assert cause in done.stderr


NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_connector_extra_config": {"backends": ["UCX"]}}
MINE = {"kv_connector": "Mine", "kv_connector_module_path": "mine", "kv_role": "kv_both"}


def multi(*children, **outer):
    return {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": list(children)}, **outer}


def test_beside_another_connector_that_one_comes_first_and_keeps_its_role_and_id():
    own = json.loads(vllm_config("--ram", "1GiB").stdout)
    printed = json.loads(vllm_config("--ram", "1GiB", "--with", json.dumps({**NIXL, "engine_id": "e"})).stdout)
    assert printed == multi(NIXL, own, kv_role="kv_consumer", engine_id="e", kv_load_failure_policy="recompute")


@pytest.mark.parametrize("other", [MINE, multi(MINE, kv_role="kv_both", kv_load_failure_policy="fail")])
def test_a_multiconnector_gains_a_child_and_the_outer_policy_is_recompute(other):
    own = transfer_config()
    assert combine(json.dumps(other), own) == multi(MINE, own, kv_role="kv_both", kv_load_failure_policy="recompute")


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ([NIXL], "is a JSON object"),
        ({"kv_role": "kv_both"}, "a name in kv_connector"),
        ({"kv_connector": "NixlConnector"}, "the kv_role of NixlConnector"),
        ({**NIXL, "kv_connector_extra_config": []}, "must be a JSON object"),
        (multi(kv_role="kv_both"), "no list of connectors"),
        (multi(NIXL, {**MINE, "kv_connector": "KVKeepConnector"}, kv_role="kv_both"), "kvkeep itself"),
    ],
)
def test_a_mistake_in_the_other_connector_is_named(other, cause):
    with pytest.raises(SettingsError, match=f"^--with: .*{cause}.*Example"):
        combine(json.dumps(other), transfer_config())


def test_a_name_for_the_weights_comes_from_a_flag_or_a_variable_but_not_from_the_servers(monkeypatch):
    unnamed = transfer_config()["kv_connector_extra_config"]
    monkeypatch.setenv("KVKEEP_WEIGHTS_ID", "from the variable")
    flagged = json.loads(vllm_config("--weights-id", "7").stdout)["kv_connector_extra_config"]
    extras = unnamed, flagged, {"weights_id": 7}, {}
    assert [vllm_settings(**extra).weights_id for extra in extras] == [None, "7", "7", "from the variable"]


def test_a_pools_password_goes_to_a_private_file_and_not_into_what_vllm_logs():
    done = vllm_config("--role", "kv_consumer", "--pool", "valkeys://an%40n:s3cr@t@a:1,b/0?ttl=1h")
    assert "s3cr" not in done.stdout + done.stderr
    printed = json.loads(done.stdout)
    url = vllm_settings(**printed["kv_connector_extra_config"]).pool
    assert printed["kv_connector_extra_config"]["role"] == "kv_consumer"
    assert (str(url), url.user) == ("valkeys://a:1,b:6379", "an@n")
    path = Path(url.options["password_file"])
    assert (path.read_text(), path.stat().st_mode & 0o777, url.options["ttl"]) == ("s3cr@t", 0o600, 3600)
    assert str(path) in done.stderr

"""The manifest of docs/kubernetes.md, as far as it can be run without a cluster."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kvkeep import Store
from kvkeep.host.sizes import parse_size
from kvkeep.integrations.vllm.config import vllm_settings
from kvkeep.integrations.vllm.versions import is_tested
from kvkeep.settings import Settings
from kvkeep.tiers.sealed.key import write_key
from tests.support.engine import FULL, Engine, sequence
from tests.support.faults import ROOT, records

SERVICE, SET = yaml.safe_load_all((ROOT / "deploy" / "kubernetes.yaml").read_text())
POD = SET["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
VARIABLES = {variable["name"]: variable["value"] for variable in CONTAINER["env"]}
VOLUMES = {volume["name"]: volume for volume in POD["volumes"]}
VOLUMES |= {claim["metadata"]["name"]: claim["spec"] for claim in SET["spec"]["volumeClaimTemplates"]}
GIB = 1 << 30


def volume_of(path):
    (mount,) = (mount for mount in CONTAINER["volumeMounts"] if Path(path).is_relative_to(mount["mountPath"]))
    return VOLUMES[mount["name"]]


def start(folder, **variables):
    """Run the container's command, with a `vllm` that prints its arguments."""
    for name, script in (("vllm", "printf '%s\\n' \"$@\""), ("kvkeep", f'exec "{sys.executable}" -m kvkeep "$@"')):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o700)
    command = [part.replace("$$", "$") for part in CONTAINER["command"] + CONTAINER["args"]]
    environment = {**os.environ, **VARIABLES, **variables, "PATH": f"{folder}:{os.environ['PATH']}"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_each_tier_fits_its_volume_and_the_memory_limit():
    settings = Settings(**{name[7:].lower(): text for name, text in VARIABLES.items() if name.startswith("KVKEEP_")})
    shared, resources = volume_of(settings.ram_folder)["emptyDir"], CONTAINER["resources"]
    assert shared["medium"] == "Memory"
    assert (
        settings.ram + 8 * GIB
        <= parse_size(shared["sizeLimit"])
        <= parse_size(resources["limits"]["memory"]) - 16 * GIB
    )
    assert resources["requests"]["memory"] == resources["limits"]["memory"]
    assert settings.disk_size <= 0.8 * parse_size(volume_of(settings.disk)["resources"]["requests"]["storage"])
    secret, page = volume_of(settings.key_file)["secret"], (ROOT / "docs" / "kubernetes.md").read_text()
    assert secret["defaultMode"] == 0o400
    assert f"secret generic {secret['secretName']} --from-file={settings.key_file.name}=" in page
    assert is_tested(version := CONTAINER["image"].rpartition(":")[2])
    assert f"vllm-openai:v{version}" in page


@pytest.mark.slow
def test_the_command_gives_vllm_settings_that_work_and_a_bad_one_stops_it(tmp_path, disk, ram_folder):
    write_key(tmp_path / "key")
    places = {"KVKEEP_RAM_FOLDER": ram_folder, "KVKEEP_DISK": disk, "KVKEEP_KEY_FILE": tmp_path / "key"}
    assert places.keys() <= VARIABLES.keys()
    done = start(tmp_path, **places)
    *arguments, transfer = done.stdout.splitlines()
    port = str(SERVICE["spec"]["ports"][0]["port"])
    assert (arguments, done.stderr) == (["serve", VARIABLES["MODEL"], "--port", port, "--kv-transfer-config"], "")
    extra = json.loads(transfer)["kv_connector_extra_config"]
    assert (vllm_settings(**extra).ram, vllm_settings(**extra).disk_size) == (64 * GIB, 800 * GIB)
    extra.pop("role", None)
    with Store(**{**extra, "ram": "4MiB", "disk_size": "8MiB", "timeout": 30}) as store:
        Engine(FULL).save(store, sequence(33))
        assert Engine(FULL).fetch(store, sequence(33)) == 32
        assert store.stats().tier_state == {"ram": 0, "disk": 0}
    assert records(disk)

    failed = start(tmp_path, **places, KVKEEP_RAM="plenty")
    assert (failed.returncode, failed.stdout, "KVKEEP_RAM" in failed.stderr) == (2, "", True)

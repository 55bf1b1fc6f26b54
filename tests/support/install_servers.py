"""Install what the pool's tests need, where this machine allows it. Tests whose server is missing say how to get it."""

import ctypes.util
import os
import shutil
import subprocess

from tests.support.servers import SERVERS, valkey_program


def succeeds(*command):
    return shutil.which(command[0]) is not None and subprocess.run(command).returncode == 0


def from_debian(package):
    install = ("apt-get", "install", "--quiet", "--yes", "--no-install-recommends", package)
    return os.geteuid() == 0 and (succeeds(*install) or (succeeds("apt-get", "update") and succeeds(*install)))


def from_conda_forge(package):
    options = ("--quiet", "--yes", "--prefix", SERVERS.resolve(), "--override-channels", "--channel", "conda-forge")
    verb = "install" if (SERVERS / "conda-meta").exists() else "create"  # To create would remove what is there.
    return any(succeeds(program, verb, *options, package) for program in ("micromamba", "mamba", "conda"))


# This comes first, since conda makes no environment in a folder that has other files.
if not (SERVERS / "bin" / "weed").exists():
    from_conda_forge("seaweedfs")
# Debian's redis-server package would start a service. redis-tools has the same program under another name.
if valkey_program() is None and not from_conda_forge("valkey-server") and from_debian("redis-tools"):
    (SERVERS / "bin").mkdir(parents=True, exist_ok=True)
    shutil.copy("/usr/bin/redis-check-rdb", SERVERS / "bin" / "redis-server")
if ctypes.util.find_library("ibverbs") is None:
    from_debian("libibverbs1")

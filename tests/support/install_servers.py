"""Install the servers that tests need, where this machine allows it. A test that lacks one says how to get it."""

import ctypes.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.servers import SERVERS, program, valkey_program


def succeeds(*command, cwd=None):
    return shutil.which(command[0]) is not None and subprocess.run(command, cwd=cwd).returncode == 0


def from_debian(package):
    install = ("apt-get", "install", "--quiet", "--yes", "--no-install-recommends", package)
    return os.geteuid() == 0 and (succeeds(*install) or (succeeds("apt-get", "update") and succeeds(*install)))


def unpack_from_debian(package, *programs):
    """Take programs out of a package. Installing it would start a service."""
    with tempfile.TemporaryDirectory() as folder:
        download = ("apt-get", "download", "--quiet", package)
        if succeeds(*download, cwd=folder) or (succeeds("apt-get", "update") and succeeds(*download, cwd=folder)):
            succeeds("dpkg-deb", "--extract", *Path(folder).glob("*.deb"), folder)
        for found in (path for name in programs for path in Path(folder).glob(f"usr/bin/{name}")):
            (SERVERS / "bin").mkdir(parents=True, exist_ok=True)
            shutil.copy(found, SERVERS / "bin")


def from_conda_forge(package):
    options = ("--quiet", "--yes", "--prefix", SERVERS.resolve(), "--override-channels", "--channel", "conda-forge")
    verb = "install" if (SERVERS / "conda-meta").exists() else "create"  # To create would remove what is there.
    return any(succeeds(tool, verb, *options, package) for tool in ("micromamba", "mamba", "conda"))


# This comes first, since conda makes no environment in a folder that has other files.
if not (SERVERS / "bin" / "weed").exists():
    from_conda_forge("seaweedfs")
# Debian's redis-server package would start a service. redis-tools has the same program under another name.
if valkey_program() is None and not from_conda_forge("valkey-server") and from_debian("redis-tools"):
    (SERVERS / "bin").mkdir(parents=True, exist_ok=True)
    shutil.copy("/usr/bin/redis-check-rdb", SERVERS / "bin" / "redis-server")
# conda-forge's Prometheus has no promtool. From Debian 13 on, that is a package of its own.
for name in ("prometheus", "promtool"):
    if program(name) is None:
        unpack_from_debian(name, "prometheus", "promtool")
if ctypes.util.find_library("ibverbs") is None:
    from_debian("libibverbs1")
if not Path("/usr/include/openssl/sha.h").exists():  # SGLang compiles its hashing with it.
    from_debian("libssl-dev")

"""A real S3 server on loopback."""

import os
import subprocess
from pathlib import Path

from tests.support.faults import eventually
from tests.support.servers import SERVERS, Server, free_port, lacking

BUCKET = "kept"
KEY_ID, SECRET = "DUMMYKEYID", "dummy-secret"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY_ID,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
}
"""For every client, in place of all other AWS variables, so that none finds the developer's account."""
_PARTS = "master", "volume", "filer", "s3"


def use_dummy_account(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def s3_url(port, prefix):
    return f"s3://{BUCKET}/{prefix}?endpoint=http://127.0.0.1:{port}"


class Seaweed(Server):
    """SeaweedFS with one bucket. It checks signatures, and knows only the dummy keys."""

    def __init__(self):
        self._program = SERVERS / "bin" / "weed"
        if not self._program.exists():
            lacking("needs SeaweedFS from conda-forge; `make servers` installs it")
        super().__init__()
        names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
        self._ports = {name: free_port() for name in names} | {"s3.port": self.port}

    def command(self):
        """By default it listens on all interfaces, and sends telemetry."""
        # It takes 15 s to make a second volume at the start, and writes wait meanwhile.
        folder, variables = self.folder, {**ENVIRONMENT, "WEED_MASTER_VOLUME_GROWTH_COPY_1": 1}
        return [
            *("env", *(f"{name}={value}" for name, value in variables.items()), self._program, "server"),
            *(f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-master.volumeSizeLimitMB=1024", "-volume.max=20", "-s3", "-s3.port.iceberg=0"),
            *(f"-filer.localSocket={folder}/filer.sock", f"-s3.localSocket={folder}/s3.sock"),
            *(f"-{name}={port}" for name, port in self._ports.items()),
            "-master.peers=none",  # Or it takes seconds to elect itself.
        ]

    def start(self):
        super().start()
        master = f"-master=127.0.0.1:{self._ports['master.port']}.{self._ports['master.port.grpc']}"
        commands = f"s3.bucket.create -name {BUCKET}\n".encode()
        subprocess.run([self._program, "shell", master], input=commands, cwd=self.folder, capture_output=True)
        eventually(self.takes_writes, 120)

    def kill(self):
        super().kill()
        for part in _PARTS:  # It has no flag for the place of these.
            Path(f"/tmp/seaweedfs-{part}-grpc-{self._ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)

    def client(self, prefix=None, port=None):
        """A bare client, which may go through a proxy's port."""
        from obstore.store import S3Store

        keys = {"access_key_id": KEY_ID, "secret_access_key": SECRET, "region": "us-east-1"}
        endpoint = f"http://127.0.0.1:{port or self.port}"
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 2}}
        return S3Store(BUCKET, prefix=prefix, endpoint=endpoint, **options, **keys)

    def takes_writes(self):
        from obstore.exceptions import BaseError

        try:
            return self.client().put("ready", bytes(1 << 16))
        except (BaseError, OSError):
            return False

"""Start each system with the same chunk size and tier sizes. Every server binds to loopback and reports to nobody."""

import contextlib
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import redis

from kvkeep.integrations.vllm.config import transfer_config
from rivals import engine

RAM, LOWER_TIER = 144 << 20, 2 << 30
HOST = "127.0.0.1"

for name in [name for name in os.environ if name.startswith(("LMCACHE_", "KVKEEP_"))]:  # Such as a coordinator's URL.
    del os.environ[name]
os.environ.update(LMCACHE_TRACK_USAGE="false", LMCACHE_LOG_LEVEL="ERROR", LMCACHE_DISABLE_BANNER="1")
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


class System:
    """An engine with a connector, RAM and one lower tier, `disk` or `valkey`."""

    def __init__(self, name, tier, folder, stack):
        self.name, self.tier = name, tier
        self._stack = stack
        self._folder = Path(folder, f"{name}-{tier}")
        self._folder.mkdir()
        self._processes = []
        if tier == "valkey":
            self._port = self._start_valkey()
        transfer = {"kvkeep": self._kvkeep, "LMCache": self._lmcache, "vLLM": self._vllm}[name]()
        self._engine = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        self._processes.append(psutil.Process(self.call(os.getpid)))
        self.call(engine.start, {"kv_role": "kv_both", **transfer})
        stack.callback(self.call, engine.stop)

    def call(self, function, *args, **options):
        return self._engine.submit(function, *args, **options).result()

    def bytes_read(self):
        """From the lower tier so far, by the count of the kernel or of Valkey."""
        if self.tier == "valkey":
            with redis.Redis(HOST, self._port) as client:
                return client.info("stats")["total_net_output_bytes"]
        return sum(process.io_counters().read_bytes for process in self._processes)

    def _kvkeep(self):
        lower = {"disk": self._folder, "disk_size": LOWER_TIER}
        if self.tier == "valkey":
            lower = {"pool": f"valkey://{HOST}:{self._port}"}
        return transfer_config(ram=RAM, chunk_tokens=engine.BLOCK_TOKENS, **lower)

    def _lmcache(self):
        """Its multiprocess mode with shared memory and native adapters. Direct I/O keeps the disk out of RAM."""
        if self.tier == "valkey":
            adapter = {"type": "resp", "host": HOST, "port": self._port}
        else:
            adapter = {"type": "fs_native", "base_path": str(self._folder), "use_odirect": True, "num_workers": 8}
            adapter |= {"max_capacity_gb": LOWER_TIER / 2**30, "eviction": {"eviction_policy": "LRU"}}
        port = _free_port()
        command = [Path(sys.executable).with_name("lmcache"), "server", "--disable-observability"]
        command += ["--host", HOST, "--port", port, "--http-host", HOST, "--http-port", _free_port()]
        command += ["--chunk-size", engine.BLOCK_TOKENS, "--l1-size-gb", RAM / 2**30, "--eviction-policy", "LRU"]
        self._serve([*command, "--l2-adapter", json.dumps(adapter)], port)
        options = {"host": f"tcp://{HOST}", "port": port, "mp_transfer_mode": "lmcache_driven"}
        options |= {"eager_prefetch": True, "nonblocking_lookup_status": False}
        return {
            "kv_connector": "LMCacheMPConnector",
            "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
            "kv_connector_extra_config": {f"lmcache.mp.{name}": value for name, value in options.items()},
        }

    def _vllm(self):
        """Its file tier has no cap, and it has no tier for Valkey."""
        options = {"spec_name": "CpuSpec", "spec_module_path": "rivals.offloading", "cpu_bytes_to_use": RAM}
        options["secondary_tiers"] = [{"type": "fs", "root_dir": str(self._folder)}]
        return {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": options}

    def _start_valkey(self):
        port = _free_port()
        command = ["valkey-server", "--bind", HOST, "--port", port, "--dir", self._folder, "--save", ""]
        self._serve([*command, "--maxmemory", LOWER_TIER, "--maxmemory-policy", "allkeys-lru"], port)
        return port

    def _serve(self, command, port):
        log = self._folder.with_suffix(".log")
        with log.open("a") as output:
            server = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        self._stack.enter_context(server)
        self._stack.callback(server.terminate)
        self._processes.append(psutil.Process(server.pid))
        while server.poll() is None:
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection((HOST, port)):
                return
            time.sleep(0.2)
        raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")


def _free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]

"""Start each system with the same chunk size and tier sizes. Every server binds to loopback and reports to nobody."""

import json
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

from kvkeep.integrations.vllm.config import transfer_config
from rivals import engine
from tests.support.faults import eventually
from tests.support.servers import Server, Valkey, free_port

RAM, LOWER_TIER = 144 << 20, 2 << 30
HOST = "127.0.0.1"

for name in [name for name in os.environ if name.startswith(("LMCACHE_", "KVKEEP_"))]:  # Such as a coordinator's URL.
    del os.environ[name]
os.environ.update(LMCACHE_TRACK_USAGE="false", LMCACHE_LOG_LEVEL="ERROR", LMCACHE_DISABLE_BANNER="1")
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


class LmcacheServer(Server):
    """With no controller and no coordinator, which is its default."""

    def __init__(self, adapter):
        super().__init__()
        self._adapter = adapter

    def start(self):
        """Its imports can take longer than a test would wait."""
        with mock.patch("tests.support.servers.eventually", partial(eventually, seconds=180)):
            super().start()

    def command(self):
        words = [Path(sys.executable).with_name("lmcache"), "server", "--disable-observability"]
        words += ["--host", HOST, "--port", self.port, "--http-host", HOST, "--http-port", free_port()]
        words += ["--chunk-size", engine.BLOCK_TOKENS, "--l1-size-gb", RAM / 2**30, "--eviction-policy", "LRU"]
        return [*map(str, words), "--l2-adapter", json.dumps(self._adapter)]


class System:
    """An engine with a connector, RAM and one lower tier, `disk` or `valkey`."""

    def __init__(self, name, tier, folder, stack):
        self.name, self.tier = name, tier
        self._stack = stack
        self._folder = Path(folder, f"{name}-{tier}")
        self._folder.mkdir()
        self._processes = []
        if tier == "valkey":
            self._valkey = stack.enter_context(Valkey(maxmemory=LOWER_TIER))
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
            return int(re.search(rb"total_net_output_bytes:(\d+)", self._valkey.ask("INFO", "stats"))[1])
        return sum(process.io_counters().read_bytes for process in self._processes)

    def _kvkeep(self):
        lower = {"disk": self._folder, "disk_size": LOWER_TIER}
        if self.tier == "valkey":
            lower = {"pool": self._valkey.url}
        return transfer_config(ram=RAM, chunk_tokens=engine.BLOCK_TOKENS, **lower)

    def _lmcache(self):
        """Its multiprocess mode with shared memory and native adapters. Direct I/O keeps the disk out of RAM."""
        if self.tier == "valkey":
            adapter = {"type": "resp", "host": HOST, "port": self._valkey.port}
        else:
            adapter = {"type": "fs_native", "base_path": str(self._folder), "use_odirect": True, "num_workers": 8}
            adapter |= {"max_capacity_gb": LOWER_TIER / 2**30, "eviction": {"eviction_policy": "LRU"}}
        server = self._stack.enter_context(LmcacheServer(adapter))
        self._processes.append(psutil.Process(server.process.pid))
        options = {"host": f"tcp://{HOST}", "port": server.port, "mp_transfer_mode": "lmcache_driven"}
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

"""What is refused at the start."""

import ast
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.sglang_front.engines import engine

# isort: split
import sglang
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

from kvkeep import UnsupportedError
from kvkeep.integrations.sglang import contract
from kvkeep.integrations.sglang.pools import Pools


def test_the_tested_version_passes_in_silence_and_a_newer_one_with_a_warning(monkeypatch, caplog):
    with caplog.at_level(logging.WARNING, "kvkeep"):
        assert issubclass(contract.load_linker(), UnifiedCacheLinker)
        assert not caplog.messages
        monkeypatch.setattr(sglang, "__version__", "1.4.0")
        contract.load_linker()
    (message,) = caplog.messages
    assert "this is SGLang 1.4.0" in message


def test_a_changed_name_or_signature_is_named(monkeypatch):
    monkeypatch.setattr(UnifiedCacheLinker, "offload", lambda self, stream, transfers, session_id: None)
    with pytest.raises(UnsupportedError, match=r"offload takes \(self, stream, transfers, session_id\)"):
        contract.load_linker()
    monkeypatch.delattr(UnifiedCacheLinker, "select_prefetch_path")
    with pytest.raises(UnsupportedError, match="select_prefetch_path is gone"):
        contract.load_linker()


def test_a_field_that_is_read_only_for_a_request_is_missed_at_the_start(monkeypatch):
    monkeypatch.setattr(Scheduler, "init_running_status", lambda self: setattr(self, "queue", []))
    with pytest.raises(UnsupportedError, match=r"Scheduler\.waiting_queue is gone"):
        contract.load_linker()


def test_the_contract_covers_what_the_front_takes_from_sglangs_objects():
    theirs = r"(.*\.)?_?(scheduler|tree(_core)?|linker|request|params|allocator|runner|kv|pool|layer|running_batch)"
    used = set()
    for path in Path(contract.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.fullmatch(theirs, ast.unparse(node.value)):
                used.add(node.attr)
            elif isinstance(node, ast.Subscript) and ast.unparse(node.value) == "arguments":
                used |= {node.slice.value} if isinstance(node.slice, ast.Constant) else set()
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("sglang"):
                used |= {name.name for name in node.names}
    assert used - set(re.findall(r"\w+", str(contract.NAMES))) == {"kvkeep"}


@pytest.mark.parametrize(
    ("name", "value"),
    [("pp_size", 2), ("attn_dp_size", 2), ("speculative_algorithm", "EAGLE"), ("disaggregation_mode", "decode")],
)
def test_a_mode_is_refused_by_its_flag(name, value):
    with pytest.raises(UnsupportedError, match=f"--{name.replace('_', '-')} {value}"):
        contract.check_mode({**contract.ORDINARY, name: value})


def test_a_kind_of_cache_is_refused_by_its_name():
    class CompressedPool(MHATokenToKVPool):
        def __init__(self):
            self.layer_num, self.dtype = 2, "fp4"

    params = SimpleNamespace(page_size=16, token_to_kv_pool_allocator=SimpleNamespace(get_kvcache=CompressedPool))
    with pytest.raises(UnsupportedError, match="CompressedPool"):
        Pools(None, params, "auto")


@pytest.mark.slow
def test_a_refusal_stops_the_engine_at_its_start(model):
    with pytest.raises(RuntimeError, match="chunk_tokens"), engine(model("llama"), {"chunk_tokens": 24}):
        pass

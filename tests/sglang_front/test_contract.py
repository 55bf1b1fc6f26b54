"""What is refused at the start."""

import logging
from types import SimpleNamespace

import pytest

from tests.sglang_front.engines import engine

# isort: split
import sglang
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

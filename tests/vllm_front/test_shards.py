"""`kv_shards`: engines of any tensor-parallel size share their records."""

import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from vllm.v1.kv_cache_interface import KVQuantMode

from kvkeep import SettingsError, UnsupportedError
from kvkeep.core.shares import Cut
from kvkeep.integrations import weight_files
from kvkeep.tiers import record
from kvkeep.tiers.remote.tier import PoolTier
from tests.support.faults import flip, records
from tests.support.kernel import interpret
from tests.vllm_front.engines import configure, prompt
from tests.vllm_front.rig import BLOCK, Rig
from tests.vllm_front.sharded import Heads, ShardedRig
from tests.vllm_front.test_kernel import _triton  # noqa: F401
from tests.vllm_front.test_pool import decode, finish, promise_of
from tests.vllm_front.test_reporting import described, publish

A = prompt(100)
GQA = [Heads(8)] * 2
MLA = [Heads(1, is_latent=True)] * 2
MODELS = {
    "head-major": (GQA, "LBHNC"),
    "token-major": (GQA, "LBNHC"),
    "layers within a block": (GQA, "BLNHC"),
    "heads around the blocks": (GQA, "LHBNC"),
    "keys apart from values": ([Heads(8, backend="ROCM_ATTN")] * 2, "LHBNC"),
    "a head for each share": ([Heads(4)] * 2, "LBNHC"),
    "replicated heads": ([Heads(2)] * 2, "LBNHC"),
    "MLA": (MLA, "LBHNC"),
    "MLA beside heads": ([*MLA, Heads(4)], "BLHNC"),
    "windows": ([Heads(4), Heads(4, window=40)], "LBNHC"),
}


def header_of(path):
    data = path.read_bytes()
    return record.parse(data[: record.head_size(data)])


def content_of(path):
    """All of a record but the time of its save."""
    data = path.read_bytes()
    return replace(header_of(path), saved=0), data[record.head_size(data) :]


@pytest.mark.parametrize("name", MODELS)
def test_every_size_writes_the_same_records_and_reads_those_of_another(config, tmp_path, name):
    written = []
    for tp in (1, 4):
        with ShardedRig(config, *MODELS[name], tp=tp, kv_shards=4, disk=tmp_path / str(tp)) as rig:
            assert rig.ask(A) == 100
        written.append({content_of(path) for path in records(tmp_path / str(tp))})
    assert written[0] == written[1]
    with ShardedRig(config, *MODELS[name], tp=2, kv_shards=4, disk=tmp_path / "1") as rig:
        for _ in range(2):
            assert rig.ask(A, new=20) == 4
            rig.forget()
        assert (rig.counts["hit_tokens/disk"], rig.counts["hit_tokens/ram"]) == (96, 96)


def test_twin_shares_in_another_order_are_caught(config, disk, monkeypatch):
    with ShardedRig(config, GQA, tp=2, kv_shards=2, disk=disk) as rig:
        rig.ask(A)
    monkeypatch.setattr(Cut, "numbers", lambda *_: [1, 0])
    with ShardedRig(config, GQA, kv_shards=2, disk=disk) as rig, pytest.raises(AssertionError, match="wrong bytes"):
        rig.ask(A)


@pytest.mark.usefixtures("_triton")
@pytest.mark.parametrize("name", ["token-major", "keys apart from values"])
def test_the_kernel_cuts_as_it_copies(config, disk, monkeypatch, name):
    work, tokens = interpret(monkeypatch), prompt(40)
    with ShardedRig(config, *MODELS[name], kv_shards=2, disk=disk, copier="kernel") as rig:
        rig.ask(tokens)
        rig.forget()
        assert rig.ask(tokens) == 8
    assert work["to_host"] == work["to_device"] == 2
    with ShardedRig(config, *MODELS[name], tp=2, kv_shards=2, disk=disk, copier="torch") as rig:
        assert rig.ask(tokens) == 8


def test_a_chat_moves_between_sizes_and_chunk_sizes(config, disk):
    known = prompt(70)
    for turn, (tp, chunk_tokens) in enumerate([(2, 64), (1, 64), (4, 32), (1, None)]):
        options = {"tp": tp, "chunk_tokens": chunk_tokens, "ram": 0}
        with ShardedRig(config, *MODELS["windows"], kv_shards=4, disk=disk, **options) as rig:
            request = rig.add(known, new=25)
            rig.run_until(lambda: rig.let_jobs_end() or request.is_finished())  # noqa: B023
            rig.settle()
            assert rig.prefilled[request.request_id] == len(known) - (turn and (len(known) - 6) // BLOCK * BLOCK)
            known = [*request.all_token_ids, *prompt(5, turn)]


@pytest.mark.parametrize(("layers", "shares"), [(GQA, 4), ([Heads(2)], 2), (MLA, 1), ([*MLA, Heads(2)], 3)])
def test_ranks_upload_each_share_once_and_hand_a_prefill_over(config, valkey, monkeypatch, layers, shares):
    written = Counter()

    def write(tier, header, *rest, original=PoolTier.write):
        written[header.part, header.keys] += 1
        return original(tier, header, *rest)

    monkeypatch.setattr(PoolTier, "write", write)
    monkeypatch.setattr(PoolTier, "refresh", lambda self, chunks, *_: [0.0] * len(chunks))  # None sees another's.
    options = {"layout": "BLHNC", "kv_shards": 4, "pool": valkey.url, "chunk_tokens": BLOCK}
    with ShardedRig(config, layers, tp=4, role="kv_producer", **options) as producer:
        promise = promise_of(producer, A)
        producer.settle()
    assert (promise["kvkeep_tokens"], len(written), set(written.values())) == (96, 6 * shares, {1})
    with ShardedRig(config, layers, role="kv_consumer", **options) as consumer:
        assert finish(consumer, decode(consumer, A, promise)) == 4


def test_one_damaged_or_missing_share_is_recomputed_and_mended(config, disk):
    with ShardedRig(config, GQA, tp=4, kv_shards=4, disk=disk) as rig:
        rig.ask(A)
    with ShardedRig(config, GQA, kv_shards=4, disk=disk, ram=0) as rig:
        for harm, computed in (lambda path: flip(path, -1), 100), (lambda path: path.unlink(), 100), (str, 4):
            harm(next(path for path in records(disk) if header_of(path).part == "0/stage 0 share 2 of 4"))
            assert rig.ask(A) == computed
            rig.forget()


def test_nan_in_one_head_keeps_all_shares_out(config, disk):
    class Spoilt(ShardedRig):
        def _forward(self, name, values, tables, *rest):
            super()._forward(name, values, tables, *rest)
            self.caches[0]["1.attn"][tables[0][0], 7, 3, 0] = torch.nan

    with Spoilt(config, GQA, "LBNHC", kv_shards=4, disk=disk) as rig:
        rig.ask(A)
        assert (rig.counts["dropped_saves/not_finite"], records(disk)) == (1, [])


def test_a_block_is_leased_and_published_once_for_all_its_shares(config):
    seen = []
    for settings in {}, {"kv_shards": 4}:
        with ShardedRig(config, GQA, change=publish, **settings) as rig:
            leases = rig.scheduler.connector._scheduler.saver.leases
            rig.add(A)
            rig.scheduler.connector.build_connector_meta = _after(
                rig.scheduler.connector.build_connector_meta, lambda leases=leases: seen.append(leases.count)
            )
            rig.settle()
            assert max(seen) == 6
            assert len(described(rig, "CPU")) == 6


def _after(call, note):
    return lambda *arguments: (call(*arguments), note())[0]


def test_pipeline_stages_keep_their_own_shares(config, disk):
    for options, computed in ({"tp": 2, "pp": 2}, 100), ({"tp": 4, "pp": 2, "replicas": 2}, 4), ({"tp": 2}, 100):
        with Rig(config, "sliding", kv_shards=4, disk=disk, **options) as rig:
            assert rig.ask(A) == computed


def test_other_cuts_layouts_and_whole_records_are_misses(config, disk):
    for layers, layout, settings, computed in [
        (GQA, "LBHNC", {"kv_shards": 8}, 100),
        (GQA, "LBHNC", {"kv_shards": 16}, 4),
        (GQA, "LBHNC", {"kv_shards": 4}, 100),
        (GQA, "LBNHC", {"kv_shards": 4}, 100),
        ([Heads(4, size=8)] * 2, "LBHNC", {"kv_shards": 4}, 100),
        (GQA, "LBHNC", {"kv_shards": 1}, 100),
        (GQA, "LBHNC", {}, 100),
    ]:
        with ShardedRig(config, layers, layout, disk=disk, **settings) as rig:
            assert rig.ask(A) == computed


def test_the_weights_count_whichever_rank_reads_them(model, tmp_path, disk, monkeypatch):
    monkeypatch.setattr(weight_files, "_SLICE", weight_files._BLOCK // 8)
    monkeypatch.setattr(weight_files, "_BLOCK", weight_files._SLICE)
    shutil.copytree(model, tmp_path / "copy")
    shutil.copytree(model, tmp_path / "other")
    flip(tmp_path / "other" / "model.safetensors", weight_files._SLICE + 5)  # The second rank's.
    for folder, tp, computed in (model, 1, 100), (tmp_path / "other", 2, 100), (tmp_path / "copy", 4, 4):
        with ShardedRig(configure(str(folder)), GQA, tp=tp, kv_shards=4, disk=disk) as rig:
            assert rig.ask(A) == computed


def test_named_weights_are_shared_by_their_name(config, disk):
    for name, tp, computed in ("a", 2, 100), ("b", 1, 100), ("a", 1, 4):
        with ShardedRig(config, GQA, tp=tp, kv_shards=2, disk=disk, weights_id=name) as rig:
            assert rig.ask(A) == computed


@pytest.mark.parametrize(
    ("layers", "tp", "kv_shards", "words"),
    [
        (GQA, 4, 2, "2 is not a multiple of the tensor-parallel size, which is 4"),
        (MLA, 2, 3, "3 is not a multiple of the tensor-parallel size, which is 2"),
        (GQA, 1, 3, "8 KV heads cannot be cut into 3 equal shares"),
        (GQA, 2, 12, "8 KV heads cannot be cut into 12 equal shares"),
    ],
)
def test_a_size_that_does_not_fit_is_refused(config, layers, tp, kv_shards, words):
    with pytest.raises(SettingsError, match=f"kv_shards: {words}"):
        ShardedRig(config, layers, tp=tp, kv_shards=kv_shards)


@pytest.mark.parametrize(
    ("layer", "options", "words"),
    [
        (Heads(8, backend="B12X"), {}, r"where Backend \(B12X\) keeps each head"),
        (Heads(8, backend="plugin:FLASH_ATTN"), {}, r"where Backend \(FLASH_ATTN\) keeps each head"),
        (Heads(8, fields=(("kv_quant_mode", KVQuantMode.NVFP4),)), {}, "the format NVFP4"),
        (Heads(2, fields=(("num_head_slots", 2),)), {}, "packs 2 heads into blocks"),
        (Heads(8), {"split": lambda tensor: tensor.chunk(2, -1)}, "not one tensor"),
        (Heads(8, fields=(("num_kv_heads", 8),)), {"tp": 2}, "which of 8 KV heads are this rank's 8"),
    ],
)
def test_a_layout_that_cannot_be_cut_is_refused_by_name(config, layer, options, words):
    with pytest.raises(UnsupportedError, match=rf"kv_shards: the cache of 0\.attn cannot be cut: .*{words}"):
        ShardedRig(config, [layer], kv_shards=2, **options)


def test_a_recurrent_state_is_refused_by_name(config):
    with pytest.raises(UnsupportedError, match=r"kv_shards: the cache of 0\.1\.0 cannot be cut: .*MambaSpec"):
        Rig(config, "mamba", kv_shards=2)

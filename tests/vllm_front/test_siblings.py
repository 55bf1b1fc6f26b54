"""kvkeep as a child of vLLM's `MultiConnector`, and what its role means for clients."""

import dataclasses
import json
from unittest import mock

import pytest
from transformers import GemmaConfig, PaliGemmaConfig, SiglipVisionConfig
from vllm import EngineArgs
from vllm.config import KVTransferConfig, MultiModalConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging

from kvkeep.integrations.vllm.config import combine, transfer_config
from kvkeep.integrations.vllm.scheduler import SchedulerSide
from tests.support.faults import eventually, flip, records
from tests.vllm_front.engines import prompt
from tests.vllm_front.environment import ENGINE
from tests.vllm_front.rig import Rig
from tests.vllm_front.test_serve import metric, server

A = prompt(100)
either_order = pytest.mark.parametrize("is_first", [True, False], ids=["kvkeep first", "kvkeep second"])


class Greeting(base.KVConnectorHandshakeMetadata):
    pass


class Quiet(base.KVConnectorBase_V1, base.SupportsHMA):
    """A connector that stores nothing."""

    greetings = None

    def nothing(self, *_, **__):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = update_state_after_alloc = nothing

    def get_num_new_matched_tokens(self, *_):
        return 0, False

    def build_connector_meta(self, _):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, *_):
        return False, None

    def set_xfer_handshake_metadata(self, metadata):
        self.greetings = {rank: type(greeting) for rank, greeting in metadata.items()}


class Greeter(Quiet):
    """It shakes hands, as NIXL does."""

    def get_handshake_metadata(self):
        return Greeting()


class Failing(Quiet):
    """It claims the first 32 tokens once, for a synchronous load, writes nothing, and reports that after the step."""

    has_claimed = False
    blocks = frozenset()

    def get_num_new_matched_tokens(self, request, held):
        return 0 if self.has_claimed else 32, False

    def update_state_after_alloc(self, request, blocks, external):
        if external:
            self.has_claimed, Failing.blocks = True, set(blocks.get_block_ids()[0][:2])

    def get_block_ids_with_load_errors(self):
        blocks, Failing.blocks = Failing.blocks, frozenset()
        return set(blocks)


def configuration(sibling, role="kv_both"):
    return {"kv_connector": sibling.__name__, "kv_connector_module_path": __name__, "kv_role": role}


def beside(config, sibling, is_first, *arguments, **options):
    """A rig with both connectors, under a configuration written by hand: its outer policy is vLLM's default."""

    def nest(config):
        own = {name: value for name, value in dataclasses.asdict(config.kv_transfer_config).items() if name in names}
        children = [own, configuration(sibling)][:: 1 if is_first else -1]
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config={"connectors": children}
        )

    def keep(stats):
        rig.reports.append(dict(stats))
        stats["counts"] = stats["KVKeepConnector"]["counts"]

    names = transfer_config().keys()
    rig = Rig(config, *arguments, change=nest, **options)
    rig.reports, rig.on_stats = [], keep
    rig.sibling = rig.scheduler.connector.sub_connectors[is_first]
    return rig


@either_order
@pytest.mark.parametrize(("sibling", "greetings"), [(Quiet, {}), (Greeter, {0: Greeting, 1: Greeting})])
def test_it_shares_hits_with_a_lone_connector_and_the_sibling_gets_its_own_handshakes(
    config, disk, is_first, sibling, greetings
):
    with beside(config, sibling, is_first, "sliding", "async", tp=2, disk=disk) as rig:
        for computed in (100, 4):
            assert rig.ask(A) == computed
            rig.forget()
        assert rig.sibling.greetings == greetings
    with Rig(config, "sliding", tp=2, disk=disk) as rig:
        assert rig.ask(A) == 4


@either_order
def test_damage_fails_no_request_and_vllms_logger_shows_it(config, disk, is_first):
    with beside(config, Greeter, is_first, "sliding", disk=disk, ram=0) as rig:
        rig.ask(A)
        rig.forget()
        for path in records(disk):
            flip(path, -1)
        assert rig.ask(A) == 100
    logger, write = KVConnectorLogging(rig.config.kv_transfer_config), mock.Mock()
    for report in rig.reports:
        logger.observe(report)
    logger.log(write)
    assert "'kvkeep_misses_damaged': 1" in write.call_args.args[1]


def test_what_a_sibling_failed_to_load_is_not_kept(config, monkeypatch):
    def run():
        with beside(config, Failing, False, runner="v2") as rig:
            request = rig.add(A, new=3)
            rig.run_until(lambda: rig.let_jobs_end() or request.is_finished())
            rig.devices[0].fence().wait(0)
            rig.errors.clear()  # The first step has read what was never written, and vLLM has computed it again.
            rig.settle()
            rig.forget()
            return rig.ask(A)

    assert run() == 4
    monkeypatch.setattr(SchedulerSide, "_await_sibling", lambda *_: None)
    with pytest.raises(AssertionError, match="wrong bytes"):
        run()


def test_a_prompt_that_the_sibling_hands_over_is_not_waited_for(config, disk):
    with beside(config, Greeter, False, disk=disk, timeout=3600) as rig:
        params = {"do_remote_prefill": True, "kvkeep_tokens": 96}
        assert rig.ask(A, extra_args={"kv_transfer_params": params}) == 100
        assert rig.counts["misses/new"] == 1


@pytest.mark.slow
def test_a_server_with_a_sibling_hits_after_a_pause_and_reports_it(model, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")  # For /pause and /update_weight_version.
    transfer, log = combine(json.dumps(configuration(Greeter)), transfer_config(ram="64MiB")), tmp_path / "log"
    with server(model, json.dumps(transfer), log, "--skip-tokenizer-init", "--block-size", "32") as (session, url):

        def post(path, **body):
            session.post(f"{url}/{path}", json=body, timeout=300).raise_for_status()

        def hit_tokens_after(requests):
            post("v1/completions", prompt=prompt(200), max_tokens=1, temperature=0)
            eventually(lambda: metric(session, url, "kvkeep_lookups_total") == requests)
            post("pause")  # It clears vLLM's own cache, and resets the connector.
            post("resume")
            return metric(session, url, "kvkeep_hit_tokens_total", tier="ram")

        assert [hit_tokens_after(1), hit_tokens_after(2)] == [0, 192]
        post("update_weight_version", new_version="step 1")
        assert [hit_tokens_after(3), hit_tokens_after(4)] == [192, 384]
        eventually(lambda: "'kvkeep_hit_tokens_ram': " in log.read_text())


@pytest.fixture(scope="module")
def embedding_switches(tmp_path_factory):
    """For a transfer configuration: whether clients may send embeddings in place of images, and may leave them out."""
    folder = tmp_path_factory.mktemp("paligemma")
    shape = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    PaliGemmaConfig(
        vision_config=SiglipVisionConfig(**shape, image_size=28, patch_size=14),
        text_config=GemmaConfig(**shape, num_key_value_heads=4, vocab_size=256, max_position_embeddings=512),
        image_token_index=255,
        architectures=["PaliGemmaForConditionalGeneration"],
    ).save_pretrained(folder)

    def switches(transfer, **options):
        options |= {"kv_transfer_config": transfer and KVTransferConfig(**transfer), "skip_tokenizer_init": True}
        with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()):
            media = EngineArgs(str(folder), **options, **ENGINE).create_engine_config().model_config.multimodal_config
        return media.enable_mm_embeds, media.allow_missing_mm_embeddings

    return switches


@pytest.mark.parametrize("role", ["kv_both", "kv_producer", "kv_consumer"])
def test_adding_kvkeep_changes_nothing_that_clients_may_send(embedding_switches, disk, role):
    own = transfer_config(role, disk=disk)
    assert embedding_switches(own) == embedding_switches(None) == (False, False)
    assert embedding_switches(own, enable_mm_embeds=True) == (True, False)
    other = configuration(Quiet, role)
    assert embedding_switches(combine(json.dumps(other), own)) == embedding_switches(other)


def test_a_role_that_switches_embeddings_on_works_with_a_warning(config, log):
    def by_hand(config):
        config.kv_transfer_config.kv_role = "kv_both"
        config.model_config.multimodal_config = MultiModalConfig(enable_mm_embeds=True)

    with Rig(config, change=by_hand) as rig:
        rig.ask(A)
        rig.forget()
        assert rig.ask(A) == 4
    assert "With kv_role=kv_both, vLLM accepts embeddings" in log.text

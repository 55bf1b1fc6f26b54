"""SGLang's HTTP server, started as an operator would: with the flags that a shell gets from `kvkeep sglang-config`."""

import subprocess
import sys

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.sglang_front.engines import engine, prompt, server
from tests.support.faults import eventually

pytestmark = pytest.mark.slow


def test_hits_show_by_tier_in_answers_and_metrics(model, tmp_path):
    ids, disk = prompt(600), tmp_path / "my kv*"
    with engine(model("llama"), {"disk": disk}) as first:
        first.ask(ids)
        first.settle()
    script = 'printf "%s\\n" $("$0" -m kvkeep sglang-config --ram 64MiB --timeout 30 --disk "$1")'
    flags = subprocess.check_output(["sh", "-c", script, sys.executable, disk], text=True).splitlines()

    def metric(name, **labels):
        families = text_string_to_metric_families(requests.get(f"{url}/metrics", timeout=30).text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    with server(model("llama"), *flags, "--enable-metrics") as url:
        body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 2}}
        report = requests.post(f"{url}/generate", json=body, timeout=60).json()["meta_info"]
        assert (report["cached_tokens"], report["cached_tokens_details"]["storage"]) == (592, 592)
        eventually(lambda: metric("kvkeep_hit_tokens_total", tier="disk") == 592)
        assert metric("sglang:cached_tokens_total", cache_source="storage") == 592
        assert metric("kvkeep_job_seconds_count", job="load") == 1

"""Each call has its own report, and none bypasses kvkeep in silence."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvkeep
from tests.support.models import generate, text, tiny


def test_calls_on_threads_each_get_their_own_report():
    def call(length):
        reports = []
        model.generate(text(length, length), max_new_tokens=1, on_report=reports.append)
        both_ended.wait(60)
        assert reports == [kept.last]
        return kept.last.prompt_tokens, kept.last.cached_tokens

    model, both_ended = tiny(), threading.Barrier(2)
    with kvkeep.attach(model, disk="off") as kept, ThreadPoolExecutor(2) as pool:
        generate(model, text(40, 40))
        assert list(pool.map(call, (40, 70))) == [(40, 32), (70, 0)]
        pool.submit(model.generate, text(25, 1), max_new_tokens=1).result()
        assert kept.last.prompt_tokens == 25  # As after a streamed call, which runs on a thread of its own.
        with pytest.raises(TypeError, match="on_report must be a function"):
            generate(model, text(40), on_report=[])


def test_each_kind_of_bypass_is_logged_once_and_counted(caplog):
    model, reports = tiny(), []
    with kvkeep.attach(model, disk="off") as kept:
        for options in ({"use_cache": False}, {"output_hidden_states": True}, {"use_cache": False}, {}):
            generate(model, text(40), on_report=reports.append, **options)
        stats = kept.stats()
    first, second, _, last = (report.reason for report in reports)
    assert (stats.uncached_calls, stats.misses["uncacheable"], last) == ({first: 2, second: 1}, 3, None)
    assert [caplog.text.count(reason) for reason in (first, second)] == [1, 1]


@pytest.mark.slow
@torch.no_grad()
def test_direct_calls_of_a_module_that_is_compiled_as_a_whole_are_logged(caplog):
    model = tiny(num_hidden_layers=1)
    with kvkeep.attach(model, disk="off"):
        out = torch.compile(model, backend="eager", fullgraph=True)(text(40), logits_to_keep=1)
    assert caplog.text.count("compile model.forward instead") == 1
    torch.testing.assert_close(out.logits, model(text(40), logits_to_keep=1).logits)

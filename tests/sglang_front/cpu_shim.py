"""What the tests add to each of SGLang's schedulers: a count of prefilled tokens, kvkeep's log, and a way in."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import traceback
from pathlib import Path
from unittest import mock

import psutil
from sglang.srt.managers import scheduler
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_parallel
from sglang.srt.server_args import prepare_server_args


@contextlib.contextmanager
def steered_by(folder):
    """The ranks meet through a file there: torch's TCP store would listen on every interface."""
    Path(folder, "prefilled").touch()
    variables = {"SHIM_FOLDER": folder, "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/ranks"}
    with mock.patch.dict(os.environ, variables):
        yield Path(folder)


def publish(path, value):
    path.with_suffix(".new").write_bytes(pickle.dumps(value))
    path.with_suffix(".new").rename(path)


def run_child(variables, target, *arguments):
    """Any of SGLang's processes. On a failure it would signal its parent, which after an adoption is a stranger."""

    def report_failure(_, number):
        assert number == signal.SIGQUIT
        Path(variables["SHIM_FOLDER"], "failure").write_text(traceback.format_exc())

    os.environ.clear()
    os.environ.update(variables)
    psutil.Process.send_signal = report_failure
    target(*arguments)


def run_scheduler_process(*arguments, **options):
    from tests.sglang_front import cpu_layers  # noqa: F401

    folder = Path(os.environ["SHIM_FOLDER"])
    logging.getLogger("kvkeep").setLevel(logging.WARNING)
    logging.getLogger("kvkeep").addHandler(logging.FileHandler(folder / "log"))
    forward, take_requests = ModelRunner.forward, scheduler.Scheduler.process_input_requests

    def counted(runner, batch, *rest, **more):
        if batch.forward_mode.is_extend() and not get_parallel().tp_rank:
            with (folder / "prefilled").open("a") as file:
                print(len(batch.input_ids), file=file)
        return forward(runner, batch, *rest, **more)

    def answering(self, requests):
        if (call := folder / f"call-{get_parallel().tp_rank}").exists():
            function, given = pickle.loads(call.read_bytes())
            call.unlink()
            publish(folder / f"answer-{get_parallel().tp_rank}", function(self, *given))
        return take_requests(self, requests)

    ModelRunner.forward, scheduler.Scheduler.process_input_requests = counted, answering
    scheduler.run_scheduler_process(*arguments, **options)


def serve(flags):
    """What `sglang serve` does, with this shim, and with processes that are forked instead of importing it all anew."""
    from sglang.srt.entrypoints.http_server import launch_server

    with mock.patch.object(multiprocessing, "Process", multiprocessing.get_context("fork").Process):
        launch_server(prepare_server_args(list(flags)), run_scheduler_process_func=run_scheduler_process)

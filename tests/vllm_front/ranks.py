"""Start ranks from a server that has imported vLLM and run nothing. A spawned rank spends ten seconds on imports."""

import multiprocessing
import os
from multiprocessing.context import ForkServerContext, ForkServerProcess

multiprocessing.set_forkserver_preload(
    ["tests.vllm_front.cpu_shim", "vllm.v1.executor.multiproc_executor", "vllm.model_executor.models.llama"]
)


class Rank(ForkServerProcess):
    """Like a spawned process, it has the variables that its parent had at its start, and not the server's."""

    def start(self):
        self._variables = dict(os.environ)
        super().start()

    def run(self):
        os.environ.clear()
        os.environ.update(self._variables)
        super().run()


class RankContext(ForkServerContext):
    Process = Rank

"""Show how far a long prefill has come, without slowing it by cutting it into steps."""

import time
from collections.abc import Callable

import torch
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from kvkeep.cli.console import stderr

_QUIET_SECONDS = 1.0
_LINE_SECONDS = 5.0
"""Where standard error is no terminal, a plain line this often replaces the bar."""


class PrefillProgress:
    """Counts tokens as they leave each decoder layer. `total` gives the number of tokens to compute."""

    def __init__(self, model: torch.nn.Module, total: Callable[[], int]) -> None:
        stacks = [module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList)]  # type: ignore[operator]
        self._layers = list(stacks[0]) if stacks else []
        self._hooks = [layer.register_forward_hook(self._advance) for layer in self._layers]
        self._hooks.append(model.get_input_embeddings().register_forward_pre_hook(self._begin))  # type: ignore[operator]
        self._tokens = 0
        self._total = total
        self._done = 0.0
        self._due = time.monotonic() + _QUIET_SECONDS
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        self._bar = Progress(*columns, console=stderr, transient=True, redirect_stdout=False, refresh_per_second=4)
        self._task = self._bar.add_task("")

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self._bar.live.is_started:
            self._bar.stop()

    def _begin(self, embedding: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        """Families disagree on the axes of a layer's output, so a pass is measured by its token ids."""
        self._tokens = inputs[0].numel() if inputs else 0

    def _advance(self, *_: object) -> None:
        self._done += self._tokens / len(self._layers)
        total = max(self._total(), 1)
        label = f"Reading {total:,} tokens"
        self._bar.update(self._task, description=label, completed=self._done, total=total)
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _LINE_SECONDS
            if stderr.is_terminal:
                self._bar.start()
            else:
                stderr.print(f"{label}: {min(self._done / total, 1):.0%}")

"""One call of an attached model: its options, its cached prefill, and the report on it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from kvkeep.core.hints import Hints, read_hints
from kvkeep.core.keys import Keys, check_text
from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.aliases import Aliases
from kvkeep.integrations.transformers.cache_spec import CacheSpec
from kvkeep.integrations.transformers.compiling import uncompiled
from kvkeep.integrations.transformers.handover import blank_for
from kvkeep.integrations.transformers.identity import Identity
from kvkeep.integrations.transformers.kv_buffer import Allocate
from kvkeep.integrations.transformers.managed_cache import ManagedCache
from kvkeep.integrations.transformers.model_inputs import Batch
from kvkeep.integrations.transformers.prefill import Prefill
from kvkeep.integrations.transformers.probe import Prober, Verdict
from kvkeep.integrations.transformers.prompts import DistinctPrompt, distinct_prompts
from kvkeep.integrations.transformers.reports import Report, Reports
from kvkeep.integrations.transformers.saver import Saver
from kvkeep.store.store import Store
from kvkeep.tiers.registry import TIERS


@dataclass
class Shared:
    """What all calls of one attachment use. `salt` and `hints` are for those that give none."""

    store: Store
    prober: Prober
    aliases: Aliases
    reports: Reports
    memory: Allocate
    salt: str | bytes
    hints: Hints
    returned: set[Saver] = field(default_factory=set)

    def namespaces(self, model: Any, identity: Identity, spec: CacheSpec) -> list[bytes]:
        """The namespaces in which to look. The store is told what they are made of."""
        namespaces, fields = self.aliases.namespaces(model, identity), identity.fields | {"front": "attach"}
        for namespace in namespaces:
            self.store.describe(spec.layout, namespace, _label(model), fields)
        return namespaces


class Checked(NamedTuple):
    """A model that can be cached, as it is now."""

    identity: Identity
    spec: CacheSpec
    verdict: Verdict


class Prefilled(NamedTuple):
    """The result of a prefill. `limit` is the last column whose KV can be saved."""

    cache: ManagedCache
    prompts: list[DistinctPrompt]
    outputs: Any
    limit: int


class Call:
    """The part that `generate` and a direct call have in common. It takes kvkeep's keywords out of `arguments`."""

    def __init__(self, shared: Shared, model: Any, arguments: dict[str, Any]) -> None:
        self.model = model
        self.saver = Saver(shared.store, shared.returned)
        self.shared = shared
        self._salt = check_text("salt", arguments.pop("salt", shared.salt))
        self._hints = shared.hints if (given := arguments.pop("hints", None)) is None else read_hints(given)
        self._on_report = arguments.pop("on_report", None)
        if self._on_report is not None and not callable(self._on_report):
            raise TypeError(f"on_report must be a function that takes a report, not {self._on_report!r}")
        self._report: Report | None = None

    def attempt(self, run_cached: Callable[[], Any], count_tokens: Callable[[], int]) -> Any:
        """The outputs of `run_cached`, or None if the model must run as it would without kvkeep. Either is reported."""
        try:
            outputs = run_cached()
        except UnsupportedError as error:
            reason = str(error)
        except (torch.OutOfMemoryError, MemoryError):  # Spare room and whole windows take more than the model would.
            reason = "there was no memory for a cache that can be saved"
        else:
            self._conclude()
            return outputs
        self.ran_uncached(count_tokens(), reason)
        return None

    def ran_uncached(self, tokens: int, reason: str) -> None:
        if self.shared.store.is_open:
            self.shared.store.pass_over(tokens)
        self.shared.reports.count_uncached(reason)
        self._report = Report(tokens, reason=reason, miss="uncacheable")
        self._conclude()

    def publish(self) -> None:
        """Make this call's report the latest, if it has one."""
        if self._report is not None:
            self.shared.reports.publish(self._report)

    def check(self, batch: Batch) -> Checked:
        """Raises UnsupportedError if the model cannot be cached. Rows' adapters share the active one's probe."""
        if not self.shared.store.is_open:
            raise UnsupportedError("the process has forked since the model was attached")
        if batch.images and batch.adapters:
            raise UnsupportedError("the call has both images and adapter_names")
        with batch.adapters.choose(None).applied() if batch.adapters else contextlib.nullcontext():
            return Checked(*self.shared.prober.check(self.model))

    def prefill(
        self,
        checked: Checked,
        batch: Batch,
        target: Any,
        *,
        longest: int = 0,
        room: int = 0,
        step: int | None = None,
        repeats: int = 1,
    ) -> Prefilled:
        """Compute the batch, with room for `room` more columns, up to `longest`. `target` is the model's empty cache.

        After an UnsupportedError, the model can still run its own prefill.
        """
        identity, spec, verdict = checked
        limit = _length_limit(identity, verdict, batch, longest)
        blank = blank_for(target, self.model.config.get_text_config(decoder=True), spec)
        adapters = {batch.adapter(row) for row in range(len(batch.pads))}
        namespaces = {name: self._namespaces(identity, spec, batch, name) for name in adapters}
        stop = min(batch.columns + room, limit)
        layered = verdict.reads_in_turn
        prefill = Prefill(self.model, spec, blank, self.shared.memory, self.saver, stop, step, layered)
        label = _label(self.model)
        make_keys = partial(Keys, spec.layout, salt=self._salt, adapter=batch.variant, model=label, hints=self._hints)

        def find(row: int) -> tuple[Keys, int]:
            tokens, media = batch.tokens[row], batch.media(row)
            sought = len(tokens) - batch.kept + 1  # A lookup leaves one token to compute.
            choices = [make_keys(each, tokens[:sought], media=media) for each in namespaces[batch.adapter(row)]]
            keys, hit = prefill.look_up(choices)
            keys.extend(tokens[sought : len(tokens) - batch.right_pad(row)])
            return keys, hit

        def total(count: Callable[[DistinctPrompt], int]) -> int:
            return sum(count(prompt) * len(prompt.rows) for prompt in prompts) // repeats

        prompts = distinct_prompts(batch, find)
        self.shared.reports.publish(Report(total(lambda p: len(p.keys)), total(lambda p: p.hit)))
        with uncompiled() if identity.has_compiled_parts else contextlib.nullcontext():
            cache, outputs = prefill.run(batch, prompts)
        reused, worst = total(lambda p: p.reused), max(prompts, key=lambda prompt: len(prompt.keys) - prompt.reused)
        tier = "+".join(name for name in TIERS if reused and name in prefill.tiers) or None
        self._report = Report(total(lambda p: len(p.keys)), reused, tier, miss=worst.keys.miss)
        return Prefilled(cache, prompts, outputs, limit)

    def _namespaces(self, identity: Identity, spec: CacheSpec, batch: Batch, adapter: str | None) -> list[bytes]:
        if batch.adapters and adapter is not None:
            with batch.adapters.choose([adapter]).applied():
                identity = self.shared.prober.identify(self.model)
        return self.shared.namespaces(self.model, identity, spec)

    def _conclude(self) -> None:
        self.publish()
        if self._on_report is not None:
            self._on_report(self._report)


def _label(model: Any) -> str:
    return str(model.name_or_path or type(model).__name__)


def _length_limit(identity: Identity, verdict: Verdict, batch: Batch, longest: int) -> int:
    """The last column whose KV can be saved. Raises UnsupportedError if the prompts themselves cannot be."""
    if any(batch.pads) and verdict.padding_refusal:
        raise UnsupportedError(verdict.padding_refusal)
    rope, window = identity.rope_limit, verdict.window_limit
    resume, padding = verdict.resume_limit, verdict.padding_limit
    limits = {
        f"from {rope} tokens on, the model's RoPE depends on the length": rope and rope - 1,
        f"the model may attend beyond its cache's {window}-token window": window,
        f"beyond {resume} tokens, a resumed prefill differs from a whole one": resume,
        f"beyond {padding} columns, padding changes this model's results": padding if any(batch.pads) else None,
    }
    for reason, limit in limits.items():
        if limit is not None and batch.columns > limit:
            raise UnsupportedError(reason)
    return min([max(longest, batch.columns), *filter(None, limits.values())])

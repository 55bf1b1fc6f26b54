"""Serve many requests from one transformers model, on a `PagedCache`."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from kvkeep.core.closing import Closing
from kvkeep.core.digests import digest
from kvkeep.core.hints import DEFAULT_PRIORITY, HintsLike
from kvkeep.core.keys import Tokens
from kvkeep.core.stamps import namespace_id
from kvkeep.engine.paged_kv import Workspace, WorkspaceError, auto_size, page_layout, workspace_tokens
from kvkeep.engine.runner import Pass, Runner
from kvkeep.engine.sampling import Processor, Sampler, Scores, own_stop_tokens
from kvkeep.errors import PagesLostError, RequestTooLargeError, SettingsError, UnsupportedError
from kvkeep.host.interrupts import uninterrupted
from kvkeep.integrations.transformers.identity import Identity, context_length, generating_part
from kvkeep.integrations.transformers.probe import Prober
from kvkeep.paged.cache import PagedCache, Saving, check_count, read_device_size
from kvkeep.paged.prompt import token_array
from kvkeep.paged.scheduler import LayeredScheduler, Request, Schedule, Work
from kvkeep.store.metrics.stats import Stats, counter, gauge
from kvkeep.store.store import Store

log = logging.getLogger("kvkeep")

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(eq=False)
class Completion:
    """One request's answer, which grows with each step until it has a `finish_reason`."""

    prompt_tokens: int
    token_ids: list[int] = field(default_factory=list)
    """The new tokens. A stop token is the last of them."""
    logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    miss: str | None = None
    """Why less of the prompt was reused than could have been."""
    error: str | None = None
    """What went wrong, if the `finish_reason` is `error`."""


@dataclass
class EngineStats(Stats):
    """The store's counters, the requests that were preempted since the start, and the engine's memory."""

    suspended: int = counter("Requests that were preempted, and waited in the tiers.")
    recomputed: int = counter("Requests that were preempted, and computed again.")
    device_bytes: int = gauge("Device memory for pages.")
    workspace_bytes: int = gauge("Device memory for attention's workspace.")


class _BadTokenError(ValueError):
    """A prompt has a token id that the model lacks."""


class _Job(NamedTuple):
    """What the engine keeps for an unfinished request, beside the scheduler's `Request`."""

    completion: Completion
    sampler: Sampler
    stops: frozenset[int]


class Engine(Closing):
    """Continuous batching with prefix reuse. The other keywords are the settings; docs/batching.md lists them all.

    Call it from one thread, except for `cancel`. The model must stay as it is while any request is unfinished.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        device_size: int | str = "auto",
        max_batch_size: int = 8,
        max_step_tokens: int = 512,
        max_attended_tokens: int | None = None,
        schedule: Schedule = "max_utilization",
        save: Saving = "eager",
        kv_dtype: Literal["auto", "fp8"] = "auto",
        **settings: Any,
    ) -> None:
        self._model = generating_part(model, "Engine")
        if kv_dtype not in ("auto", "fp8"):
            raise SettingsError(f"kv_dtype: {kv_dtype!r} is not one of auto, fp8. Example: fp8")
        batch, step = check_count("max_batch_size", max_batch_size), check_count("max_step_tokens", max_step_tokens)
        size = None if device_size == "auto" else read_device_size(device_size)
        self._jobs: dict[Request, _Job] = {}
        self._requests: dict[Completion, Request] = {}
        self._cancelled: list[Completion] = []
        self._namespace: bytes | None = None
        """The model's namespace. It is kept until the next step, so a burst of requests checks the model once."""
        self._listed: dict[bytes, str] = {}
        """By that: the id under which `status` lists it."""
        self._kv_dtype, self._label = kv_dtype, str(self._model.name_or_path or type(self._model).__name__)
        try:
            with uninterrupted():
                self._store = Store(**settings)
            self._prober = Prober(self._store.metadata)
            identity, spec, verdict = self._prober.check(self._model)
            self._spec = spec
            if len(set(identity.devices)) > 1:
                raise UnsupportedError("the model is spread over several devices, and Engine runs on one")
            config, device = self._model.config.get_text_config(decoder=True), self._model.device
            self._vocabulary = self._model.get_input_embeddings().weight.shape[0]
            # Past these limits, KV depends on how a prompt is cut into steps.
            limits = identity.rope_limit, verdict.window_limit, verdict.resume_limit
            self._context = min(filter(None, [context_length(config), *limits]))
            layout = page_layout(spec, kv_dtype == "fp8")
            size = auto_size(layout, device, batch, self._context, step) if size is None else size
            self._cache = PagedCache(
                layout,
                f"transformers engine 1 {kv_dtype}",
                device_size=f"{size}B",
                device=device,
                save=save,
                model=self._label,
                store=self._store,
            )
            self._describe(identity)
            self._scheduler = LayeredScheduler(
                self._cache,
                max_batch_size=batch,
                max_step_tokens=step,
                max_attended_tokens=max_attended_tokens,
                schedule=schedule,
            )
            geometry = self._cache.allocator.geometry
            tokens = workspace_tokens(geometry, batch, self._context, step, max_attended_tokens)
            workspace = Workspace(spec, self._cache, tokens, kv_dtype == "fp8")
            self._sizes = {"device_bytes": geometry.size, "workspace_bytes": workspace.size}
            can_pad = not verdict.padding_refusal and verdict.padding_limit is None
            self._runner: Runner | None = Runner(self._model, spec, self._cache, workspace, can_pad)
        except BaseException:
            if hasattr(self, "_store"):
                self._store.close()
            raise

    def generate(self, prompts: Iterable[Tokens], max_new_tokens: int = 256, **options: Any) -> list[Completion]:
        """Answer all of these prompts, in their order. The keywords are those of `submit`.

        A token id that the model lacks fails its own completion, unless that leaves nothing to run. If a prompt is
        refused for any other cause, none is run.
        """
        completions: list[Completion] = []
        try:
            for index, tokens in enumerate(prompts):
                try:
                    completions.append(self.submit(tokens, max_new_tokens, **options))
                except _BadTokenError as error:
                    completions.append(Completion(len(tokens), finish_reason="error", error=str(error)))
                except (SettingsError, UnsupportedError):
                    raise
                except ValueError as error:
                    error.args = (f"prompt {index}: {error}",)
                    raise
            if completions and all(completion.error for completion in completions):
                raise ValueError(f"prompt 0: {completions[0].error}")
            for completion in completions:
                while completion.finish_reason is None:
                    self.step()
            if failed := [index for index, completion in enumerate(completions) if completion.error]:
                cause = completions[failed[0]].error
                log.warning("%d of %d prompts failed. Prompt %d: %s", len(failed), len(completions), failed[0], cause)
        finally:
            for completion in completions:
                self._finish(completion, "cancelled")
        return completions

    def submit(
        self,
        tokens: Tokens,
        max_new_tokens: int = 256,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        logits_processor: Iterable[Processor] = (),
        stop_token_ids: Tokens | None = None,
        salt: str | bytes = "",
        priority: int = DEFAULT_PRIORITY,
        hints: HintsLike = None,
    ) -> Completion:
        """Queue one request for `step` to work on. It is greedy at a temperature of 0, and stops at the model's own
        stop tokens unless given others. Raises RequestTooLargeError if it can never fit.
        """
        if not self._jobs or self._namespace is None:
            self._namespace = self._current_namespace()
        sampler = Sampler(temperature, top_k, top_p, seed, logits_processor)
        stops = frozenset(token_array(own_stop_tokens(self._model) if stop_token_ids is None else stop_token_ids))
        prompt = self._cache.prompt(self._checked(tokens), salt=salt, adapter=self._namespace)
        prompt.keys.marks = self._listed[self._namespace], prompt.keys.stamp.tenant
        most = min(check_count("max_new_tokens", max_new_tokens), self._context - len(prompt))
        completion = Completion(len(prompt))
        with uninterrupted():
            request = self._scheduler.add(prompt, most, priority=priority, hints=hints)
            self._jobs[request], self._requests[completion] = _Job(completion, sampler, stops), request
        return completion

    def step(self) -> list[Completion]:
        """Run one batch, and return the completions that gained a token or finished. A request on which the
        model raises, or yields NaN, ends alone, with its `error`. An interrupt cancels the requests of that batch.
        """
        if self._runner is None:
            raise RuntimeError("this engine is closed")
        changed = []
        self._namespace = None
        while self._cancelled:
            if (completion := self._cancelled.pop()) in self._requests:
                self._finish(completion, "cancelled")
                changed.append(completion)
        unfinished: dict[Request, Completion] = {}
        try:
            with uninterrupted():
                step = self._scheduler.step()
                unfinished = {work.request: self._jobs[work.request].completion for work in step}
            with torch.inference_mode():
                for rows in self._runner.passes(step):
                    self._run(self._runner, rows)
                    with uninterrupted():
                        for work in rows:
                            completion = unfinished.pop(work.request)
                            completion.cached_tokens, completion.miss = work.request.cached_tokens, work.request.miss
                            if work.samples or completion.error:
                                changed.append(completion)
        except PagesLostError:
            with uninterrupted():
                self._scheduler.recover()
                unfinished = {}
        finally:
            for completion in unfinished.values():
                self._finish(completion, "cancelled")
        return changed

    def cancel(self, completion: Completion) -> None:
        """End a request at the start of the next step. It keeps the tokens that it has. Any thread may call this."""
        self._cancelled.append(completion)

    @property
    def pending(self) -> int:
        """The requests that have not finished."""
        return len(self._jobs)

    def stats(self) -> EngineStats:
        counts = {"suspended": self._scheduler.suspended, "recomputed": self._scheduler.recomputed}
        return EngineStats(**vars(self._store.stats()), **counts, **self._sizes)  # type: ignore[arg-type]

    def flush(self) -> bool:
        """Save what is not saved yet, and wait. Returns False if a stalled tier kept a save from ending."""
        return self._cache.flush()

    def close(self) -> None:
        """Cancel unfinished requests, flush, and free the memory and the threads."""
        try:
            self._close()
        except KeyboardInterrupt:  # It may have come between two steps, each of which can be repeated.
            self._close()
            raise

    def _close(self) -> None:
        self._runner = None
        try:
            for completion in list(self._requests):
                self._finish(completion, "cancelled")
            self._cache.close()
        finally:
            self._store.close()

    def _current_namespace(self) -> bytes:
        """The model's namespace as it is now: its weights or adapters may have changed since the last request."""
        if self._runner is None:
            raise RuntimeError("this engine is closed")
        identity, spec, _ = self._prober.check(self._model)
        if spec.model_dump() != self._spec.model_dump():
            raise UnsupportedError("the model's cache has changed its dtype, shape or device; start a new Engine")
        self._describe(identity)
        return identity.namespace

    def _describe(self, identity: Identity) -> None:
        """Keys take the model's namespace for their adapter. To an operator, each is a namespace of its own."""
        if identity.namespace not in self._listed:
            layout, namespace = self._cache.layout, digest("engine", self._kv_dtype, identity.namespace)
            fields = identity.fields | {"front": "Engine"} | ({"KV dtype": "fp8"} if self._kv_dtype == "fp8" else {})
            self._store.describe(layout, namespace, self._label, fields)
            self._listed = {identity.namespace: namespace_id(namespace, layout)}

    def _checked(self, tokens: Tokens) -> Tokens:
        """A prompt's ids, if the model can take them. Nothing has hashed them yet."""
        try:
            ids = token_array(tokens)
        except ValueError as error:
            if isinstance(error.__context__, OverflowError):  # Such as the -100 of a label.
                raise _BadTokenError(str(error)) from None
            raise
        if len(ids) >= self._context:
            raise RequestTooLargeError(
                f"the prompt has {len(ids):,} tokens, and the model's context holds {self._context:,}, "
                "the answer included",
                len(ids) + 1,
            )
        if (highest := max(ids, default=0)) >= self._vocabulary:
            raise _BadTokenError(f"token {highest} is not in the model's vocabulary of {self._vocabulary:,}")
        return ids

    def _run(self, runner: Runner, rows: list[Work]) -> None:
        """Run one pass. If the model raises, each row runs again alone, to find whose fault it is."""
        outcome: Pass | str
        try:
            outcome = runner.run(rows, self._scheduler.wait_for_layer)
        except (PagesLostError, UnsupportedError, WorkspaceError, TimeoutError):
            raise  # No request is to blame for these.
        except Exception as error:  # The model's code can raise anything. Its traceback holds the pass's memory.
            outcome = f"the model raised {type(error).__name__}: {error}"
        self._scheduler.wait_for_all()
        if isinstance(outcome, Pass):
            scores = Scores(outcome.logits)
            with uninterrupted():
                for row, work in enumerate(rows):
                    if outcome.is_finite[row]:
                        self._advance(work, scores, row)
                    else:
                        runner.erase(work)
                        self._fail(work, "the model has written NaN or infinity to its cache")
        elif len(rows) > 1:
            for work in rows:
                self._run(runner, [work])
        else:
            runner.erase(rows[0])
            self._fail(rows[0], outcome)

    def _advance(self, work: Work, scores: Scores, row: int) -> None:
        """Offer a row's KV to other requests, and give it its next token, if it is due one."""
        completion, sampler, stops = self._jobs[work.request]
        if not work.samples:
            return self._scheduler.complete(work)
        try:
            token, logprob = scores.choose(row, sampler, work.request.tokens)
        except Exception as error:  # So can a caller's processors.
            return self._fail(work, f"no token could be chosen: {error}")
        self._scheduler.complete(work, token)
        completion.token_ids.append(token)
        completion.logprobs.append(logprob)
        if token in stops or work.request.finished:
            self._finish(completion, "stop" if token in stops else "length")
        elif token >= self._vocabulary:  # On a GPU, looking it up would end the whole process.
            self._fail(work, f"the model chose token {token}, which it cannot read back")

    def _fail(self, work: Work, cause: str) -> None:
        """End a request. What it has not completed is neither shared nor saved."""
        completion = self._jobs[work.request].completion
        completion.error = cause
        self._finish(completion, "error")

    def _finish(self, completion: Completion, reason: FinishReason) -> None:
        """End a request, unless it has finished."""
        if completion in self._requests:
            with uninterrupted():
                request = self._requests.pop(completion)
                completion.finish_reason = reason
                del self._jobs[request]
                self._scheduler.finish(request)

"""Put kvkeep between `generate` and the model, and take it out again.

Three things are added to the model instance: a `generate` that opens and closes a call, a `_prefill` that runs it,
and a forward hook that follows its reply. They are plain functions that find their attachment by the model, so a
deep copy or a pickle of an attached model is simply not attached.
"""

import logging
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch

from kvkeep.core.closing import Closing
from kvkeep.core.hints import Hints, HintsLike, read_hints
from kvkeep.core.keys import check_text
from kvkeep.core.layout import check_chunk_tokens
from kvkeep.devices.copiers import choose_path
from kvkeep.errors import UnsupportedError
from kvkeep.host.interrupts import uninterrupted
from kvkeep.host.reserve import Reserve
from kvkeep.integrations.transformers.cache_spec import PAGE_TOKENS
from kvkeep.integrations.transformers.call import Call, Report, repeats
from kvkeep.integrations.transformers.identity import generating_part
from kvkeep.integrations.transformers.model_inputs import read_batch
from kvkeep.integrations.transformers.probe import Prober
from kvkeep.integrations.transformers.saver import Saver
from kvkeep.store.metrics.stats import Stats
from kvkeep.store.store import Store

log = logging.getLogger("kvkeep")

_METHODS = ("generate", "_prefill")
_RESERVE_BYTES = 192 << 20
"""Memory kept ready for the caches of a model on the CPU. A call uses it instead of allocating the usual cache."""

_attached: weakref.WeakKeyDictionary[torch.nn.Module, "Attachment"] = weakref.WeakKeyDictionary()


def attach(model: torch.nn.Module, *, salt: str | bytes = "", hints: HintsLike = None, **settings: Any) -> "Attachment":
    """Make `model.generate`, and pipelines on the model, reuse and keep KV. The other keywords are the settings.

    Calls with different salts share nothing; `generate(..., salt=...)` sets it for one call, and likewise `hints`.
    """
    inner = generating_part(model, "attach")
    if inner in _attached:
        raise ValueError("this model is attached already; close that attachment first")
    return Attachment(inner, check_text("salt", salt), read_hints(hints), settings)


class Attachment(Closing):
    """What `attach` returns. `last` reports on the latest call, from whichever thread."""

    def __init__(self, model: Any, salt: str | bytes, hints: Hints, settings: dict[str, Any]) -> None:
        self.last = Report()
        self._model = weakref.ref(model)
        self._salt = salt
        self._hints = hints
        self._returned: set[Saver] = set()
        self._thread = threading.local()
        self._warned: set[str] = set()
        self._reserve = Reserve(_RESERVE_BYTES)
        try:
            with uninterrupted():
                self._store = Store(**settings)
            self._install(model)
        except BaseException:
            if hasattr(self, "_store"):
                self.close()
            raise

    def flush(self) -> bool:
        """Wait for pending saves. Returns False if a stalled tier kept one from ending by its deadline."""
        return self._store.flush()

    def stats(self) -> Stats:
        return self._store.stats()

    def close(self) -> None:
        """Restore the model, flush, and free the store's threads and memory."""
        try:
            self._close()
        except KeyboardInterrupt:  # It may have come between two steps, each of which can be repeated.
            self._close()
            raise

    def _install(self, model: Any) -> None:
        check_chunk_tokens(self._store.settings.chunk_tokens or PAGE_TOKENS, PAGE_TOKENS)
        for device in {weight.device for weight in model.parameters()}:
            choose_path(device, self._store.settings.copier)  # So that no call has to compile the kernel.
        # A small model has small caches, so it gets no more than the size of its weights.
        self._reserve.warm(sum(weight.nbytes for weight in model.parameters() if weight.is_cpu))
        self._prober = Prober(self._store.metadata)
        try:
            self._prober.check(model)  # Reading the weights and probing now spares the first call.
        except UnsupportedError as error:
            self._ran_uncached(0, str(error))
        with uninterrupted():
            self._replaced = {name: None if _is_ours(model, name) else vars(model).get(name) for name in _METHODS}
            model.generate, model._prefill = MethodType(generate, model), MethodType(_prefill, model)
            self._hook = model.register_forward_hook(_after_forward, with_kwargs=True)
            _attached[model] = self

    def _close(self) -> None:
        with uninterrupted():
            model = self._model()
            if model is not None and _attached.get(model) is self:
                del _attached[model]
                self._hook.remove()
                for name, previous in self._replaced.items():
                    if _is_ours(model, name):
                        delattr(model, name)
                        if previous is not None:
                            setattr(model, name, previous)
            self._reserve.close()
        self._store.close()

    def _current_call(self) -> Call | None:
        return getattr(self._thread, "call", None)

    def _generate(self, original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        salt = check_text("salt", kwargs.pop("salt", self._salt))
        hints = self._hints if (given := kwargs.pop("hints", None)) is None else read_hints(given)
        call = Call(Saver(self._store, self._returned), self._reserve.take, salt, hints, kwargs)
        outer, result = self._current_call(), None
        self._thread.call = call
        try:
            result = original(*args, **kwargs)
            if not call.has_prefilled:
                ids = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
                reason = "assisted, paged and custom generation run prefills of their own"
                self._ran_uncached(_count_tokens(ids, kwargs), reason)
            return result
        finally:
            self._thread.call = outer
            call.finish(result)

    def _try_prefill(self, model: Any, ids: torch.Tensor, config: Any, arguments: dict[str, Any]) -> Any:
        """The outputs of a cached prefill, or None if the model must run its own."""
        call = self._current_call()
        if call is None or call.has_prefilled:
            return None
        call.has_prefilled = True
        try:
            if call.has_own_cache:
                raise UnsupportedError("the call brings a cache of its own")
            if not self._store.is_open:
                raise UnsupportedError("the process has forked since the model was attached")
            checked = self._prober.check(model)
            batch = read_batch(ids, config, arguments)
            return call.prefill(model, *checked, batch, config, arguments, partial(setattr, self, "last"))
        except UnsupportedError as error:
            reason = str(error)
        except (torch.OutOfMemoryError, MemoryError):  # Spare room and whole windows take more than the model would.
            reason = "there was no memory for a cache that can be saved"
        self._ran_uncached(_count_tokens(ids, arguments) // repeats(config), reason)
        return None

    def _ran_uncached(self, tokens: int, reason: str) -> None:
        self.last = Report(tokens, reason=reason, miss="uncacheable")
        if tokens and self._store.is_open:
            self._store.pass_over(tokens)
        if reason not in self._warned:
            self._warned.add(reason)
            log.warning("Running without kvkeep: %s.", reason)


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`generate` of transformers. While kvkeep is attached, it also takes `salt` and `hints`."""
    attachment, original = _attached.get(model), _original(model, "generate")
    return original(*args, **kwargs) if attachment is None else attachment._generate(original, args, kwargs)


def _prefill(
    model: Any, input_ids: torch.Tensor, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    attachment = _attached.get(model)
    outputs = attachment and attachment._try_prefill(model, input_ids, generation_config, model_kwargs)
    return outputs or _original(model, "_prefill")(input_ids, generation_config, model_kwargs, *args, **kwargs)


def _after_forward(model: Any, args: object, kwargs: dict[str, Any], output: object) -> None:
    if (attachment := _attached.get(model)) and (call := attachment._current_call()):
        call.after_forward(kwargs)


def _is_ours(model: Any, name: str) -> bool:
    return getattr(vars(model).get(name), "__func__", None) in (generate, _prefill)


def _original(model: Any, name: str) -> Callable[..., Any]:
    attachment = _attached.get(model)
    return (attachment and attachment._replaced[name]) or MethodType(getattr(type(model), name), model)


def _count_tokens(ids: object, arguments: dict[str, Any]) -> int:
    if (mask := arguments.get("attention_mask")) is not None:
        return int(mask.count_nonzero())
    inputs = ids if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]
    return inputs.shape[:2].numel() if isinstance(inputs, torch.Tensor) else 0

"""Put kvkeep between a model and its callers, and take it out again.

The model instance gets its own versions of a few methods, and a forward hook. They are plain functions that find
their attachment by the model, so a deep copy or a pickle of an attached model is simply not attached.
"""

import threading
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from transformers import DynamicCache

from kvkeep.core.closing import Closing
from kvkeep.core.hints import Hints, HintsLike, read_hints
from kvkeep.core.keys import check_text
from kvkeep.core.layout import check_chunk_tokens
from kvkeep.devices.copiers import choose_path
from kvkeep.errors import UnsupportedError
from kvkeep.host.interrupts import uninterrupted
from kvkeep.host.reserve import Reserve
from kvkeep.integrations.transformers.aliases import Aliases
from kvkeep.integrations.transformers.cache_spec import PAGE_TOKENS
from kvkeep.integrations.transformers.call import Shared
from kvkeep.integrations.transformers.generation import Generation
from kvkeep.integrations.transformers.identity import generating_part
from kvkeep.integrations.transformers.images import ENCODING_STEP
from kvkeep.integrations.transformers.model_inputs import find_cache, in_own_pass
from kvkeep.integrations.transformers.probe import Prober
from kvkeep.integrations.transformers.reports import AttachmentStats, Report, Reports
from kvkeep.integrations.transformers.scoring import score
from kvkeep.store.store import Store

_COMPILED = "direct calls of a module that is compiled as a whole; compile model.forward instead"
_RESERVE_BYTES = 192 << 20
"""Memory kept ready for the caches of a model on the CPU. A call uses it instead of allocating the usual cache."""

_attached: weakref.WeakKeyDictionary[torch.nn.Module, "Attachment"] = weakref.WeakKeyDictionary()


def attach(model: torch.nn.Module, *, salt: str | bytes = "", hints: HintsLike = None, **settings: Any) -> "Attachment":
    """Make `model.generate`, pipelines and `model(ids, logits_to_keep=k)` reuse and keep KV.

    The other keywords are the settings. Calls with different salts share nothing. One call can have its own `salt=`
    and `hints=`, and an `on_report=` function, which is given the report on it.
    """
    inner = generating_part(model, "attach")
    if inner in _attached:
        raise ValueError("this model is attached already; close that attachment first")
    return Attachment(inner, check_text("salt", salt), read_hints(hints), settings)


class Attachment(Closing):
    """What `attach` returns."""

    def __init__(self, model: Any, salt: str | bytes, hints: Hints, settings: dict[str, Any]) -> None:
        self._model = weakref.ref(model)
        self._reports = Reports()
        self._thread = threading.local()
        self._reserve = Reserve(_RESERVE_BYTES)
        try:
            with uninterrupted():
                self._store = Store(**settings)
            self._install(model, salt, hints)
        except BaseException:
            if hasattr(self, "_store"):
                self.close()
            raise

    @property
    def last(self) -> Report:
        """The report on this thread's latest call. The main thread, and one that has made none, see any thread's."""
        return self._reports.last

    def flush(self) -> bool:
        """Wait for pending saves. Returns False if a stalled tier kept one from ending by its deadline."""
        return self._store.flush()

    def stats(self) -> AttachmentStats:
        return AttachmentStats(**vars(self._store.stats()), uncached_calls=self._reports.uncached_calls)

    def close(self) -> None:
        """Restore the model, flush, and free the store's threads and memory."""
        try:
            self._close()
        except KeyboardInterrupt:  # It may have come between two steps, each of which can be repeated.
            self._close()
            raise

    def _install(self, model: Any, salt: str | bytes, hints: Hints) -> None:
        check_chunk_tokens(self._store.settings.chunk_tokens or PAGE_TOKENS, PAGE_TOKENS)
        for device in {weight.device for weight in model.parameters()}:
            choose_path(device, self._store.settings.copier)  # So that no call has to compile the kernel.
        # A small model has small caches, so it gets no more than the size of its weights.
        self._reserve.warm(sum(weight.nbytes for weight in model.parameters() if weight.is_cpu))
        prober, aliases = Prober(self._store.metadata), Aliases(self._store.metadata)
        self._shared = Shared(self._store, prober, aliases, self._reports, self._reserve.take, salt, hints)
        try:
            identity, spec, _ = prober.check(model)  # Reading the weights and probing now spares the first call.
            self._shared.namespaces(model, identity, spec)
        except UnsupportedError as error:
            self._reports.warn(str(error))
            self._reports.publish(Report(reason=str(error), miss="uncacheable"))
        if model._compiled_call_impl is not None:
            self._reports.warn(_COMPILED)
        with uninterrupted():
            names = [name for name in _METHODS if hasattr(type(model), name)]
            self._replaced = {name: None if _is_ours(model, name) else vars(model).get(name) for name in names}
            for name in names:
                setattr(model, name, MethodType(_METHODS[name], model))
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


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`generate` of transformers. While kvkeep is attached, it also takes `salt`, `hints` and `on_report`."""
    original = _original(model, "generate")
    if (attachment := _attached.get(model)) is None:
        return original(*args, **kwargs)
    generation, outer, result = Generation(attachment._shared, model, args, kwargs), _generation(model), None
    try:
        attachment._thread.generation = generation
        result = original(*args, **kwargs)
        return result
    finally:
        attachment._thread.generation = outer
        generation.finish(result)


def _call_impl(model: Any, *args: Any, **kwargs: Any) -> Any:
    """What torch runs when a module is called. It lies outside the hooks, and outside a compiled `forward`."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        _note_compiling(id(model))
        return type(model)._call_impl(model, *args, **kwargs)
    original, outputs = _original(model, "_call_impl"), None
    if (attachment := _attached.get(model)) and not in_own_pass.get():
        generation = _generation(model)
        outputs = generation.check_first_draft(kwargs) if generation else score(attachment._shared, model, args, kwargs)
    return original(*args, **kwargs) if outputs is None else outputs


def _prepare_multimodal_encoder_kwargs_for_generation(model: Any, model_kwargs: dict[str, Any]) -> Any:
    if generation := _generation(model):
        generation.hold_back_images(model_kwargs)
    return _original(model, ENCODING_STEP)(model_kwargs)


def _prefill(
    model: Any, input_ids: torch.Tensor, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    generation = _generation(model)
    outputs = generation and generation.prefill(input_ids, generation_config, model_kwargs)
    return outputs or _original(model, "_prefill")(input_ids, generation_config, model_kwargs, *args, **kwargs)


def _get_candidate_generator(model: Any, *args: Any, **kwargs: Any) -> Any:
    if (generation := _generation(model)) and not args:
        inputs = kwargs["input_ids"], kwargs["generation_config"], kwargs["model_kwargs"]
        generation.begin_assisted(*inputs, by_model=kwargs["generation_config"].prompt_lookup_num_tokens is None)
    return _original(model, "_get_candidate_generator")(*args, **kwargs)


def _update_model_kwargs_for_generation(model: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = _original(model, "_update_model_kwargs_for_generation")(*args, **kwargs)
    if generation := _generation(model):
        generation.after_step(arguments, int(kwargs.get("num_new_tokens", 1)))
    return arguments


def _replicate_for_data_parallel(model: Any) -> Any:
    """A replica is a shallow copy, so these methods would run the original in its place."""
    replica = _original(model, "_replicate_for_data_parallel")()
    for name in _METHODS:
        if _is_ours(replica, name):
            delattr(replica, name)
    return replica


_METHODS: dict[str, Callable[..., Any]] = {
    method.__name__: method
    for method in (
        generate,
        _call_impl,
        _prepare_multimodal_encoder_kwargs_for_generation,
        _prefill,
        _get_candidate_generator,
        _update_model_kwargs_for_generation,
        _replicate_for_data_parallel,
    )
}


def _after_forward(model: Any, args: object, kwargs: dict[str, Any], output: object) -> None:
    # A step on a static cache may be compiled as one graph, hooks and all.
    if type(find_cache(kwargs)) is DynamicCache and (generation := _generation(model)):
        generation.after_forward(kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_compiling(model_id: int) -> None:
    """The compiler runs this once instead of tracing it. The calls of what it builds never reach kvkeep."""
    for model, attachment in list(_attached.items()):
        if id(model) == model_id and _generation(model) is None:
            attachment._reports.warn(_COMPILED)


def _generation(model: Any) -> Generation | None:
    """The call of `generate` that this thread is in."""
    attachment = _attached.get(model)
    return getattr(attachment._thread, "generation", None) if attachment else None


def _is_ours(model: Any, name: str) -> bool:
    return getattr(vars(model).get(name), "__func__", None) is _METHODS[name]


def _original(model: Any, name: str) -> Callable[..., Any]:
    attachment = _attached.get(model)
    return (attachment and attachment._replaced[name]) or MethodType(getattr(type(model), name), model)

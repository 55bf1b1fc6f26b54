"""A direct call of the model that wants only its last logits, as in `model(ids, logits_to_keep=k)`."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from transformers import DynamicCache

from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.adapters import read_row_adapters
from kvkeep.integrations.transformers.call import Call, Checked, Shared
from kvkeep.integrations.transformers.handover import check_target, fill
from kvkeep.integrations.transformers.identity import Identity
from kvkeep.integrations.transformers.images import place_images, take_image_inputs
from kvkeep.integrations.transformers.model_inputs import (
    Batch,
    check_ids,
    count_tokens,
    find_cache,
    make_batch,
    read_batch,
)
from kvkeep.integrations.transformers.probe import Prober


def score(shared: Shared, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The outputs of a direct call, or None if the model must run it whole. Takes kvkeep's keywords out of `kwargs`."""
    call, names = Call(shared, model, kwargs), _parameters(type(model).forward)
    if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
        return None  # The model names the mistake.
    arguments = dict(zip(names, args, strict=False)) | kwargs
    ids = arguments.pop("input_ids", None)
    try:
        return call.attempt(partial(_score, call, ids, dict(arguments)), partial(count_tokens, ids, arguments))
    finally:
        call.saver.finish()


def _score(call: Call, ids: Any, arguments: dict[str, Any]) -> Any:
    model, target = call.model, find_cache(arguments)
    as_dict, use_cache = (_option(model, arguments, name) for name in ("return_dict", "use_cache"))
    batch, is_shifted = _read_call(model, ids, arguments)
    checked = call.check(batch)
    if arguments.get("position_ids") is None:
        _check_own_positions(checked, batch, is_shifted)
    if is_shifted and (target is not None or (use_cache and batch.adapters)):
        raise UnsupportedError("a padded direct call needs position_ids to fill this cache")

    managed, prompts, outputs, _ = call.prefill(checked, batch, target)
    managed.detach()
    call.saver.save_prompts(managed, prompts)
    if target is not None:
        fill(target, managed)
    elif use_cache and is_shifted:
        target = _shifted_cache(model, call.shared.prober, checked.identity, batch)
    elif use_cache:
        call.saver.let_go(managed)
        target = managed.inner
    outputs = type(outputs)(logits=outputs.logits, **{batch.cache_name: target})
    return outputs if as_dict else outputs.to_tuple()


def _read_call(model: Any, ids: Any, arguments: dict[str, Any]) -> tuple[Batch, bool]:
    """The batch, with the positions that `generate` would give, and whether the model's own might count padding."""
    accepted, wanted = _parameters(type(model).forward), arguments.get("logits_to_keep")
    if torch.is_grad_enabled():
        raise UnsupportedError("a direct call may need gradients; make it under torch.no_grad()")
    if "logits_to_keep" not in accepted or wanted is None or (isinstance(wanted, int) and wanted <= 0):
        raise UnsupportedError("a direct call wants the logits of every token; pass logits_to_keep")
    if getattr(model.config.get_text_config(decoder=True), "output_router_logits", False):
        raise UnsupportedError("output_router_logits needs every token to be computed")
    if (target := find_cache(arguments)) is not None:
        check_target(target)
    if not isinstance(ids, torch.Tensor):
        raise UnsupportedError("the inputs are not a batch of token ids")
    check_ids(ids)
    kept, wanted = _read_wanted(wanted, ids.shape[1])

    plain = make_batch(ids, [0] * len(ids), accepted)
    given = {name: value for name, value in arguments.items() if value is not None}
    positions = given.get("position_ids")
    rest = given | {"logits_to_keep": wanted, "use_cache": True}
    inputs = take_image_inputs(model, rest) if positions is None else {}
    batch = read_batch(ids.clone(), model.config, rest, place_images(model, inputs, ids, 1) if inputs else None)
    if (kept := max(kept, batch.kept)) > batch.columns - max(batch.pads):
        raise UnsupportedError("a direct call wants more logits than a row has tokens")
    is_shifted = False
    if positions is None and "position_ids" in accepted:
        usual = make_batch(ids, batch.pads, accepted).arguments["position_ids"]
        positions = model._prepare_position_ids_for_generation(ids, given) if inputs else usual
        batch.arguments["position_ids"] = positions
        is_shifted = any(batch.pads) and positions.ndim == 2  # Multimodal RoPE always heeds the mask.
    adapters = read_row_adapters(model, len(ids))
    return replace(batch, cache_name=plain.cache_name, adapters=adapters, kept=kept), is_shifted


def _read_wanted(wanted: object, columns: int) -> tuple[int, int | torch.Tensor]:
    """How many of the last columns `logits_to_keep` needs, and its value for any pass that ends with them."""
    if isinstance(wanted, int):
        return min(wanted, columns), wanted
    if not isinstance(wanted, torch.Tensor) or wanted.ndim != 1 or wanted.dtype not in (torch.int32, torch.int64):
        raise UnsupportedError("logits_to_keep is neither a count nor a tensor of columns")
    if not len(wanted) or wanted.min() < -columns or wanted.max() >= columns:
        raise UnsupportedError("logits_to_keep names no columns of the inputs")
    from_end = wanted % columns - columns
    return -int(from_end.min()), from_end


def _check_own_positions(checked: Checked, batch: Batch, is_shifted: bool) -> None:
    limit = checked.verdict.shift_limit
    if not checked.verdict.counts_positions:
        raise UnsupportedError("a direct call has no position_ids, and the model's own are not those of generate")
    if is_shifted and limit is not None and batch.columns > limit:
        raise UnsupportedError("a padded direct call has no position_ids, so the padding changes its results")


def _option(model: Any, arguments: dict[str, Any], name: str) -> bool:
    """Take a switch out of the keywords. The configuration has its default."""
    config = model.config.get_text_config(decoder=True) if name == "use_cache" else model.config
    return bool(getattr(config, name, True) if (value := arguments.pop(name, None)) is None else value)


@cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def _shifted_cache(model: Any, prober: Prober, identity: Identity, batch: Batch) -> DynamicCache:
    """The cache that the model writes for a padded batch when it counts the positions itself, unlike any stored KV."""
    kind, mask = model.device.type, batch.arguments["attention_mask"].clone()
    autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
    whole = replace(batch, arguments=batch.arguments | {"attention_mask": mask, "position_ids": None})

    def compute() -> DynamicCache:
        with torch.no_grad(), autocast:
            if prober.identify(model).family != identity.family:
                raise RuntimeError(
                    "the model has changed since the call that returned this cache; give it position_ids"
                )
            filled = DynamicCache(config=model.config.get_text_config(decoder=True))
            whole.run(model, filled, 0, whole.columns)
        return filled

    return _DeferredCache(compute)


class _DeferredCache(DynamicCache):
    """A cache that is computed when it is first used, which most callers that want a few logits never do."""

    def __init__(self, compute: Callable[[], DynamicCache]) -> None:
        self._compute = compute

    def __getattr__(self, name: str) -> Any:
        if name not in vars(DynamicCache()) or "_compute" not in vars(self):
            raise AttributeError(name)
        return self.__getstate__()[name]

    def __getstate__(self) -> dict[str, Any]:
        if "_compute" in vars(self):
            vars(self).update(vars(self._compute()))
            del self._compute
        return vars(self)

"""One call of `generate`, from its start to its return: the steps at which kvkeep takes part in it."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from kvkeep.errors import UnsupportedError
from kvkeep.integrations.transformers.adapters import read_row_adapters
from kvkeep.integrations.transformers.call import Call, Prefilled, Shared
from kvkeep.integrations.transformers.handover import ReplyMirror, check_target, fill
from kvkeep.integrations.transformers.images import FEATURES, encode_all, place_images, take_image_inputs
from kvkeep.integrations.transformers.model_inputs import Batch, count_tokens, find_cache, read_batch
from kvkeep.integrations.transformers.saver import SPARE_TOKENS, ReplyTracker


class Generation:
    """Stands in for the prefill of `generate`, and follows its reply. `arguments` are its keywords."""

    def __init__(self, shared: Shared, model: Any, args: tuple[Any, ...], arguments: dict[str, Any]) -> None:
        self._call = Call(shared, model, arguments)
        self._model = model
        self._ids = args[0] if args else arguments.get("inputs", arguments.get("input_ids"))
        self._given = dict(arguments)
        self._is_custom = arguments.get("custom_generate") is not None
        self._has_prefilled = False
        self._images: dict[str, Any] = {}
        self._assisted: tuple[torch.Tensor, Any, dict[str, Any]] | None = None
        self._pad_token: int | None = None
        self._tracker: ReplyTracker | None = None
        self._mirror: ReplyMirror | None = None

    def hold_back_images(self, arguments: dict[str, Any]) -> None:
        """Keep the images from the vision tower, until the prefill knows which of them it needs."""
        if not self._is_custom and not self._has_prefilled and self._given.get("position_ids") is None:
            self._images = take_image_inputs(self._model, arguments)

    def prefill(self, ids: torch.Tensor, config: Any, arguments: dict[str, Any]) -> Any:
        """The outputs of a cached prefill, or None if the model must run its own."""
        if self._has_prefilled:
            return None
        self._has_prefilled = True
        run = partial(self._prefill, ids, config, arguments)
        outputs = self._call.attempt(run, lambda: count_tokens(ids, arguments) // _repeats(config))
        if outputs is None:
            self._release_images(ids, config, arguments)
        return outputs

    def begin_assisted(self, ids: torch.Tensor, config: Any, arguments: dict[str, Any], *, by_model: bool) -> None:
        """Assisted generation has no prefill: its first pass takes the prompt and a draft. See `check_first_draft`."""
        self._assisted = ids, config, arguments
        if by_model:  # The drafting model is given the images' features too.
            self._release_images(ids, config, arguments)

    def check_first_draft(self, inputs: dict[str, Any]) -> Any:
        """The outputs of a pass with these inputs, if it is the first of assisted generation and can be cached."""
        if self._assisted is None or find_cache(inputs) is not find_cache(self._assisted[2]):
            return None
        (ids, config, arguments), self._assisted, self._has_prefilled = self._assisted, None, True
        run = partial(self._prefill_and_check, ids, config, arguments, inputs)
        outputs = self._call.attempt(run, partial(count_tokens, ids, arguments))
        if outputs is None:
            self._release_images(ids, config, inputs)
        return outputs

    def after_forward(self, inputs: dict[str, Any]) -> None:
        """Follow the reply. Logits processors may run the model too, but on caches of their own, which are ignored."""
        if self._tracker is not None and find_cache(inputs) is self._tracker.cache.inner:
            self._tracker.step(inputs.get("input_ids"))

    def after_step(self, arguments: dict[str, Any], accepted: int) -> None:
        """Follow the reply in a cache that kvkeep does not manage. Unlike `after_forward`, this is never compiled."""
        if self._mirror is not None and find_cache(arguments) is self._mirror.target:
            self._mirror.step(accepted)

    def finish(self, result: Any) -> None:
        """Save what was computed, also after an error or an interrupt, when `result` is None."""
        try:
            if self._tracker is not None:
                self._tracker.finish(cache_is_returned=not isinstance(result, torch.Tensor | None))
            if self._mirror is not None:
                self._mirror.finish(getattr(result, "sequences", result), self._pad_token)
            if result is not None and not self._has_prefilled:
                reason = "paged, custom and some compiled generation run prefills of their own"
                self._call.ran_uncached(count_tokens(self._ids, self._given), reason)
        finally:
            self._tracker = self._mirror = None
            self._call.publish()  # A model that drafts for itself has made other calls within this one.
            self._call.saver.finish()

    def _prefill(self, ids: torch.Tensor, config: Any, arguments: dict[str, Any]) -> Any:
        target = find_cache(arguments)
        if config.is_assistant and (arguments.get(FEATURES) or int(target.get_seq_length())):
            raise UnsupportedError(
                "the model is drafting for another one, and only its first draft from a text is cached"
            )
        batch = self._read_batch(ids, config, arguments, may_record=config.is_assistant)
        if type(target) is not DynamicCache or config.is_assistant or find_cache(self._given) is not None:
            return self._prefill_into(target, batch, config)
        cache, prompts, outputs, limit = self._run(batch, target, config, SPARE_TOKENS)
        arguments[batch.cache_name] = cache.inner
        self._tracker = ReplyTracker(cache, prompts, self._call.saver, limit, self._pad_token)
        return outputs

    def _prefill_and_check(
        self, ids: torch.Tensor, config: Any, arguments: dict[str, Any], inputs: dict[str, Any]
    ) -> Any:
        """Prefill the prompt, and then run the draft as a pass of its own, so that no save can include it."""
        drafted, target, columns = inputs.get("input_ids"), find_cache(inputs), ids.shape[1]
        if any(value for name, value in inputs.items() if name.startswith(("output_", "return_"))):
            raise UnsupportedError("the drafts are made from hidden states, which need every token to be computed")
        batch = self._read_batch(ids, config, arguments, may_record=True)
        if drafted is None or not torch.equal(drafted[:, :columns], ids.to(drafted.device)):
            raise UnsupportedError("the draft does not continue the prompt")
        outputs = self._prefill_into(target, batch, config)
        if extra := drafted.shape[1] - columns:
            longer = {name: inputs.get(name) for name in batch.arguments if name != FEATURES}
            if (mask := batch.arguments.get("attention_mask")) is not None:
                longer["attention_mask"] = torch.nn.functional.pad(mask, (0, extra), value=1)
            else:
                longer.pop("attention_mask", None)
            last = outputs.logits[:, -1:]
            outputs = replace(batch, ids=drafted, arguments=longer, images=None).run(
                self._model, target, columns, columns + extra
            )
            outputs["logits"] = torch.cat([last, outputs.logits], 1)
        return outputs

    def _prefill_into(self, target: Any, batch: Batch, config: Any) -> Any:
        cache, prompts, outputs, limit = self._run(batch, target, config, 0)
        cache.detach()
        fill(target, cache)
        outputs[batch.cache_name] = target
        if config.is_assistant or self._is_custom or (config.num_beams or 1) > 1:
            limit = batch.columns  # What these return is not what the cache holds, or is only a draft.
        self._mirror = ReplyMirror(cache, target, prompts, self._call.saver, limit)
        return outputs

    def _read_batch(self, ids: torch.Tensor, config: Any, arguments: dict[str, Any], *, may_record: bool) -> Batch:
        if (target := find_cache(arguments)) is None or not config.use_cache:
            raise UnsupportedError("the call uses no cache")
        if self._model.config.is_encoder_decoder:
            self._call.shared.prober.check(self._model)  # It has the better reason.
        check_target(target, may_record=may_record)
        images = place_images(self._model, self._images, ids, _repeats(config)) if self._images else None
        batch = read_batch(ids, config, {**arguments, FEATURES: {}} if images else arguments, images)
        if any(batch.right_pads):
            raise UnsupportedError("the prompts are padded on the right, and generate needs padding on the left")
        return replace(batch, adapters=read_row_adapters(self._model, len(ids)))

    def _run(self, batch: Batch, target: Any, config: Any, room: int) -> Prefilled:
        self._pad_token = None if config._pad_token_tensor is None else int(config._pad_token_tensor)
        # After an image, the positions of a reply may not be those that the same text has in a prompt.
        ends_in_image = batch.images is not None and (batch.images.which[:, -1] >= 0).any()
        return self._call.prefill(
            self._call.check(batch),
            batch,
            target,
            longest=0 if ends_in_image else config.max_length - 1,
            room=room,
            step=config.prefill_chunk_size,
            repeats=_repeats(config),
        )

    def _release_images(self, ids: torch.Tensor, config: Any, arguments: dict[str, Any]) -> None:
        if self._images and not arguments.get(FEATURES):
            arguments[FEATURES] = encode_all(self._model, self._images, ids, _repeats(config))


def _repeats(config: Any) -> int:
    """How many rows `generate` makes of each prompt."""
    return int(max(config.num_beams or 1, config.num_return_sequences or 1))

"""The fields of a configuration that cannot change a model's KV, such as `pad_token_id`."""

import inspect
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from types import CodeType

_CANDIDATES = {
    *(f"{kind}_token_id" for kind in ("pad", "eos", "bos", "sep", "unk", "forced_bos", "forced_eos", "decoder_start")),
    *("id2label", "label2id", "problem_type", "finetuning_task", "task_specific_params", "tokenizer_class"),
    *("initializer_range", "return_dict", "output_attentions", "output_hidden_states"),
}
"""Fields that are for `generate`, training or pipelines, unless the model's own code names them."""
_PAD_TOKEN = re.compile(r"pad(ding)?_(token|id|index)")
_SHARED_CODE = re.compile(r"(torch|peft|transformers(?!\.models))\.")


@lru_cache(maxsize=16)
def unused_fields(kinds: frozenset[type]) -> frozenset[str]:
    """Those of a model with these kinds of module. Some models take their positions from the padding token, for one."""
    owners = {owner for kind in kinds for owner in kind.__mro__ if not _SHARED_CODE.match(owner.__module__)}
    return frozenset(_CANDIDATES).difference(*map(_names_in_class, owners))


@cache
def _names_in_class(owner: type) -> frozenset[str]:
    names: set[str] = set()
    for method, member in vars(owner).items():
        function = inspect.unwrap(member.fget if isinstance(member, property) and member.fget else member)
        found = set(_names_in_code(function.__code__)) if inspect.isfunction(function) else set()
        if method == "__init__":  # Nearly all models give it to their embedding, where it only stops a gradient.
            found.discard("pad_token_id")
        elif any(map(_PAD_TOKEN.search, found)):
            found.add("pad_token_id")
        names |= found
    return frozenset(names)


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in_code(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant

"""Turn the options of `clear` into a selection. A name that the folders do not know is a mistake, with the nearest."""

import difflib
import math
import os
import re
import time
from collections.abc import Collection, Iterable, Sequence

from kvkeep.core.durations import parse_duration
from kvkeep.core.stamps import Stamp, tenant_mark
from kvkeep.errors import SettingsError
from kvkeep.tiers.sealed.key import Secret

Salts = str | bytes | Sequence[str | bytes]


def model_labels(model: str, known: Collection[str], place: str | None) -> set[str]:
    """The labels that `model` names. A folder may be typed with a slash at its end, or as a relative path.

    `place` is where the `known` ones are from, or None if there may be others.
    """
    spellings = {os.path.normpath(model), os.path.abspath(os.path.expanduser(model))} if model else set()
    labels = {label for label in known if label == model or (label and os.path.normpath(label) in spellings)}
    if place is not None and known and not labels:
        raise SettingsError(f"model: {place} holds nothing of {model!r}. The nearest is {_nearest(model, known)!r}")
    return labels | {model, *spellings, *(f"{path}/" for path in spellings)}


def namespace_ids(typed: str | Sequence[str], known: Collection[str]) -> set[str]:
    """Each is a whole id, or the start of just one that is `known`."""
    ids = set()
    for text in [typed] if isinstance(typed, str) else typed:
        start = str(text).strip().lower()
        matches = [start] if re.fullmatch("[0-9a-f]{16}", start) else [id_ for id_ in known if id_.startswith(start)]
        if not start or len(matches) != 1:
            cause = "is the start of several ids" if start and matches else "is not an id that `kvkeep status` lists"
            raise SettingsError(f"namespace: {text!r:.80} {cause}. Example: {_nearest(start, known) or '5f' * 8}")
        ids.update(matches)
    return ids


def tenant_marks(salts: Salts, secret: Secret | None) -> set[str]:
    """The tenants' marks with no key, and under this one. No message repeats a salt."""
    listed = [salts] if isinstance(salts, str | bytes) or not isinstance(salts, Iterable) else list(salts)
    if not listed or not all(salt and isinstance(salt, str | bytes) for salt in listed):
        raise SettingsError("salt: it must be text or bytes, and not empty. Example: tenant-7")
    stamps = [Stamp(tenant=tenant_mark(salt)) for salt in listed]
    return {stamp.under(key).tenant for stamp in stamps for key in (b"", secret.stamping if secret else b"")}


def cutoff(older_than: str | float | None) -> float:
    """The time before which a record counts as older."""
    if older_than is None:
        return math.inf
    try:
        seconds = parse_duration(str(older_than))
    except ValueError as error:
        raise SettingsError(f"older_than: {error}") from None
    if not 0 <= seconds < math.inf:
        raise SettingsError(f"older_than: {older_than!r} is not a time of zero or more. Example: 7d")
    return time.time() - seconds


def _nearest(name: str, known: Collection[str]) -> str:
    return next(iter(difflib.get_close_matches(name, known, n=1, cutoff=0)), "")

"""Find the records that must go together, from a tier's links between a block and the records that follow it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

R = TypeVar("R", bound=Hashable)

Followers = Callable[[R], Iterable[R]]


def unshared(records: Sequence[R], places: Sequence[int], followers: Followers[R]) -> list[R]:
    """The records of one sequence past the last point at which another branches off or goes on, the tail first."""
    own, shared = set(records), -1
    for record, place in zip(records, places, strict=True):
        if not own.issuperset(followers(record)):
            shared = place
    return [record for record, place in zip(records, places, strict=True) if place > shared][::-1]


def with_followers(records: Iterable[R], followers: Followers[R]) -> list[R]:
    """These records, each after all that hangs on it."""
    ordered: dict[R, None] = {}
    for record in records:
        family = [record]
        for member in family:
            family += [follower for follower in followers(member) if follower not in ordered]
        ordered.update(dict.fromkeys(reversed(family)))
    return list(ordered)

"""Learn how likely each kind of block is to be used again at each age, and from that what it is worth.

Ages are in units of the tier's capacity, in bins that grow geometrically. Blocks that are still waiting count for the
ages that they have reached, so nothing has to end before it teaches something.
"""

import numpy as np
import numpy.typing as npt

from kvkeep.eviction.policy import UNKNOWN

Floats = npt.NDArray[np.float64]
Ints = npt.NDArray[np.int64]

EDGES = np.concatenate([[0], 2 ** np.arange(-6, 6.1, 0.5)])
BINS = len(EDGES) - 1
_WIDTHS = np.diff(EDGES)
_DISTANCES = np.subtract.outer(np.arange(BINS), np.arange(BINS))
_NEAR, _AROUND = np.exp(-0.5 * (_DISTANCES / 0.7) ** 2), np.exp(-0.5 * (_DISTANCES / 1.5) ** 2)

DOUBT = 5.0
"""The reuses that it takes to move an estimate half of the way from what was assumed to what was seen."""
_RECENT_DOUBT = 15.0


def age_bin(ages: Floats) -> Ints:
    return np.searchsorted(EDGES[:-1], ages, "right") - 1


def exposure(kinds: Ints, ages: Floats, weights: Floats, count: int) -> Floats:
    """For each kind and bin: how many waits passed through it, with a part for those that ended in it."""
    bins = age_bin(ages)
    cells, shape = kinds * BINS + bins, (count, BINS)
    parts = np.minimum((ages - EDGES[bins]) / _WIDTHS[bins], 1)
    ended = np.bincount(cells, weights, count * BINS).reshape(shape)
    beyond = ended.sum(1, keepdims=True) - ended.cumsum(1)
    return np.asarray(beyond + np.bincount(cells, weights * parts, count * BINS).reshape(shape), np.float64)


def hazards(traits: Ints, lasting: Floats, recent: Floats) -> Floats:
    """Reuses for each wait through a bin, by kind: a common curve, times a curve for each of the kind's traits.

    Each trait explains what those before it have left. Its curve stays near 1 until the evidence moves it, so one that
    says nothing about this traffic does little harm. The `recent` reuses and waits then correct the `lasting` ones in
    the same way, which follows a change in the traffic at little cost while there is none.
    """
    # At ages that nothing has reached yet, a small chance is assumed.
    common = (lasting[0].sum(0) @ _NEAR + 0.02) / (lasting[1].sum(0) @ _NEAR + 1)
    rates = np.tile(common, (len(traits), 1))
    for column in traits.T:
        rates *= _correction(column, lasting[0], rates * lasting[1], DOUBT)
    rates[UNKNOWN] = common
    for column in (np.zeros(len(traits), np.int64), *traits.T):
        rates *= _correction(column, recent[0], rates * recent[1], _RECENT_DOUBT)
    return np.asarray(np.maximum(rates, 1e-9))


def _correction(trait: Ints, reuses: Floats, forecast: Floats, doubt: float) -> Floats:
    """For each kind and bin: the reuses of all kinds with the same value of a trait, over those that were forecast."""
    member = np.equal.outer(np.arange(trait.max() + 1), trait).astype(np.float64)
    seen, expected = member @ reuses, member @ forecast
    level = (seen.sum(1, keepdims=True) + doubt) / (expected.sum(1, keepdims=True) + doubt)
    return np.asarray((level * (seen @ _AROUND + doubt) / (level * expected @ _AROUND + doubt))[trait])


def worth_table(rates: Floats) -> Floats:
    """For each kind and each edge of the bins: hits for each unit of room, if kept from there for the best time.

    Looking ahead like this keeps a block that is unlikely to be used soon, but likely to be used a little later.
    """
    left = np.exp(-np.minimum(rates.T.cumsum(0), 30))
    gains = np.maximum(-np.diff(left, axis=0, prepend=1), 1e-30)
    rooms = gains / rates.T * _WIDTHS[:, None]
    best = np.zeros((BINS + 1, len(rates)))
    hits, room = np.zeros_like(gains), np.zeros_like(gains)
    for ahead in range(BINS):
        starts = slice(BINS - ahead)
        hits[starts] += gains[ahead:]
        room[starts] += rooms[ahead:]
        np.maximum(best[starts], hits[starts] / room[starts], out=best[starts])
    return best.T


def worths_at(table: Floats, kinds: Ints, ages: Floats) -> Floats:
    bins = age_bin(ages)
    share = np.minimum((ages - EDGES[bins]) / _WIDTHS[bins], 1)
    return np.asarray(table[kinds, bins] * (1 - share) + table[kinds, bins + 1] * share)

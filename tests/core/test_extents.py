from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from kvkeep.core.extents import ALIGN, Extents, aligned


@given(st.lists(st.one_of(st.integers(1, 6 * ALIGN), st.integers(-9, 0)), max_size=60))
def test_ranges_never_overlap_and_all_come_back(steps):
    extents, taken = Extents(32 * ALIGN), []
    for step in steps:
        if step > 0 and (offset := extents.take(step)) is not None:
            taken.append((offset, step))
        elif step <= 0 and taken:
            extents.give_back(*taken.pop(step % len(taken)))
        bounds = [*sorted(taken), (extents.size, 0)]
        assert all(a % ALIGN == 0 and a + size <= b for (a, size), (b, _) in pairwise(bounds))
        assert extents.used == sum(aligned(size) for _, size in taken)
    for offset, size in taken:
        extents.give_back(offset, size)
    assert extents.take(32 * ALIGN) == 0


def test_a_hole_is_reused_before_untouched_memory():
    extents = Extents(100 * ALIGN)
    first, _ = extents.take(ALIGN), extents.take(ALIGN)
    extents.give_back(first, ALIGN)
    assert extents.take(ALIGN) == first

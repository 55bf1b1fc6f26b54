import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvkeep import Full, Group, Layout
from kvkeep.paged.geometry import Geometry


def plan(sizes, size=0):
    return Geometry.plan(Layout(tuple(Group(Full(), 16, (page,)) for page in sizes)), size)


@pytest.mark.parametrize(
    ("sizes", "pages"), [([737_280], (1,)), ([1 << 20, 5 << 20], (5, 1)), ([2 << 20, 3 << 20], (3, 2))]
)
def test_pages_with_a_small_common_multiple_waste_nothing(sizes, pages):
    geometry = plan(sizes)
    assert geometry.slab_pages == pages
    assert [geometry.stride(group) for group in range(len(sizes))] == sizes


@given(st.lists(st.integers(256, 80_000).map(lambda n: n * 256), min_size=2, max_size=2))
def test_no_page_is_padded_by_more_than_a_sixteenth(sizes):
    geometry = plan(sizes, 10 << 30)
    for group, size in enumerate(sizes):
        assert size <= geometry.stride(group) <= size * 16 / 15
        assert geometry.stride(group) % 256 == 0
        assert geometry.page_count(group) * geometry.stride(group) == geometry.size <= 10 << 30

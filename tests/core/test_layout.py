import pytest

from kvkeep import Full, Group, Layout, SettingsError, State, Window
from kvkeep.core.cover import cover
from kvkeep.core.placement import Span, cells, place
from tests.support.engine import HYBRID


@pytest.mark.parametrize(("segment", "count", "tokens"), [(12288, 60, 256), (32768, 64, 64), (64, 2, 4096)])
def test_auto_chunks_reach_eight_mebibytes_where_they_can(segment, count, tokens):
    assert Layout((Group(Full(), 16, (segment,) * count),)).chunk_tokens(None) == tokens


@pytest.mark.parametrize(("kibibytes", "tokens"), [((1024, 512), 128), ((1024, 128), 256), ((4096, 1024), 64)])
def test_auto_chunks_of_a_smaller_group_stop_at_two_mebibytes(kibibytes, tokens):
    large, small = ((size << 10,) for size in kibibytes)
    layout = Layout((Group(Window(64), 16, large), Group(Full(), 16, small), Group(State(), 16, (8,))))
    assert layout.chunk_tokens(None) == tokens


def test_a_cell_is_a_whole_number_of_every_groups_pages():
    assert HYBRID.chunk_tokens(24) == 24
    with pytest.raises(SettingsError, match=r"chunk_tokens: 12 .* 8 tokens. Example: 16"):
        HYBRID.chunk_tokens(12)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Window(0),
        lambda: Window(4, -1),
        lambda: Group(State(), 0, (1,)),
        lambda: Group(Full(), 4, ()),
        lambda: Layout(()),
    ],
)
def test_impossible_layouts_are_refused(make):
    with pytest.raises(ValueError, match="needs"):
        make()


def test_cells_follow_the_grid_not_the_start_of_the_run():
    assert list(cells(range(3, 10), 4)) == [range(3, 4), range(4, 8), range(8, 10)]


def test_a_span_may_start_and_end_inside_a_chunk():
    assert place(range(4, 8), Span(0, 5, [17, 3, 42, 8]))[1:] == (range(1, 4), (17, 3, 42))
    assert place(range(8, 12), Span(0, 5, [17, 3, 42, 8]))[1:] == (range(1), (8,))


def test_a_span_keeps_its_own_copy_of_a_page_table():
    table = [1, 2]
    span = Span(0, 0, table)
    table[0] = 9
    assert span.pages == (1, 2)


def test_cover_asks_once_for_each_record_and_reports_holes():
    pointers, asked = {1: ("a", 1), 2: ("a", 2), 5: ("b", 0), 6: ("b", 1)}, []
    pieces = cover(range(1, 8), lambda page: asked.append(page) or pointers.get(page))
    assert pieces == [(range(1, 3), "a", 0), (range(3, 5), None, 3), (range(5, 7), "b", 5), (range(7, 8), None, 7)]
    assert asked == [7, 6, 4, 3, 2]

import pytest


@pytest.mark.slow
def test_nothing_public_has_gone_or_changed():
    from tests.compatibility.interface import PINNED, facts  # It imports every front.

    pinned = set(PINNED.read_text().splitlines())
    assert len(pinned) > 100
    assert sorted(pinned - set(facts())) == []

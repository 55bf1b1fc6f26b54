import pytest

from tests.support.paged_machine import run_paged_machine


@pytest.mark.parametrize("examples", [20, pytest.param(150, marks=pytest.mark.slow)])
def test_bytes_and_pages_survive_any_order_of_calls(examples):
    run_paged_machine(examples)

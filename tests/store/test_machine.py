from tests.support.machine import run_machine


def test_bytes_pages_and_leases_survive_any_order_of_events():
    run_machine()

import re

import pytest

from tests.support.faults import start_python

pytestmark = pytest.mark.slow


def campaign(*arguments, sabotage=""):
    with start_python(f"{sabotage}\nfrom tests.chaos.__main__ import main\nmain()", *arguments) as process:
        out, err = process.communicate()
    return process.returncode, out, err


@pytest.mark.parametrize("tiers", [(), ("--shared-ram", "--drives", 2, "--key")], ids=["plain", "shared and sealed"])
def test_a_short_campaign_passes_and_injects_every_kind_of_fault(tiers):
    code, out, err = campaign("--faults", 2000, "--kills", 10, *tiers)
    assert code == 0, err
    rows = re.findall(r"^(\D+?) +([\d,]+) +([\d,]+)$", out, re.MULTILINE)
    assert len(rows) > 20
    assert not [kind for kind, injected, _ in rows if injected == "0"]


SABOTAGE = {
    "wrong bytes": "from kvkeep.tiers import record; record._checksum = lambda *_: b'0' * 32",
    "past its deadline": "from kvkeep.host.threads import Alarms; Alarms.set = lambda *_: None",
    "threads and descriptors": "from kvkeep.host.threads import Alarms; Alarms.close = lambda *_: None",
}


@pytest.mark.parametrize("finding", SABOTAGE)
def test_it_catches_a_build_with_a_guard_switched_off(finding):
    code, _, err = campaign("--seconds", 300, sabotage=SABOTAGE[finding])
    assert (code, finding in err) == (1, True), err

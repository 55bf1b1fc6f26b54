"""Folders that users have must go on hitting. Never change `format_1/`, nor what this file says is in it."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from kvkeep import Full, Group, Keys, Layout, Lease, Span, State, Store, Window, operations
from kvkeep.core.extents import aligned
from kvkeep.devices.simulated import SimulatedDevice
from kvkeep.tiers.record import FORMAT, decode, encode
from tests.support.faults import records

FOLDER = Path(__file__).with_name("format_1")
LAYOUT = Layout((Group(Full(), 4, (24, 8)), Group(Window(6, sinks=1), 4, (16,)), Group(State(), 8, (40,))))
SEQUENCES = {
    "plain": Keys(LAYOUT, "namespace", range(1000, 1025), model="tiny"),
    "salted": Keys(LAYOUT, b"\xff", range(9), salt="tenant", adapter=b"lora", media={5: b"image"}, model="tiny é"),
}


def needed(keys):
    """Each page has the same number on the device as in the sequence."""
    groups = enumerate(LAYOUT.groups)
    return [Span(index, run.start, run) for index, group in groups for run in group.needed(len(keys) - 1)]


def contents(keys, span):
    size = LAYOUT.groups[span.group].page_bytes
    return (np.add.outer(np.array(span.run) * 31, np.arange(size) * 7) + span.group * 101 + len(keys)) % 251


def write_folder(folder):
    with Store(ram=0, disk=folder, disk_size="4MiB", chunk_tokens=16, timeout=60) as store:
        for keys in SEQUENCES.values():
            device = SimulatedDevice(LAYOUT, 8)
            for span in needed(keys):
                device.pages[span.group][span.run] = contents(keys, span)
            store.save(keys, needed(keys), fence=device.fence(), lease=Lease())


@pytest.mark.parametrize("name", SEQUENCES)
def test_it_opens_and_hits(disk, name):
    keys, device = SEQUENCES[name], SimulatedDevice(LAYOUT, 8)
    shutil.copytree(FOLDER, disk)
    with Store(ram=0, disk=disk, timeout=60) as store:
        assert store.lookup(keys) == len(keys) - 1
        load = store.load(keys, needed(keys), fence=device.fence(), lease=Lease())
        assert (store.wait(load), load.complete) == (True, True)
    for span in needed(keys):
        assert np.array_equal(device.pages[span.group][span.run], contents(keys, span))


def test_the_commands_read_it():
    found = operations.status(disk=FOLDER)
    assert (found.cap, [(kept.model, kept.chunks) for kept in found.models]) == (4 << 20, [("tiny", 5), ("tiny é", 3)])
    assert operations.verify(disk=FOLDER).sound


def without_later_fields(path):
    header, chunk = decode(data := np.fromfile(path, np.uint8))
    payload = data[-aligned(len(chunk)) :]
    return encode(replace(header, namespace="", tenant="", saved=0.0), payload) + payload.tobytes()


def test_records_are_written_the_same_way_but_for_fields_that_the_first_release_ignores(disk):
    write_folder(disk)
    new = {path.name: without_later_fields(path) for path in records(disk)}
    old = {path.name: path.read_bytes() for path in records(FOLDER)}
    assert (new == old) == (FORMAT == 1)

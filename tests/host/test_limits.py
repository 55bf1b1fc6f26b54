import pytest

from kvkeep import Store
from kvkeep.host import filesystems
from kvkeep.host.limits import available_memory, memory_limit
from tests.support.engine import LARGE, Engine, sequence

GIB = 1 << 30


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max", "sys/fs/cgroup/memory.current": GIB}, 16),
        (
            {
                "proc/self/cgroup": "0::/pod/task",
                "sys/fs/cgroup/pod/memory.max": 8 * GIB,
                "sys/fs/cgroup/pod/memory.current": 5 * GIB,
                "sys/fs/cgroup/pod/memory.stat": f"active_file {GIB}\ninactive_file {GIB}",
            },
            5,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/\n4:memory:/not/mounted/here",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
                "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
            },
            3,
        ),
    ],
)
def test_available_memory_stays_within_every_cgroup(tmp_path, files, expected):
    write(tmp_path, {"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable:   {16 << 20} kB", **files})
    assert available_memory(tmp_path) == expected * GIB


@pytest.mark.parametrize(
    ("stat", "high", "expected"),
    [
        ({"file": 56, "active_file": 56}, "max", 60),
        ({"active_file": 30, "inactive_file": 20, "slab_reclaimable": 6}, "max", 60),
        ({"active_file": 56, "file_dirty": 5, "file_writeback": 1}, "max", 54),
        ({"file": 56, "shmem": 40, "active_file": 16}, "max", 20),
        ({"active_file": 56}, 62 * GIB, 58),
    ],
)
def test_clean_caches_count_as_available_and_nothing_else_does(tmp_path, stat, high, expected):
    text = "\n".join(f"{name} {size * GIB}" for name, size in stat.items())
    write(tmp_path, {"proc/meminfo": f"MemAvailable: {400 << 20} kB", "proc/self/cgroup": "0::/"})
    files = {"memory.max": 64 * GIB, "memory.high": high, "memory.current": 60 * GIB, "memory.stat": text}
    write(tmp_path / "sys/fs/cgroup", files)
    assert available_memory(tmp_path) == expected * GIB


def test_clean_caches_count_as_available_under_cgroup_v1(tmp_path):
    stat = f"active_file 0\ntotal_active_file {50 * GIB}\ntotal_inactive_file {6 * GIB}\ntotal_dirty {2 * GIB}"
    write(tmp_path, {"proc/meminfo": f"MemAvailable: {400 << 20} kB", "proc/self/cgroup": "4:memory:/"})
    files = {"memory.limit_in_bytes": 64 * GIB, "memory.usage_in_bytes": 60 * GIB, "memory.stat": stat}
    write(tmp_path / "sys/fs/cgroup/memory", files)
    assert available_memory(tmp_path) == 58 * GIB


@pytest.mark.parametrize(("processes", "mebibytes"), [("1", 2), ("2", 1)])
def test_auto_ram_is_a_quarter_divided_among_local_processes(monkeypatch, processes, mebibytes):
    monkeypatch.setattr("kvkeep.settings.available_memory", lambda: 8 << 20)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", processes)
    with Store(disk="off", chunk_tokens=16) as store:
        Engine(LARGE).save(store, sequence(256))
        assert store.stats().ram_bytes == mebibytes << 20


def test_the_deepest_mount_decides_whether_a_folder_is_remote(tmp_path, monkeypatch):
    write(tmp_path, {"mounts": "a / ext4 rw\nb /my\\040share nfs4 rw\nc /my\\040share/local xfs rw"})
    monkeypatch.setattr(filesystems, "_MOUNTS", tmp_path / "mounts")
    paths = ["/my share/kv", "/my share/local/kv", "/my shared"]
    assert [filesystems.network_filesystem(tmp_path / path) for path in paths] == ["nfs4", None, None]


def test_the_memory_limit_is_the_least_of_the_host_and_all_cgroups(tmp_path):
    write(tmp_path, {"proc/meminfo": f"MemTotal: {16 << 20} kB", "proc/self/cgroup": "0::/pod/task"})
    assert memory_limit(tmp_path) == 16 * GIB
    write(tmp_path, {"sys/fs/cgroup/pod/memory.max": 8 * GIB, "sys/fs/cgroup/pod/memory.current": 5 * GIB})
    assert memory_limit(tmp_path) == 8 * GIB


@pytest.mark.parametrize(
    ("ram", "is_shared", "warning"),
    [
        ("4MiB", False, None),
        ("6MiB", True, None),  # What it holds already is not free.
        ("6MiB", False, "ram: 6 MiB is more than the 4 MiB that is free"),
        ("9MiB", False, "ram: 9 MiB is more than the memory limit of 8 MiB"),
        ("9MiB", True, "ram: 9 MiB is more than the memory limit of 8 MiB"),
    ],
)
def test_a_ram_that_cannot_fit_is_warned_of_at_the_start(monkeypatch, caplog, ram_folder, ram, is_shared, warning):
    monkeypatch.setattr("kvkeep.store.assembly.memory_limit", lambda: 8 << 20)
    monkeypatch.setattr("kvkeep.store.assembly.available_memory", lambda: 4 << 20)
    Store(ram=ram, disk="off", ram_folder=ram_folder if is_shared else "off").close()
    assert [message.startswith(warning) for message in caplog.messages] == [True] * bool(warning), caplog.messages

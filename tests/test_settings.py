from pathlib import Path

import pytest

from kvkeep import SettingsError, Store
from kvkeep.settings import load_settings


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("8GiB", 8 << 30),
        ("8 gb", 8 * 10**9),
        ("1.5G", 1_500_000_000),
        ("512Mi", 512 << 20),
        (" 2 tib ", 2 << 40),
        ("64KiB", 65536),
        ("4096B", 4096),
        (1 << 20, 1 << 20),
        ("2097152", 2 << 20),
        (2e9, 2 * 10**9),
        (0, 0),
        ("0", 0),
        ("Auto", None),
    ],
)
def test_sizes_read_as_people_type_them(typed, size):
    assert load_settings(ram=typed).ram == size


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("ram", 8, "needs a unit"),
        ("ram", "0.5", "needs a unit"),
        ("ram", "-1GiB", "not a size"),
        ("ram", "1,5G", "not a size"),
        ("ram", "lots", "not a size"),
        ("ram", True, "not a size"),
        ("ram", "9999999PB", "too large"),
        ("disk_size", 0, "at least 1 MiB"),
        ("disk", "", "not a folder"),
        ("disk", 3, "not a folder"),
        ("policy", "fifo", "not one of lru"),
        ("chunk_tokens", 0, "greater than 0"),
        ("chunk_tokens", "many", "integer"),
        ("timeout", 0, "greater than 0"),
        ("timeout", "nan", "not valid"),
    ],
)
def test_a_bad_value_names_the_setting_the_cause_and_an_example(name, value, cause):
    with pytest.raises(SettingsError, match=rf"^{name}: .*{cause}.*Example: \S"):
        load_settings(**{name: value})


def test_an_unknown_setting_names_the_nearest(monkeypatch):
    with pytest.raises(SettingsError, match=r"disksize: .* disk_size"):
        Store(disksize="1GiB")
    monkeypatch.setenv("KVKEEP_TIMOUT", "1")
    with pytest.raises(SettingsError, match=r"KVKEEP_TIMOUT: .* KVKEEP_TIMEOUT"):
        Store()


@pytest.mark.parametrize("service", ["KVKEEP", "KVKEEP_POOL"])
def test_the_variables_of_a_kubernetes_service_are_no_settings(monkeypatch, service):
    usual = load_settings()
    for name in ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT", "PORT_6379_TCP", "PORT_6379_TCP_ADDR"):
        monkeypatch.setenv(f"{service}_{name}", "6379")
    assert load_settings() == usual


def test_explicit_values_beat_variables(monkeypatch):
    monkeypatch.setenv("KVKEEP_RAM", "1GiB")
    monkeypatch.setenv("KVKEEP_DISK_SIZE", "3GiB")
    monkeypatch.setenv("KVKEEP_TIMEOUT", "")
    settings = load_settings(ram="auto", disk_size=None)
    assert (settings.ram, settings.disk_size, settings.timeout) == (None, 3 << 30, 2)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("KVKEEP_RAM", "8")
    with pytest.raises(SettingsError, match="KVKEEP_RAM"):
        load_settings()


def test_folders(tmp_path, monkeypatch):
    assert load_settings().folder == tmp_path / "cache" / "kvkeep"
    assert load_settings(disk="~/kv").folder == Path.home() / "kv"
    assert load_settings(disk="OFF").folder is None
    monkeypatch.setenv("KVKEEP_DISK", "2024")
    assert load_settings().folder == Path.cwd() / "2024"

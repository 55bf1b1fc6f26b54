import math
from pathlib import Path
from urllib.parse import quote

import pytest

from kvkeep import Hints, SettingsError, Store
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
        ("disk", "true", "which folder"),
        ("disk", ["/a", "off"], "both a folder and off"),
        ("disk", '["/a", "/b"', "JSON list"),
        ("key_file", "ab" * 32, "not be the key itself"),
        ("kv_shards", -2, "greater than 0"),
        ("timeout", "2 fortnights", "not a duration"),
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


def test_an_unknown_keyword_is_an_error_that_names_the_nearest():
    with pytest.raises(SettingsError, match=r"disksize: .* disk_size"):
        Store(disksize="1GiB")


def test_an_unknown_variable_is_one_warning_that_names_the_nearest(monkeypatch, caplog):
    usual = load_settings()
    monkeypatch.setenv("KVKEEP_TIMOUT", "1")
    assert load_settings() == load_settings() == usual
    assert caplog.messages == ["Ignoring the variable 'KVKEEP_TIMOUT': no such setting. The nearest is KVKEEP_TIMEOUT."]


@pytest.mark.parametrize("word", ["off", "False", "NONE", "0", "no", "null", "disabled", " off\r"])
def test_words_for_off_switch_off_all_that_can_be(monkeypatch, word):
    names = "ram", "ram_folder", "disk", "pool", "key_file", "kv_shards", "trace", "weights_id"
    off = load_settings(ram=0, disk="off")
    assert load_settings(**dict.fromkeys(names, word)) == load_settings(**dict.fromkeys(names, False)) == off
    for name in names:
        monkeypatch.setenv(f"KVKEEP_{name.upper()}", word)
    assert load_settings() == off


def test_an_environment_file_from_windows_reads_as_a_clean_one(monkeypatch):
    clean = {"disk": "kv", "ram": "1GiB", "pool": "valkey://host:1", "timeout": "3", "chunk_tokens": "64", "trace": "t"}
    expected = load_settings(**clean)
    assert load_settings(**{name: f"{text}\r" for name, text in clean.items()}) == expected
    for name, text in {**clean, "policy": ""}.items():
        monkeypatch.setenv(f"KVKEEP_{name.upper()}", f"{text}\r")
    assert load_settings() == expected


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("90s", 90), ("1h", 3600), ("1D", 86400), ("250ms", 0.25), ("1h 30m", 5400), (" 1.5 min", 90), ("2", 2), (3, 3)],
)
def test_durations_read_as_people_type_them(typed, seconds):
    assert load_settings(timeout=typed).timeout == Hints(keep_for=typed).keep_for == seconds
    assert load_settings(pool=f"valkey://host?ttl={quote(str(typed))}").pool.options["ttl"] == math.ceil(seconds)


@pytest.mark.parametrize("typed", ["8d", "-1s", "soon", "1y", "inf", "1s" * 50])
def test_a_bad_duration_is_refused_as_a_hint(typed):
    with pytest.raises(SettingsError, match=r"^keep_for: .*Example: 10m"):
        Hints(keep_for=typed)


@pytest.mark.parametrize("service", ["KVKEEP", "KVKEEP_POOL"])
def test_the_variables_of_a_kubernetes_service_are_no_settings(monkeypatch, service):
    usual = load_settings()
    for name in ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT", "PORT_6379_TCP", "PORT_6379_TCP_ADDR"):
        monkeypatch.setenv(f"{service}_{name}", "6379")
    assert load_settings() == usual


def test_only_vllm_takes_kv_shards():
    with pytest.raises(SettingsError, match="kv_shards: only vLLM"):
        Store(kv_shards=2)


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
    assert load_settings().folders == (tmp_path / "cache" / "kvkeep",)
    assert load_settings(disk="~/kv").folders == (Path.home() / "kv",)
    assert load_settings(disk="OFF").folders == ()
    monkeypatch.setenv("KVKEEP_DISK", "2024")
    assert load_settings().folders == (Path.cwd() / "2024",)


def test_several_folders(monkeypatch):
    both = Path("/a"), Path("/b")
    assert load_settings(disk=["/a", Path("/b"), "/a/"]).folders == both
    assert load_settings(disk=["/a"]) == load_settings(disk="/a")
    for one in ("/a,/b", "/a:/b", "/[a]", Path("/none")):
        assert load_settings(disk=one).folders == (Path(one),)
    monkeypatch.setenv("KVKEEP_DISK", '["/a", "/b"]')
    assert load_settings().folders == both

"""`doctor` on the key, and on Mooncake's builds."""

from kvkeep.operations import doctor
from kvkeep.tiers.sealed.key import write_key


def test_doctor_names_the_key_by_its_id_and_finds_one_that_is_exposed_or_unusable(tmp_path, disk):
    def findings(**settings):
        found = doctor(ram=0, **{"disk": disk, **settings})
        assert not key.exists() or key.read_text()[:8] not in repr(found)
        return [(each.level, f"{each.detail} {each.fix}") for each in found if each.name == "key"]

    secret = write_key(key := tmp_path / "key")
    assert [(level, secret.id in text) for level, text in findings(key_file=key)] == [("ok", True)]
    assert "beside the records" in findings(key_file=key, disk=tmp_path)[1][1]
    key.chmod(0o644)
    assert "chmod o=" in findings(key_file=key)[1][1]
    key.unlink()
    assert [(level, "cannot be read" in text) for level, text in findings(key_file=key)] == [("problem", True)]


def test_doctor_finds_builds_of_mooncake_that_overwrite_each_other(tmp_path, monkeypatch):
    def warnings():
        return [each.detail for each in doctor(ram=0, disk="off") if (each.name, each.level) == ("mooncake", "warning")]

    assert warnings() == []
    (folder := tmp_path / "mooncake_transfer_engine_cuda13-0.3.14.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: mooncake-transfer-engine-cuda13\nVersion: 0.3.14\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert ["cuda13 and mooncake-transfer-engine-non-cuda overwrite" in text for text in warnings()] == [True]

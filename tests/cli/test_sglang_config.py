import json

from kvkeep.integrations.sglang.config import sglang_settings


def test_the_engine_reads_back_what_was_given_whatever_its_environment(kvkeep, monkeypatch, tmp_path):
    folders = tmp_path / 'my "kv" [1]*', tmp_path / "né"
    arguments = ["sglang-config", "--ram", "64KiB", "--disk", folders[0], "--disk", folders[1]]
    (_, flags, _), (_, keywords, _) = kvkeep(*arguments), kvkeep(*arguments, "--json")
    config = json.loads(keywords)["unified_cache_external_linker_config"]
    assert json.loads(flags.split()[-1].partition("=")[2]) == config
    monkeypatch.setenv("KVKEEP_RAM", "9G")
    settings = sglang_settings(**config["linker_extra_config"])
    assert (settings.ram, set(settings.folders)) == (65536, set(folders))


def test_there_is_no_disk_by_default(kvkeep):
    config = json.loads(kvkeep("sglang-config", "--json")[1])["unified_cache_external_linker_config"]
    assert not sglang_settings(**config["linker_extra_config"]).folders


def test_after_a_mistake_it_prints_a_flag_that_sglang_refuses(kvkeep):
    for arguments, cause in ((["--ram", "64"], "needs a unit"), (["--kv-shards", "2"], "kv_shards: under SGLang")):
        status, out, err = kvkeep("sglang-config", *arguments)
        assert (status, out) == (2, "--kvkeep-sglang-config-failed\n")
        assert cause in err

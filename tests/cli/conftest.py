import socket

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.commands import command
from tests.support.models import VOCABULARY, WORDS, tiny


@pytest.fixture
def folder(tmp_path):
    """A model that prefers sampling, with one token for each word."""
    model = tiny(max_position_embeddings=128)
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=3.0)
    model.save_pretrained(tmp_path / "model")
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(WORDS)
    return tmp_path


@pytest.fixture
def kvkeep(monkeypatch, capsys, folder):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TRANSFORMERS_SDPA_FORCE_GQA", "0")
    return command(monkeypatch, capsys)


@pytest.fixture
def closed_port():
    """A port on loopback that is ours for the test, and refuses connections."""
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]

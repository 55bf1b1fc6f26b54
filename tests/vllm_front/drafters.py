"""Tiny EAGLE and MTP drafters. Each function gives a model's folder and vLLM's `speculative_config`."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import tiny
from tests.vllm_front.engines import MODELS, save_model

_WIDTH = MODELS["llama"]["hidden_size"]


def eagle(folder, seed=1):
    """The drafter has a folder of its own, and `seed` decides its weights alone."""
    draft = tiny("llama", seed=seed, **{**MODELS["llama"], "num_hidden_layers": 1})
    draft.config.architectures = ["LlamaForCausalLM"]
    draft.config.save_pretrained(folder / "draft")
    weights = {name: each for name, each in draft.model.state_dict().items() if name.startswith("layers.")}
    del weights["layers.0.input_layernorm.weight"]
    save_file(weights | {"fc.weight": torch.randn(_WIDTH, 2 * _WIDTH) / 8}, folder / "draft" / "model.safetensors")
    drafting = {"method": "eagle", "model": str(folder / "draft"), "num_speculative_tokens": 2}
    return save_model(folder / "target"), drafting


def mtp(folder, seed=1):
    """MiMo: a Qwen 2 whose checkpoint also holds the drafter's layer."""
    shape = {**MODELS["llama"], "num_nextn_predict_layers": 1}
    tiny("qwen2", **shape).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["MiMoForCausalLM"]}))
    layer = tiny("qwen2", seed=seed, **shape).model.layers[0].state_dict()
    layer |= {f"{name}_layernorm.weight": torch.ones(_WIDTH) for name in ("token", "hidden", "final")}
    layer["input_proj.weight"] = torch.randn(_WIDTH, 2 * _WIDTH) / 8
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    weights |= {f"model.mtp_layers.0.{name}": each for name, each in layer.items()}
    save_file(weights, folder / "model.safetensors")
    return str(folder), {"method": "mtp", "num_speculative_tokens": 1}

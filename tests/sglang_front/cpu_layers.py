"""Plain torch for the layers that SGLang cannot run on a CPU without its kernels. Each scheduler imports this."""

import sgl_kernel
import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.models import lfm2
from sglang.srt.models.deepseek_common import attention_backend_handler as mla


def _convolve(inputs, states, slot, weight, bias, *, continues=True):
    """One request's (channels, tokens). Its slot of `states` holds the inputs before them."""
    history = torch.cat([states[slot] if continues else torch.zeros_like(states[slot]), inputs], dim=1)
    states[slot] = history[:, inputs.shape[1] :]
    return torch.conv1d(history[None], weight[:, None], bias, groups=len(weight))[0]


def _prefill(inputs, weight, bias, *, query_start_loc, cache_indices, has_initial_state, conv_states, **_):
    requests = zip(inputs.split(query_start_loc.diff().tolist(), 1), cache_indices, has_initial_state, strict=True)
    return torch.cat([_convolve(x, conv_states, slot, weight, bias, continues=on) for x, slot, on in requests], dim=1)


def _decode(inputs, states, weight, bias, *, conv_state_indices, **_):
    requests = zip(inputs, conv_state_indices, strict=True)
    return torch.stack([_convolve(x[:, None], states, slot, weight, bias)[:, 0] for x, slot in requests])


def _reading_the_window(attend):
    """SGLang's torch backend writes a window's KV to that pool's slots, but would read it from the full pool's."""

    def translated(backend, query, output, keys, values, slots, *rest, **options):
        if backend.use_sliding_window_kv_pool and options["sliding_window_size"] is not None:
            slots = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots.flatten().long()).view(slots.shape)
        return attend(backend, query, output, keys, values, slots, *rest, **options)

    return translated


def _unpinned(create):
    return lambda *arguments, pin_memory=False, **options: create(*arguments, **options)


for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
    setattr(TorchNativeAttnBackend, name, _reading_the_window(getattr(TorchNativeAttnBackend, name)))
# SGLang's LoRA pins memory, which needs an accelerator.
torch.tensor, torch.zeros, torch.Tensor.pin_memory = _unpinned(torch.tensor), _unpinned(torch.zeros), lambda t: t
torch.ops.sgl_kernel = sgl_kernel  # A hybrid's backend imports the kernels of all hybrids.
lfm2.causal_conv1d_fn, lfm2.causal_conv1d_update = _prefill, _decode
# torch's attention reads keys from the cache only, so a prefill too must attend to the latent.
mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)

"""Plain torch for the layers that SGLang cannot run on a CPU without its kernels. Each scheduler imports this."""

import sgl_kernel
import torch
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


torch.ops.sgl_kernel = sgl_kernel  # A hybrid's backend imports the kernels of all hybrids.
lfm2.causal_conv1d_fn, lfm2.causal_conv1d_update = _prefill, _decode
# torch's attention reads keys from the cache only, so a prefill too must attend to the latent.
mla.AttentionBackendRegistry.register("torch_native", lambda *_: mla.AttnForwardMethod.MLA)

"""Run the official vLLM wheel on a CPU, by supplying the CPU kernels that it lacks in plain torch.

Use it with `worker_cls="tests.vllm_front.cpu_shim.ShimWorker"` and the variables in `environment.py`. No file of
vLLM is edited. It covers greedy and random sampling with full, sliding and chunked attention, MLA and Mamba-2, without
softcap, ALiBi or attention sinks. The Triton kernels of the V2 runner are vLLM's own, in the interpreter.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F

from tests.vllm_front.environment import NEEDS_TRITON


def slot_mapping(query_starts, positions, table, out, block_size):
    count = int(query_starts[-1])
    request = torch.repeat_interleave(torch.arange(len(query_starts) - 1), query_starts.diff().long())
    positions = positions[:count]
    out[:count] = table[request, positions // block_size].long() * block_size + positions % block_size


def write_kv(key, value, key_cache, value_cache, slots, *_):
    """The caches are [block, head, token, width]."""
    real = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[real] // key_cache.shape[2], slots[real] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[real]
    value_cache[blocks, :, offsets] = value[real]


def attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal, alibi, *rest):
    sliding_window, block_table, softcap, _, sinks, *_ = rest
    assert (causal, alibi, softcap or None, sinks) == (True, None, None, None)
    block_size, starts = key_cache.shape[2], query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        start, stop = starts[row], starts[row + 1]
        if start == stop:
            continue
        past = length - (stop - start)
        first = max(0, past - sliding_window + 1) if sliding_window > 0 else 0
        blocks = block_table[row, : -(-length // block_size)].long()
        k, v = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, first:length] for cache in (key_cache, value_cache)
        )
        distance = torch.arange(past, length)[:, None] - torch.arange(first, length)
        mask = (distance >= 0) & (distance < sliding_window) if sliding_window > 0 else distance >= 0
        q = query[start:stop].transpose(0, 1)[None]
        output[start:stop] = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)[0].transpose(
            0, 1
        )


def mla_decode(out, query, cache, scale, tables, lengths):
    for row, length in enumerate(lengths.tolist()):
        blocks = tables[row, : -(-length // cache.shape[-2])].long()
        latents = cache[blocks].reshape(-1, cache.shape[-1])[:length]
        out[row] = (query[row] @ latents.T * scale).softmax(-1) @ latents[:, : out.shape[-1]]


def conv_update(x, states, weight, bias, activation, rows, query_starts, pad_row):
    """One token for each request. `states` is [block, channel, past token]."""
    window = torch.cat([states[rows.flatten().long()].to(x.dtype), x[..., None]], -1)
    states[rows.flatten().long()] = window[..., 1:].to(states.dtype)
    out = (window * weight).sum(-1) + (0 if bias is None else bias)
    return F.silu(out) if activation else out


def _ssm_step(state, x, dt, A, B, C):
    """`state` is [..., head, channel, N]; `x` and `dt` end in [head, channel]; `B` and `C` end in [group, N]."""
    B, C = (m.repeat_interleave(x.shape[-2] // m.shape[-2], -2).unsqueeze(-2) for m in (B, C))
    state = state * torch.exp(dt[..., None] * A) + (dt * x)[..., None] * B
    return state, (state * C).sum(-1)


def _ssm_output(y, x, D, z):
    y = y if D is None else y + x * D.reshape(x.shape[-2], -1)
    return y if z is None else y * F.silu(z)


def ssm_scan(
    x, dt, A, B, C, chunk_size, out, *, D, z, dt_bias, initial_states, cu_seqlens, cu_chunk_seqlens, **options
):
    """vLLM's own CPU scan cannot return the state at the end of each chunk, which prefill checkpoints need."""
    assert options["dt_softplus"]
    dt, ends, states = F.softplus(dt + dt_bias), set(cu_chunk_seqlens.tolist()), []
    for row, (start, stop) in enumerate(pairwise(cu_seqlens.tolist())):
        state = x.new_zeros(*x.shape[1:], B.shape[-1]) if initial_states is None else initial_states[row]
        for t in range(start, stop):
            state, out[t] = _ssm_step(state, x[t], dt[t, :, None], A.reshape(-1, 1, 1), B[t], C[t])
            if t + 1 == stop or (t + 1 in ends and options["return_intermediate_states"]):
                states.append(state)
    out[:] = _ssm_output(out, x, D, z)
    return torch.stack(states)


def store_checkpoint(checkpoint, chunks, x, conv_states, chunk_states, ssm_states, query_starts, *, state_len):
    for row, offset in enumerate(checkpoint.checkpoint_offsets.tolist()):
        if offset > 0:
            block, end = checkpoint.state_indices[row], query_starts[row] + offset
            conv_states[block, :, :state_len] = x[:, end - state_len : end]
            ssm_states[block] = chunk_states[chunks[row]]


def ssm_update(states, x, dt, A, B, C, D, z, dt_bias, softplus, rows, new_rows, null_row, out, accepted, starts):
    dt = dt if dt_bias is None else dt + dt_bias
    state, y = _ssm_step(states[rows.flatten().long()], x, F.softplus(dt) if softplus else dt, A, B, C)
    states[(rows if new_rows is None else new_rows).flatten().long()] = state.to(states.dtype)
    out[:] = _ssm_output(y, x, D, z)


def sample(logits, seeds):
    """Each row's token, with noise that depends on its seed alone."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
    noise = torch.stack([torch.empty(logits.shape[1]).exponential_(generator=each) for each in generators])
    return (logits - noise.log()).argmax(-1)


def keep_likeliest(logits, counts, shares):
    """Top-k and then top-p, in place."""
    ranked, order = logits.sort(-1, descending=True)
    if counts is not None:
        ranked[torch.arange(logits.shape[1]) >= counts[:, None]] = -torch.inf
    if shares is not None:
        chances = ranked.softmax(-1)
        ranked[chances.cumsum(-1) - chances >= shares[:, None]] = -torch.inf
    logits.scatter_(-1, order, ranked)


def unused(*_):
    raise NotImplementedError


KERNELS = {
    "init_cpu_memory_env": lambda *_: None,
    "compute_slot_mapping_kernel_impl": slot_mapping,
    "get_scheduler_metadata": lambda *_: None,
    "cpu_attn_reshape_and_cache": write_kv,
    "cpu_attention_with_kv_cache": attention,
    "fused_gumbel_argmax": sample,
    "cpu_topk_topp_exact": keep_likeliest,
    "greedy_argmax": lambda logits: logits.argmax(-1).view(-1),
    "mla_decode_kvcache": mla_decode,
    "causal_conv1d_update_cpu_vec": conv_update,
    "selective_state_update_cpu": ssm_update,
    **dict.fromkeys(["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new"], unused),
}
for name, kernel in KERNELS.items():
    setattr(torch.ops._C, name, kernel)

# vLLM looks for the kernels as it is imported.
from vllm.distributed import get_pp_group  # noqa: E402
from vllm.model_executor.layers.mamba import mamba_mixer2  # noqa: E402
from vllm.model_executor.layers.mamba.ops import ssd_combined  # noqa: E402
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding  # noqa: E402
from vllm.v1.worker.cpu_worker import CPUWorker  # noqa: E402

RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
ssd_combined._mamba_chunk_scan_combined_fwd = ssm_scan
mamba_mixer2.store_prefill_checkpoint = store_checkpoint

if NEEDS_TRITON:  # The interpreter spreads the result of comparing two scalars as integers, and then refuses that mask.
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
    from vllm.v1.worker import mamba_utils

    def splat(builder, kind, scalar, original=InterpreterBuilder.create_splat):
        spread = original(builder, kind, scalar)
        return TensorHandle(spread.data.astype(bool), kind.scalar) if kind.scalar.is_bool() else spread

    InterpreterBuilder.create_splat = splat
    mamba_utils._TEMPORAL_TILES = 1  # It copies a state in tiles, which the interpreter runs one by one.


class ShimWorker(CPUWorker):
    """It also counts the tokens that reach the model, for tests to read with `collective_rpc`."""

    computed = 0

    def load_model(self, **options):
        """A later pipeline stage gets its input buffers in the profiling run, which an eager CPU engine skips."""
        super().load_model(**options)
        runner = self.model_runner
        if not get_pp_group().is_first_rank and not NEEDS_TRITON:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, runner.dtype, runner.device
            )

    def execute_model(self, scheduler_output):
        self.computed += scheduler_output.total_num_scheduled_tokens
        return super().execute_model(scheduler_output)

    def computed_tokens(self):
        return self.computed

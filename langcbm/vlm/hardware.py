"""Selects the device, dtype, allocator settings and attention implementation for this machine.

No other module uses `torch.cuda`.
"""

import ctypes
import platform
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_CPU_MEMORY_BUDGET_BYTES = 2 * 10**9
_CPU_ATTENTION_NAME = "langcbm_cpu_eager"


@cache
def has_cuda() -> bool:
    return torch.cuda.is_available()


def get_gpu_count() -> int:
    return torch.cuda.device_count()


def get_device() -> torch.device:
    return torch.device("cuda" if has_cuda() else "cpu")


@cache
def get_dtype() -> torch.dtype:
    """Return bfloat16 if the hardware supports it natively; emulated, it is slower than float32."""
    if has_cuda():
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        is_native = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.bfloat16 if is_native else torch.float32


def create_autocast(device: torch.device) -> torch.autocast:
    """Autocast to `get_dtype()`, as a trainer does, although adapter weights are float32."""
    dtype = get_dtype()
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def has_onednn() -> bool:
    """Return whether the model runs on an x86 CPU with oneDNN, which kernels.py requires."""
    is_x86 = torch.cpu.get_capabilities()["architecture"] == "x86_64"
    return is_x86 and torch.backends.mkldnn.is_available() and not has_cuda()


def has_int8() -> bool:
    """Return whether the int8 kernels can run. Without VNNI their accumulators overflow."""
    capabilities = torch.cpu.get_capabilities()
    return has_onednn() and any(capabilities.get(name) for name in ("avx512_vnni", "avx_vnni"))


def get_memory_budget_bytes() -> int:
    """Return the memory that one batch may use."""
    return torch.cuda.mem_get_info()[0] // 2 if has_cuda() else _CPU_MEMORY_BUDGET_BYTES


def get_peak_memory_bytes() -> int:
    """Return this process's peak GPU allocation, or without a GPU its peak resident set size."""
    if has_cuda():
        return torch.cuda.max_memory_allocated()
    import resource  # Windows lacks this module

    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def reset_peak_gpu_memory() -> None:
    if has_cuda():
        torch.cuda.reset_peak_memory_stats()


def release_cached_memory() -> None:
    """Release the unused blocks of torch's GPU allocator. Without a GPU this does nothing."""
    torch.cuda.empty_cache()


def disable_malloc_trim() -> None:
    """Stop glibc from returning each large tensor to the OS, which costs a sixth of CPU time."""
    if platform.libc_ver()[0] == "glibc" and not has_cuda():
        for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, 2 * 10**9)


def use_cpu_eager_attention(model: Any) -> None:
    """Replace torch's fused attention kernel, which is slow for short sequences on a CPU."""
    AttentionInterface.register(_CPU_ATTENTION_NAME, _compute_attention)
    AttentionMaskInterface.register(_CPU_ATTENTION_NAME, eager_mask)
    model.set_attn_implementation(_CPU_ATTENTION_NAME)


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    """Map (batch, heads, length, head size) to (batch, length, heads, head size).

    The query heads of one key head are concatenated, so no key is copied for each query head.
    """
    batch_size, head_count, length, head_size = query.shape
    grouped = query.reshape(batch_size, key.shape[1], -1, head_size)
    scores = ((grouped * scaling) @ key.contiguous().mT).view(batch_size, head_count, length, -1)
    if attention_mask is not None:
        scores = scores + attention_mask
    weights = scores.softmax(-1).view(*grouped.shape[:3], -1)
    return (weights @ value).view(query.shape).transpose(1, 2), None

"""This machine's processor, and what it offers oneDNN, TensorFlow's library of products and convolutions."""

import functools
import os
import platform
from contextlib import suppress
from pathlib import Path

BELOW_AVX512 = {"SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2"}


@functools.cache
def _cpuinfo(field: str) -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            key, _, value = line.partition(":")
            if key.strip() == field:
                return value.strip()
    return ""


def name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def _flags() -> set[str]:
    return set(_cpuinfo("flags").split())


def lacks_avx512() -> bool:
    """Whether this is an x86 processor on which oneDNN cannot, or may not, use AVX-512."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
    return "sse2" in _flags() and ("avx512bw" not in _flags() or limit in BELOW_AVX512)


def multiplies_bfloat16() -> bool:
    return not lacks_avx512() and not _flags().isdisjoint({"avx512_bf16", "amx_bf16"})

"""What this machine's processor offers oneDNN, TensorFlow's library of products and convolutions."""

import functools
import os
from contextlib import suppress
from pathlib import Path

BELOW_AVX512 = {"SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2"}


@functools.cache
def _flags() -> frozenset[str]:
    with suppress(OSError):
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    return frozenset()


def lacks_avx512() -> bool:
    """Whether this is an x86 processor on which oneDNN cannot, or may not, use AVX-512."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
    return "sse2" in _flags() and ("avx512bw" not in _flags() or limit in BELOW_AVX512)


def multiplies_bfloat16() -> bool:
    return not lacks_avx512() and not _flags().isdisjoint({"avx512_bf16", "amx_bf16"})

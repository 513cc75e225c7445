"""The most FLOPs that a GPU's maker says it can do in a second, which MFU is a share of."""

import re
from typing import NamedTuple

import torch


class _Peaks(NamedTuple):
    """Dense TFLOP/s. The makers' headline figures are for sparse matrices, and twice these."""

    half: float
    tf32: float
    fp32: float


# By the words in a device's name. The first that matches counts.
_PEAKS = {
    r"A[18]00": _Peaks(312, 156, 19.5),
    r"A10": _Peaks(125, 62.5, 31.2),
    r"A40": _Peaks(149.7, 74.8, 37.4),
    r"L4": _Peaks(121, 60, 30.3),
    r"L40S": _Peaks(362, 183, 91.6),
    r"H[18]00 PCIe": _Peaks(756, 378, 51),
    r"H[128]00 NVL": _Peaks(835, 417, 60),
    r"H[128]00|GH200": _Peaks(989, 494, 67),
    r"B[23]00": _Peaks(2250, 1125, 75),
    r"GB[23]00": _Peaks(2500, 1250, 80),
    r"MI3(00|25)X": _Peaks(1307, 654, 163),
}


def peak_flops(name: str, dtype: torch.dtype) -> float | None:
    """For matmuls in `dtype`. None for a GPU that is not listed, or for a slice of one."""
    peaks = next((peaks for words, peaks in _PEAKS.items() if re.search(rf"\b({words})\b", name)), None)
    if peaks is None or "MIG" in name or dtype.itemsize > 4:
        return None
    if dtype != torch.float32:
        return 1e12 * peaks.half
    return 1e12 * (peaks.tf32 if torch.backends.cuda.matmul.fp32_precision == "tf32" else peaks.fp32)

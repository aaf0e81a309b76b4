"""The hardware and package versions that a result was measured with."""

import importlib.metadata
import platform
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import cpuinfo
import numpy as np
import onnxruntime as ort
import PIL

from toolkit import __version__
from toolkit.records.bench_results import Environment
from toolkit.records.machine import count_usable_cores
from toolkit.records.nvidia import query_gpu
from toolkit.runtime.backends import Backend

# The instruction sets that affect kernel selection.
INSTRUCTION_SETS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8", "asimd", "asimddp", "i8mm")


def detect_environment(backends: Iterable[Backend] = ()) -> Environment:
    """This machine's environment, including the versions of the packages that `backends` use."""
    versions = {package: importlib.metadata.version(package) for backend in backends for package in backend.packages}
    return replace(_detect_base_environment(), versions=_detect_base_environment().versions | versions)


@cache
def _detect_base_environment() -> Environment:
    cpu_info = cpuinfo.get_cpu_info()
    # Virtual machines often report one brand string for all CPU generations, so append the family and model.
    generation = f" (family {cpu_info['family']}, model {cpu_info.get('model', 0)})" if "family" in cpu_info else ""
    return Environment(
        processor=f"{cpu_info.get('brand_raw') or platform.machine()}{generation}",
        instruction_sets=tuple(name for name in INSTRUCTION_SETS if name in cpu_info.get("flags", ())),
        cores=count_usable_cores(),
        gpu=next(iter(query_gpu("name")), None),
        system=f"{platform.system()} {platform.machine()}",
        versions={
            "toolkit": __version__,
            "onnxruntime": ort.__version__,
            "numpy": np.__version__,
            "pillow": PIL.__version__,
            "python": platform.python_version(),
        },
    )

"""Downloads a CUDA build of torch without NVIDIA's libraries, and the headers that the driver is compiled against."""

import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nullcuda"
_COMPILER_HEADERS = "nvidia-cuda-crt==13.0.88"  # the headers of every runtime include these

# Where the headers lie, once unpacked. A runtime of CUDA 12 has a folder of its own, which must come first.
INCLUDE_FOLDERS = ("nvidia/cuda_runtime/include", "nvidia/cu13/include")


class Release(NamedTuple):
    """What a release of torch was built with."""

    runtime_version: int
    cudnn_version: int
    runtime_headers: str


RELEASES = {
    "2.6.0": Release(12040, 90100, "nvidia-cuda-runtime-cu12==12.4.127"),
    "2.8.0": Release(12080, 91002, "nvidia-cuda-runtime-cu12==12.8.90"),
    "2.11.0": Release(13000, 91900, "nvidia-cuda-runtime==13.0.96"),
    "2.14.1": Release(13000, 92400, "nvidia-cuda-runtime==13.0.96"),
}


def unpacked(version: str) -> Path:
    """A folder for PYTHONPATH, which has this version of torch."""
    site = _CACHE / version
    for headers in (RELEASES[version].runtime_headers, _COMPILER_HEADERS):
        _unpack_once(headers, site / f"unpacked-{headers}", wanted=lambda name: "/include/" in name)
    # With `==`, pip would prefer a +cpu build, if it found one. cuda_linalg is large, and only loaded on demand.
    _unpack_once(f"torch==={version}", site / "unpacked", wanted=lambda name: "cuda_linalg" not in name)
    return site


def _unpack_once(requirement: str, marker: Path, wanted: Callable[[str], bool]) -> None:
    if marker.exists():
        return
    print(f"nullcuda: unpacking {requirement} into {marker.parent} (once)", file=sys.stderr)
    with tempfile.TemporaryDirectory() as downloads:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
        subprocess.run([*download, "--dest", downloads, requirement], check=True)
        [path] = Path(downloads).glob("*.whl")
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(marker.parent, [name for name in wheel.namelist() if wanted(name)])
    marker.touch()

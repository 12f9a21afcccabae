"""Compiles csrc/ once for each version of the sources, of torch and of Python, and loads it ahead of torch."""

import ctypes
import fcntl
import hashlib
import importlib.machinery
import importlib.util
import os
import runpy
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

_MODULE = "fakecuda._native"
_SOURCES = Path(__file__).resolve().parents[2] / "csrc"
_FLAGS = ["-std=c++20", "-O1", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"]
_TORCH_LIBRARIES = ["c10", "torch_cpu", "torch_python"]


def load(torch_folder: str) -> None:
    torch = Path(torch_folder)
    version = runpy.run_path(str(torch / "version.py"))
    if version.get("cuda") or version.get("hip"):
        raise ImportError(f"fakecuda needs a CPU-only build of torch, not {version['__version__']}")
    library = _path_in_cache(version["__version__"], version["git_version"])
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with open(library.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():  # another process may have built it meanwhile
                _compile(torch, library)

    # Loading torch's libraries by path keeps the cached build free of paths.
    ctypes.CDLL(str(torch / "lib" / "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
    for name in _TORCH_LIBRARIES:
        ctypes.CDLL(str(torch / "lib" / f"lib{name}.so"))
    loader = importlib.machinery.ExtensionFileLoader(_MODULE, str(library))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_MODULE, loader, origin=str(library)))
    sys.modules[_MODULE] = module
    loader.exec_module(module)


def _path_in_cache(torch_version: str, torch_commit: str) -> Path:
    """The name holds a hash of the sources, so checkouts that differ share the folder safely."""
    key = hashlib.sha256(repr((_FLAGS, torch_commit, sys.implementation.cache_tag)).encode())
    for source in sorted(_SOURCES.iterdir()):
        key.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "fakecuda" / f"torch-{torch_version}-{key.hexdigest()[:16]}.so"


def _compile(torch: Path, library: Path) -> None:
    print(f"fakecuda: compiling {library} (once)", file=sys.stderr, flush=True)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    includes = ["-isystem", str(torch / "include"), "-isystem", sysconfig.get_path("include")]
    torch_libraries = ["-L", str(torch / "lib"), *(f"-l{name}" for name in _TORCH_LIBRARIES)]
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        objects = {source: Path(scratch, f"{source.stem}.o") for source in _SOURCES.glob("*.cpp")}
        jobs = [
            subprocess.Popen([*compiler, *_FLAGS, *includes, "-c", source, "-o", output])
            for source, output in objects.items()
        ]
        statuses = [job.wait() for job in jobs]
        linked = Path(scratch, library.name)
        if any(statuses) or subprocess.call([*compiler, "-shared", *objects.values(), "-o", linked, *torch_libraries]):
            raise ImportError("fakecuda: compilation failed, see the messages above")
        linked.replace(library)  # at once, so that no process loads half a file

"""Builds stand-ins for NVIDIA's libraries, with every symbol that torch needs of them.

A symbol `name` jumps to the function `null_impl_name` in driver/, if there is one. Any other returns 0, for success.
"""

import collections
import re
import subprocess
import zlib
from pathlib import Path

from wheels import INCLUDE_FOLDERS, Release

_DRIVER = Path(__file__).with_name("driver")
_PREFIX = "null_impl_"
_NVIDIA_TAG = re.compile("NVSHMEM|lib(cu|nv|nccl)")
_NVIDIA_NAME = re.compile("cu[A-Z]|cusparseLt|cupti|nccl|nvshmem|nvtx")

Symbols = dict[str, set[str]]  # by version tag; "" for those that have none


def built_stubs(site: Path, release: Release) -> Path:
    """A folder for LD_LIBRARY_PATH. Its name holds a hash of the sources, so checkouts that differ share `site`."""
    sources = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(_DRIVER.iterdir())])
    folder = site / f"stubs-{zlib.crc32(sources):08x}"
    if not (folder / "built").exists():
        folder.mkdir(exist_ok=True)
        implemented = _build_driver(site, folder, release)
        libraries, symbols = _needs_of_torch(site)
        for library in libraries:
            _build_stub(folder / library, symbols, implemented)
        (folder / "built").touch()
    return folder


def _output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _build_driver(site: Path, folder: Path, release: Release) -> set[str]:
    """Gives the names of the functions that it implements."""
    driver = folder / "libnull.so"
    flags = [f"-DRUNTIME_VERSION={release.runtime_version}", f"-DCUDNN_VERSION={release.cudnn_version}"]
    flags += [f"-isystem{site / include}" for include in INCLUDE_FOLDERS]
    _output_of("gcc", "-shared", "-fPIC", "-O1", "-Wall", *flags, *_DRIVER.glob("*.c"), "-o", driver, "-ldl")
    return set(re.findall(rf" T {_PREFIX}(\w+)", _output_of("nm", "-D", driver)))


def _needs_of_torch(site: Path) -> tuple[set[str], Symbols]:
    """NVIDIA's libraries that torch links against, and the symbols that it takes from them."""
    libraries = {"libcuda.so.1"}
    symbols: Symbols = collections.defaultdict(set)
    for library in (site / "torch" / "lib").glob("*.so"):
        libraries.update(re.findall(r"NEEDED.*\[(lib(?:cu|nv|nccl).*)\]", _output_of("readelf", "-d", library)))
        for name, tag in re.findall(r" U ([^@\s]+)@?(\S*)", _output_of("nm", "-D", "--undefined-only", library)):
            is_nvidias = _NVIDIA_TAG.match(tag) if tag else _NVIDIA_NAME.match(name)
            if is_nvidias:
                symbols[tag].add(name)
    return libraries, symbols


def _stem(library: str) -> str:
    return library.partition(".so")[0]


def _build_stub(library: Path, symbols: Symbols, implemented: set[str]) -> None:
    stem = _stem(library.name)
    # A tag is its library's name, but for NVSHMEM's.
    tags = [tag for tag in symbols if _stem(tag) == stem or (tag == "NVSHMEM" and "nvshmem" in stem)]
    names = {name for tag in tags for name in symbols[tag]}
    if stem in ("libcuda", "libcudart"):
        names |= symbols[""]  # nothing tells whose these are, and any library that is loaded will do
        names |= {name for name in implemented if re.match("cu[A-Z]", name)}  # torch looks these up by `dlsym`

    lines = [".text"]
    for name in sorted(names):
        body = f"jmp {_PREFIX}{name}@PLT" if name in implemented else "xor %eax,%eax; ret"
        lines += [f".globl {name}", f".type {name},@function", f"{name}: {body}"]
    lines.append('.section .note.GNU-stack,"",@progbits\n')
    assembly = library.with_name("stubs.s")
    assembly.write_text("\n".join(lines))

    flags = [f"-Wl,-soname,{library.name}", f"-L{library.parent}", "-Wl,--no-as-needed", "-lnull"]
    if tags:
        script = library.with_name("tags")
        script.write_text("".join(f"{tag} {{ global: {';'.join(symbols[tag])}; }};\n" for tag in tags))
        flags.append(f"-Wl,--version-script={script}")
    _output_of("gcc", "-shared", assembly, "-o", library, *flags)

"""usage: python tests/nullcuda [-n DEVICES] [-t VERSION] (script.py | -m module | -c code) [args...]"""

import os
import sys

from stubs import built_stubs
from wheels import RELEASES, unpacked


def main(words: list[str]) -> None:
    # By hand, because what follows the options is Python's own command line, which may have a -n too.
    options = {"-n": "2", "-t": list(RELEASES)[-1]}
    while len(words) > 1 and words[0] in options:
        option, value, *words = words
        options[option] = value
    if not words or options["-t"] not in RELEASES or options["-n"] not in map(str, range(17)):
        sys.exit(f"{__doc__}\nDEVICES is from 0 to 16. VERSION is one of {', '.join(RELEASES)}.")
    site = unpacked(options["-t"])
    stubs = built_stubs(site, RELEASES[options["-t"]])
    variables = {
        "NULL_GPUS": options["-n"],
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "LD_LIBRARY_PATH": str(stubs),
        "LD_PRELOAD": str(stubs / "libnull.so"),
    }
    os.execve(sys.executable, [sys.executable, *words], os.environ | variables)


if __name__ == "__main__":
    main(sys.argv[1:])

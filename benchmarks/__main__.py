"""Prints a Markdown table of what dp_patch costs. With two or more GPUs it times training steps on them."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import gpus, simulated


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="PATH", help="write a plot there, as .png, .svg or .pdf")
    parser.add_argument("--simulate", action="store_true", help="measure on simulated devices even if there are GPUs")
    parser.add_argument("--one-gpu", action="store_true", help="if there is a single GPU, list it several times")
    parser.add_argument("--quick", action="store_true", help="tiny models, only to see that the benchmark runs")
    arguments = parser.parse_args(words)
    if arguments.plot:  # refuse now what would fail after the measurements
        if arguments.plot.suffix not in (".png", ".svg", ".pdf"):
            parser.error(f"--plot takes a path that ends in .png, .svg or .pdf, not {arguments.plot}")
        if not importlib.util.find_spec("matplotlib"):
            parser.error('--plot needs matplotlib: pip install ".[bench]"')
        arguments.plot.parent.mkdir(parents=True, exist_ok=True)

    has_gpus = torch.cuda.device_count() >= (1 if arguments.one_gpu else 2)
    if not has_gpus:
        print("There are fewer than two GPUs, so this measures on simulated devices.", file=sys.stderr)
    results = gpus.run(arguments.quick) if has_gpus and not arguments.simulate else simulated.run(arguments.quick)
    print(results.markdown())
    if arguments.quick:
        print("\nWith --quick the models are tiny stand-ins, and the times mean nothing.")
    if arguments.plot:
        results.plot(arguments.plot)
        print(f"The plot is in {arguments.plot}", file=sys.stderr)


if __name__ == "__main__":
    main()

"""What a run of the benchmark gives, as Markdown and as a plot."""

import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

import dp_patch

_COLORS = {
    "one device": "#b8b8b8",
    "stock": "#e69f00",
    "dp_patch": "#0072b2",
    "dp_patch, exact": "#56b4e9",
    "DDP": "#009e73",
}


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    values: dict[str, float]  # by contender, among them "stock" and "dp_patch"

    @property
    def ratio(self) -> float:
        return self.values["dp_patch"] / self.values["stock"]


@dataclass(frozen=True)
class Results:
    title: str
    method: str
    rows: list[Row]

    def markdown(self) -> str:
        header = ["Figure", *self.rows[0].values, "dp_patch / stock"]
        lines = []
        for row in self.rows:
            values = [f"{_number(value)} {row.unit}" for value in row.values.values()]
            lines.append([row.name, *values, f"{row.ratio:.3f}"])
        return f"{self.title}. {self.method} {versions()}\n\n{markdown_table(header, lines)}"

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        # Stock is the line at 1.
        contenders = [name for name in self.rows[0].values if name != "stock"]
        height = 0.75 / len(contenders)
        figure = Figure(figsize=(9, 1.6 + len(self.rows) * (0.1 + 0.24 * len(contenders))), layout="constrained")
        axes = figure.subplots()
        for index, name in enumerate(contenders):
            centres = [line + (index - (len(contenders) - 1) / 2) * height for line in range(len(self.rows))]
            ratios = [row.values[name] / row.values["stock"] for row in self.rows]
            axes.barh(centres, ratios, height, color=_COLORS[name], label=name)
            for ratio, centre in zip(ratios, centres, strict=True):
                end = max(ratio, 1) if ratio > 0.9 else ratio  # past stock's line, which the label would cover
                axes.annotate(f"{ratio:.3f}", (end, centre), (5, 0), textcoords="offset points", va="center", size=8)
        axes.axvline(1, color=_COLORS["stock"], label="stock", zorder=1.5)
        axes.set_yticks(range(len(self.rows)), [row.name.replace("`", "") for row in self.rows], fontsize=9)
        axes.set_ylim(len(self.rows) - 0.4, -0.6)
        axes.margins(x=0.1)
        axes.set_xlabel("ratio to stock DataParallel (less is better)")
        axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(self.title)
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path, dpi=130)


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---", *["---:"] * (len(header) - 1)], *rows))


def versions() -> str:
    return f"dp_patch {dp_patch.__version__}, torch {torch.__version__}, Python {platform.python_version()}."


def show_progress(done: int, total: int, what: str) -> None:
    print(f"[{done + 1:{len(str(total))}}/{total}] {what}", file=sys.stderr, flush=True)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

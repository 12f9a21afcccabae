"""Deciding whether the tensors that replicas left have a batch axis."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dp_patch._common.values import Path, has_axis
from dp_patch._common.walk import tensors_in
from dp_patch._common.warnings import Site, warn_guess
from dp_patch._replicas.state.batch import Batch, Sizes
from dp_patch._replicas.state.rules import Rule
from dp_patch._transport.fingerprint import same_bits


@dataclass
class Axes:
    """What calls have taught about one attribute, for each tensor in it."""

    known: dict[Path, int] = field(default_factory=dict)
    # Shapes that do not depend on the batch, however their lengths may happen to match.
    fixed: dict[Path, tuple[int, ...]] = field(default_factory=dict)
    # Shapes that the last call left on the source, which therefore are not the user's choice.
    produced: dict[Path, tuple[int, ...]] = field(default_factory=dict)

    def note_users_value(self, value: Any) -> None:
        shapes = {path: tuple(tensor.shape) for path, tensor in tensors_in(value).items() if not tensor.is_nested}
        self.fixed = {path: shape for path, shape in shapes.items() if shape != self.produced.get(path)}

    def note_known(self, path: Path, axis: int | None) -> int | None:
        """In place of :meth:`judge`, where a judged call has shown the axis."""
        self.known.pop(path, None)
        if axis is not None:
            self.known[path] = axis
        return axis

    def judge(self, path: Path, parts: Sequence[Tensor], batch: Batch, rule: Rule, site: Site) -> int | None:
        """The axis along which to concatenate these tensors, if any."""
        if parts[0].is_nested or parts[-1].is_nested:  # which have no shape
            return None
        if rule.dim is not None:
            axis: int | None = _declared_axis(parts, batch, rule.dim, site)
        elif batch.teaches:
            axis = self._guess(path, parts, batch, None if rule.declared else site)
        else:
            axis = self.known.get(path)
            axis = axis if axis is not None and sizes_along(parts, axis) else None
        if axis is not None:
            self.known[path] = axis
            shape = list(parts[0].shape)
            shape[axis] = sum([part.shape[axis] for part in parts])
            self.produced[path] = tuple(shape)
        elif not batch.teaches and tuple(parts[0].shape) != self.fixed.get(path):
            self.produced[path] = tuple(parts[0].shape)
        return axis

    def _guess(self, path: Path, parts: Sequence[Tensor], batch: Batch, warn_at: Site | None) -> int | None:
        known = self.known.get(path)
        if known is not None and sizes_along(parts, known) in batch.splits:
            return known
        candidates = matching_axes(parts, batch)
        shape = tuple(parts[0].shape)
        alike = all(part.shape == shape for part in parts)
        if not candidates:
            if alike:  # which also disproves an earlier guess
                self.fixed[path] = shape
                self.known.pop(path, None)
            return None
        if alike and self.fixed.get(path) == shape:
            return None
        axis = candidates[0]
        if alike and same_bits(parts):
            if warn_at:
                problem = f"has shape {shape}, whose axis {axis} is as long as a shard, but is the same on every device"
                warn_of_axis(warn_at, f'{problem}. Rule "auto" takes it to have no batch axis', axis)
            return None
        if warn_at and len(candidates) > 1 and axis != batch.dim % len(shape):
            problem = f"has shape {shape}, in which axes {candidates} are as long as a shard"
            warn_of_axis(warn_at, f'{problem}. Rule "auto" joins axis {axis}', axis)
        return axis


def warn_of_axis(site: Site, problem: str, axis: int) -> None:
    """With the line that declares this batch axis. A placeholder of another length could not be split along it."""
    condition = f"follows the batch along axis {axis} alone, and starts as None or with a whole batch"
    advice = site.advice(condition, f"dp_patch.Split(dim={axis})")
    warn_guess(site, problem, f'If the guess is right, declare it "auto" to silence this. {advice}')


def matching_axes(parts: Sequence[Tensor], batch: Batch) -> list[int]:
    """The axes whose length is the shard size on every replica, with the wrapper's ``dim`` first."""
    firsts = [sizes[0] for sizes in batch.splits]
    axes = [
        axis for axis, size in enumerate(parts[0].shape) if size in firsts and sizes_along(parts, axis) in batch.splits
    ]
    return sorted(axes, key=lambda axis: axis != batch.dim % parts[0].ndim)


def sizes_along(parts: Sequence[Tensor], axis: int) -> Sizes | None:
    """Their lengths along an axis, if they can be concatenated along it."""
    sizes = []
    forms = set()  # all but that length
    for part in parts:
        if part.is_nested or len(shape := list(part.shape)) <= axis:
            return None
        sizes.append(shape.pop(axis))
        forms.add((part.layout, part.is_cpu, *shape))
    return tuple(sizes) if len(forms) == 1 else None


def existing_axis(tensor: Tensor, dim: int, site: Site) -> int:
    if not has_axis(tensor, dim):
        raise split_error(site, dim, f"a tensor of shape {tuple(tensor.shape)} has no such axis")
    return dim % tensor.ndim


def split_error(site: Site, dim: int, problem: str) -> ValueError:
    return ValueError(f"{site} is declared Split(dim={dim}), but {problem}. Declare its batch axis, or another rule.")


def _declared_axis(parts: Sequence[Tensor], batch: Batch, dim: int, site: Site) -> int:
    axis = existing_axis(parts[0], dim, site)
    if not (axis in matching_axes(parts, batch) if batch.splits else sizes_along(parts, axis)):
        shapes = [tuple(part.shape) for part in parts]
        raise split_error(site, dim, f"the replicas left shapes {shapes} for shards of {list(batch.weights)} rows")
    return axis

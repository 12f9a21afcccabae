"""Deciding whether the tensors that replicas left have a batch axis."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dp_patch._state.batch import Batch
from dp_patch._state.rules import Rule
from dp_patch._state.values import Path, tensors_in
from dp_patch._transport.fingerprint import same_bits
from dp_patch._warnings import Site, warn_guess


@dataclass
class Axes:
    """What calls have taught about one attribute, for each tensor in it."""

    known: dict[Path, int] = field(default_factory=dict)
    # Shapes that do not depend on the batch, however their lengths may happen to match.
    fixed: dict[Path, tuple[int, ...]] = field(default_factory=dict)
    # Shapes that the last call left on the source, which therefore are not the user's choice.
    produced: dict[Path, tuple[int, ...]] = field(default_factory=dict)

    def note_users_value(self, value: Any) -> None:
        shapes = {path: tuple(tensor.shape) for path, tensor in tensors_in(value).items()}
        self.fixed = {path: shape for path, shape in shapes.items() if shape != self.produced.get(path)}

    def judge(self, path: Path, parts: Sequence[Tensor], batch: Batch, rule: Rule, site: Site) -> int | None:
        """The axis along which to concatenate these tensors, if any."""
        if rule.dim is not None:
            axis: int | None = _declared_axis(parts, batch, rule.dim, site)
        elif batch.teaches:
            axis = self._guess(path, parts, batch, None if rule.declared else site)
        else:
            axis = self.known.get(path)
            axis = axis if axis is not None and can_concatenate(parts, axis) else None
        if axis is not None:
            self.known[path] = axis
            shape = list(parts[0].shape)
            shape[axis] = sum(part.shape[axis] for part in parts)
            self.produced[path] = tuple(shape)
        elif not batch.teaches and tuple(parts[0].shape) != self.fixed.get(path):
            self.produced[path] = tuple(parts[0].shape)
        return axis

    def _guess(self, path: Path, parts: Sequence[Tensor], batch: Batch, warn_at: Site | None) -> int | None:
        candidates = matching_axes(parts, batch)
        if self.known.get(path) in candidates:
            return self.known[path]
        shape = tuple(parts[0].shape)
        alike = all(part.shape == shape for part in parts)
        if not candidates:
            if alike:
                self.fixed[path] = shape
            return None
        if alike and self.fixed.get(path) == shape:
            return None
        axis = candidates[0]
        if alike and same_bits(parts):
            problem = (
                f"has shape {shape}, whose axis {axis} is as long as a shard, but is the same on every device. "
                f'Rule "auto" takes it to have no batch axis; if it has one, declare dp_patch.Split(dim={axis})'
            )
            if warn_at:
                warn_guess(warn_at, problem, '"first"')
            return None
        if warn_at and len(candidates) > 1 and axis != batch.dim % len(shape):
            problem = (
                f'has shape {shape}, in which axes {candidates} are as long as a shard. Rule "auto" joins axis {axis}'
            )
            warn_guess(warn_at, problem, f"dp_patch.Split(dim={axis})")
        return axis


def matching_axes(parts: Sequence[Tensor], batch: Batch) -> list[int]:
    """The axes whose length is the shard size on every replica, with the wrapper's ``dim`` first."""
    ndim = parts[0].ndim
    axes = [
        axis
        for axis in range(ndim)
        if can_concatenate(parts, axis) and tuple(part.shape[axis] for part in parts) in batch.splits
    ]
    return sorted(axes, key=lambda axis: axis != batch.dim % ndim)


def can_concatenate(parts: Sequence[Tensor], axis: int) -> bool:
    if any(part.ndim <= axis or part.is_nested for part in parts):
        return False
    rests = {(part.shape[:axis], part.shape[axis + 1 :], part.layout, part.device.type) for part in parts}
    return len(rests) == 1


def existing_axis(tensor: Tensor, dim: int, site: Site) -> int:
    if not -tensor.ndim <= dim < tensor.ndim:
        raise split_error(site, dim, f"a tensor of shape {tuple(tensor.shape)} has no such axis")
    return dim % tensor.ndim


def split_error(site: Site, dim: int, problem: str) -> ValueError:
    return ValueError(f"{site} is declared Split(dim={dim}), but {problem}. Declare its batch axis, or another rule.")


def _declared_axis(parts: Sequence[Tensor], batch: Batch, dim: int, site: Site) -> int:
    axis = existing_axis(parts[0], dim, site)
    if not (axis in matching_axes(parts, batch) if batch.splits else can_concatenate(parts, axis)):
        shapes = [tuple(part.shape) for part in parts]
        raise split_error(site, dim, f"the replicas left shapes {shapes} for shards of {list(batch.weights)} rows")
    return axis

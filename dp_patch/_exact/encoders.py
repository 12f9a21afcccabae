"""``nn.TransformerEncoder`` in evaluation, which on one device may drop the padding and put zeros in its place.

Any mode turns that fast path off, and then the padded places would hold other values than one device's.
So does a spread input after the call.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dp_patch import _torch
from dp_patch._exact.scope import current_mode, paused
from dp_patch._sharded.tensor import whole_of


def diverted(self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None) -> Any:
    """The code of ``nn.TransformerEncoder.forward`` while it is patched. It runs with torch's globals."""
    from dp_patch._exact.encoders import diverted, forward

    return forward(diverted.original, self, src, mask, src_key_padding_mask, is_causal)  # type: ignore[attr-defined]


def forward(
    wrapped: Callable[..., Tensor],
    encoder: nn.TransformerEncoder,
    /,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    padding = src_key_padding_mask
    if padding is None or _torch.is_compiling() or encoder.training or mask is not None or src.ndim != 3:
        return wrapped(encoder, src, mask, padding, *args, **kwargs)
    if current_mode() is None:
        return wrapped(encoder, whole_of(src), mask, padding, *args, **kwargs)
    is_padded = padding.bool()
    with paused():  # which keeps the call exact: a watched replica would not drop the padding either
        keeps_padding = not _drops_padding(wrapped, encoder, src) or (is_padded[:, :-1] & ~is_padded[:, 1:]).any()
    if keeps_padding:
        return wrapped(encoder, src, mask, padding, *args, **kwargs)
    output = wrapped(_with_layers(encoder, encoder.layers), src, mask, padding, *args, **kwargs)
    output = output.masked_fill(is_padded[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)


def _drops_padding(wrapped: Callable[..., Tensor], encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    """The conditions change from release to release, so torch is asked, with one short row and no real layer."""
    probe = _Probe(encoder.layers[0])
    row = src.new_zeros(1, 2, src.shape[-1]).requires_grad_(src.requires_grad)
    with _torch.without_function_mode(current_mode()):
        wrapped(_with_layers(encoder, [probe]), row, None, torch.tensor([[False, True]], device=src.device))
    return probe.got_no_padding


@dataclass
class _Probe:
    """Passes for a layer, and only looks at what it gets."""

    _layer: nn.Module
    got_no_padding: bool = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, rows: Tensor, /, **options: Any) -> Tensor:
        self.got_no_padding = rows.is_nested
        return rows


def _with_layers(encoder: nn.TransformerEncoder, layers: Any) -> nn.TransformerEncoder:
    """A shallow copy without the final norm."""
    bare = copy.copy(encoder)
    vars(bare).update(layers=layers, norm=None)
    return bare

"""A convolution's parameters, by what they mean."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from jax import lax

from jaxpasses.ir import read


class SlidingAxis(NamedTuple):
    """Position `p` and tap `t` meet element `p * stride + t * dilation` of the spaced and padded image."""

    size: int
    taps: int
    positions: int
    stride: int
    dilation: int
    spacing: int
    padding: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Convolution:
    """Each of `groups` takes `batch` images from `inputs` features to `outputs`. Symbolic sizes are estimated.

    The gradient of a kernel is a convolution too. Its taps are the layer's positions, and its positions are few.
    """

    eqn: read.Eqn
    groups: int
    batch: int
    inputs: int
    outputs: int
    axes: tuple[SlidingAxis, ...]

    @staticmethod
    def of(eqn: read.Eqn) -> Convolution:
        params = eqn.params
        image, kernel, result = (
            [read.count([read.shape(atom)[axis]]) for axis in order]
            for atom, order in zip((*eqn.invars, *eqn.outvars), params["dimension_numbers"])
        )
        steps = (params[name] for name in ("window_strides", "rhs_dilation", "lhs_dilation", "padding"))
        axes = tuple(map(SlidingAxis, image[2:], kernel[2:], result[2:], *steps))
        groups = read.count([params["feature_group_count"], params["batch_group_count"]])
        return Convolution(eqn, groups, result[0], kernel[1], kernel[0] // groups, axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def positions(self) -> int:
        return math.prod(axis.positions for axis in self.axes)

    @property
    def has_holes(self) -> bool:
        """Whether zeros stand between the image's elements, as in a transposed convolution."""
        return any(axis.spacing > 1 for axis in self.axes)

    @property
    def groups_its_batch(self) -> bool:
        return bool(self.eqn.params["batch_group_count"] > 1)

    @property
    def has_features_last(self) -> bool:
        return bool(self.eqn.params["dimension_numbers"] == self.features_last)

    @property
    def features_last(self) -> lax.ConvDimensionNumbers:
        last, spatial = len(self.axes) + 1, tuple(range(len(self.axes)))
        batch_first = (0, last, *(axis + 1 for axis in spatial))
        return lax.ConvDimensionNumbers(batch_first, (last, last - 1, *spatial), batch_first)

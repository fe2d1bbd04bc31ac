"""Random convolutions and poolings, with their gradients."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Windowed:
    """`features` are the groups, and the inputs and outputs of each. `order` names the image's axes."""

    operation: str
    derivative: str
    order: str
    batch: int
    features: tuple
    sizes: tuple
    taps: tuple
    strides: tuple
    dilations: tuple
    spacings: tuple
    padding: tuple
    dtype: str = "float32"
    in_loop: bool = False
    lanes: int = 0

    def _arranged(self, batch, features, spatial):
        sizes = {"N": batch, "C": features, **dict(zip("XYZ", spatial))}
        return tuple(sizes[letter] for letter in self.order)

    def _layer(self, image, kernel):
        if self.operation == "conv":
            numbers = self.order, self.order.replace("N", "O").replace("C", "I"), self.order
            geometry = self.strides, self.padding, self.spacings, self.dilations
            return lax.conv_general_dilated(image, kernel, *geometry, numbers, self.features[0])
        start, combine = (-np.inf, lax.max) if self.operation == "max" else (np.inf, lax.min)
        windows = self._arranged(1, 1, self.taps), self._arranged(1, 1, self.strides)
        return lax.reduce_window(image, start, combine, *windows, self._arranged((0, 0), (0, 0), self.padding))

    def _once(self, image, kernel):
        if self.derivative == "none":
            return self._layer(image, kernel)
        argument = ["image", "kernel"].index(self.derivative)
        return jax.grad(lambda *args: (self._layer(*args) ** 2).sum(), argument)(image, kernel)

    def __call__(self, image, kernel):
        fun = jax.vmap(self._once, (0, None)) if self.lanes else self._once
        return lax.map(lambda one: fun(one, kernel), image) if self.in_loop else fun(image, kernel)

    def arguments(self, rng):
        groups, inputs, outputs = self.features
        stacked = [size for size in (2 * self.in_loop, self.lanes) if size]
        image = (*stacked, *self._arranged(self.batch, groups * inputs, self.sizes))
        kernel = self._arranged(groups * outputs, inputs, self.taps)
        return [jnp.asarray(rng.normal(size=shape), self.dtype) for shape in (image, kernel)]

    @property
    def products(self):
        positions = math.prod(
            n * spacing / stride for n, spacing, stride in zip(self.sizes, self.spacings, self.strides)
        )
        return self.batch * max(self.lanes, 1) * math.prod(self.features) * math.prod(self.taps) * positions


def draw(rng, is_tiny=False):
    """A tiny one has every oddity that JAX allows. The others are shaped like the layers of real models."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank, operation = pick(1, 2, 2, 2, 3), pick("conv", "conv", "conv", "max", pick("max", "min"))

    def by_axis(*choices):
        return tuple(pick(*choices) for _ in range(rank)) if is_tiny else (pick(*choices),) * rank

    space, ones, is_conv = "XYZ"[:rank], (1,) * rank, operation == "conv"
    orders = [f"N{space}C", f"N{space}C", f"NC{space}", *["".join(rng.permutation(list(f"NC{space}")))] * is_tiny]
    if is_tiny:
        features, sizes, taps = tuple(pick(1, 1, 2, 3) for _ in range(3)), by_axis(7, 8, 9), by_axis(1, 2, 3)
        padding = tuple((pick(-is_conv, 0, 1, 2), pick(-is_conv, 0, 1, 3)) for _ in range(rank))
    else:
        width = pick(8, 16, 32, 64, 128)
        features = pick(
            (width, 1, 1),
            (width, 1, pick(1, 2)),
            (1, width, pick(width, 32)),
            (1, pick(1, 3), pick(1, width)),
            (pick(2, 4, 16), pick(4, 16), pick(4, 16)),
        )
        sizes = by_axis(*{1: (128, 1000, 8192), 2: (7, 14, 32, 64, 128), 3: (8, 16, 32)}[rank])
        taps = by_axis(
            *({1: (1, 3, 5, 15, 31, 101), 2: (1, 3, 3, 3, 4, 5, 7), 3: (1, 2, 3, 3)}[rank] if is_conv else (2, 2, 3))
        )
        padding = pick(tuple((n // 2, (n - 1) // 2) for n in taps), ((0, 0),) * rank)
    strides = by_axis(1, 1, 2, 2 + is_tiny) if is_conv else by_axis(1, 2, 2, 3)
    dilations = by_axis(1, 1, 1, 2) if is_conv and max(taps) <= 3 else ones
    spacings = by_axis(1, 1, 1, 2, 1 + 2 * is_tiny) if is_conv and (is_tiny or strides == ones) else ones
    return Windowed(
        operation,
        pick("none", "image", "kernel" if is_conv else "image"),
        pick(*orders),
        pick(1, 2) if is_tiny else pick(1, 4, 16),
        features,
        sizes,
        taps,
        strides,
        dilations,
        spacings,
        padding,
        pick(*["float32"] * 6, "bfloat16", "float64"),
        pick(False, False, False, True),
        pick(0, 0, 0, 0, 3),
    )

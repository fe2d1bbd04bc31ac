"""Training steps of two convolutional models. Each is written once, for the layers of JAX and of PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The expansion, the features and the stride of each block.
MOBILE_BLOCKS = [(1, 16, 1), (6, 24, 2), (6, 24, 1), (6, 32, 2), (6, 32, 1), (6, 64, 2), (6, 64, 1), (6, 96, 1)]
UNET_FEATURES = 16, 32, 64
IMAGES = np.random.default_rng(0).normal(size=(8, 96, 96, 3)).astype(np.float32)


def mobilenet(layers, x):
    """The first eight blocks of a MobileNetV2, with batch normalization."""
    x = layers.relu6(layers.normalize(layers.conv(x, 32, 3, stride=2)))
    for expansion, features, stride in MOBILE_BLOCKS:
        wide = expansion * layers.features(x)
        y = layers.relu6(layers.normalize(layers.conv(x, wide, 1))) if expansion > 1 else x
        y = layers.relu6(layers.normalize(layers.conv(y, wide, 3, stride=stride, groups=wide)))
        y = layers.normalize(layers.conv(y, features, 1))
        x = x + y if x.shape == y.shape else y
    return (layers.relu6(x) ** 2).mean()


def unet(layers, x):
    """Three levels, with max pooling on the way down and transposed convolutions on the way up."""

    def block(x, features):
        return layers.relu6(layers.conv(layers.relu6(layers.conv(x, features, 3)), features, 3))

    skips = []
    for features in UNET_FEATURES:
        skips.append(block(x, features))
        x = layers.pool(skips[-1])
    x = block(x, 2 * UNET_FEATURES[-1])
    for features in reversed(UNET_FEATURES):
        x = block(layers.join(layers.upsample(x, features), skips.pop()), features)
    return (layers.conv(x, 2, 1) ** 2).mean()


class JaxLayers:
    """Takes its kernels in turn from a list, and adds those that are missing."""

    def __init__(self, kernels):
        self.kernels, self._used = kernels, 0

    def _kernel(self, *shape):
        if self._used == len(self.kernels):
            scale = (2 / np.prod(shape[:-1])) ** 0.5
            self.kernels.append(np.random.default_rng(self._used).normal(0, scale, shape).astype(np.float32))
        self._used += 1
        return self.kernels[self._used - 1]

    def features(self, x):
        return x.shape[-1]

    def conv(self, x, features, size, stride=1, groups=1):
        kernel, padding = self._kernel(size, size, x.shape[-1] // groups, features), [(size // 2,) * 2] * 2
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, numbers, groups)

    def upsample(self, x, features):
        return lax.conv_transpose(x, self._kernel(2, 2, x.shape[-1], features), (2, 2), "VALID")

    def pool(self, x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    def normalize(self, x):
        return jax.nn.standardize(x, (0, 1, 2))

    def relu6(self, x):
        return jax.nn.relu6(x)

    def join(self, x, y):
        return jnp.concatenate([x, y], -1)


def kernels_of(model):
    layers = JaxLayers([])
    jax.eval_shape(lambda x: model(layers, x), IMAGES)
    return layers.kernels


def training_step(model):
    """The function and its arguments."""

    def step(kernels, images):
        gradients = jax.grad(lambda kernels: model(JaxLayers(kernels), images))(kernels)
        return [kernel - 0.01 * gradient for kernel, gradient in zip(kernels, gradients)]

    return step, jax.device_put((kernels_of(model), IMAGES))

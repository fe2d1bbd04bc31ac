"""Time the benchmark's two convolutional training steps under jit, `optimize` and PyTorch, in turns, on a CPU.

    pip install torch
    python scripts/benchmark_torch.py

It exits with 1 if the three give other kernels.
"""

import sys

import jax
import numpy as np
import torch
from measuring.timing import agree, interleave, speed_up
from torch.nn import functional
from workloads import vision

from jaxpasses import optimize


class TorchLayers:
    """Takes its kernels in turn. They are in JAX's order of axes."""

    relu6 = staticmethod(functional.relu6)

    def __init__(self, kernels):
        self._kernels = iter(kernels)

    def features(self, x):
        return x.shape[1]

    def conv(self, x, features, size, stride=1, groups=1):
        return functional.conv2d(x, next(self._kernels).permute(3, 2, 0, 1), None, stride, size // 2, 1, groups)

    def upsample(self, x, features):
        return functional.conv_transpose2d(x, next(self._kernels).flip(0, 1).permute(2, 3, 0, 1), stride=2)

    def pool(self, x):
        return functional.max_pool2d(x, 2)

    def normalize(self, x):
        return functional.batch_norm(x, None, None, training=True)

    def join(self, x, y):
        return torch.cat([x, y], 1)


def torch_step(model):
    # Features stay last in memory, which is PyTorch's faster order on a CPU.
    images = torch.from_numpy(vision.IMAGES).permute(0, 3, 1, 2)
    kernels = [torch.from_numpy(kernel).requires_grad_() for kernel in vision.kernels_of(model)]

    def step(*_):
        gradients = torch.autograd.grad(model(TorchLayers(kernels), images), kernels)
        return [(kernel.detach() - 0.01 * gradient).numpy() for kernel, gradient in zip(kernels, gradients)]

    return step


def main():
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}\n")
    print("| Program | jit | optimize | PyTorch |\n|---|--:|--:|--:|")
    for model in (vision.mobilenet, vision.unet):
        step, args = vision.training_step(model)
        runs = [jax.jit(step), optimize(step), torch_step(model)]
        want, *others = (run(*args) for run in runs)
        if not all(agree(got, want) for got in others):
            sys.exit(f"the results of {model.__name__} differ")
        plain, *times = interleave(runs, args, budget=8)
        speeds = " | ".join(f"{speed_up(plain, own):.2f}x" for own in times)
        print(f"| `{model.__name__}_step` | {np.median(plain) * 1e3:.0f} ms | {speeds} |", flush=True)


if __name__ == "__main__":
    main()

"""XLA's program for an H100, compiled without a device. It needs the extra `gpu-compiler`, and nothing runs."""

import dataclasses
import functools
import re

import jax
from jax.experimental import topologies

from jaxpasses.ir.private import costs_without_a_device

# The SXM model, from NVIDIA's data sheet and the limits of compute capability 9.0.
_DESCRIPTION = """
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100"
    gpu_device_info {
        cuda_compute_capability { major: 9 }
        core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
        device_memory_size: 80000000000  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        registers_per_block_limit: 65536  registers_per_core_limit: 65536
        shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
        block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
    }
"""


@dataclasses.dataclass(frozen=True)
class Program:
    """XLA counts `flops` and `bytes` with a loop's body once, and with a conditional's costliest branch."""

    hlo: str
    flops: float
    bytes: float
    scratch: int

    @property
    def kernels(self):
        """In the code, where a loop's body and each branch count once."""
        return self.count("fusion") + self.count("custom-call")

    @functools.cached_property
    def schedule(self):
        """The HLO without the insides of its kernels."""
        fused = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", self.hlo))
        return "\n\n".join(part for part in self.hlo.split("\n\n") if part.lstrip().partition(" ")[0] not in fused)

    def count(self, operation):
        return len(re.findall(rf" {operation}\(", self.schedule))


@functools.cache
def _sharding():
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_DESCRIPTION, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def _on_device(leaf):
    aval = jax.eval_shape(lambda x: x, leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=_sharding(), weak_type=aval.weak_type)


def compile_program(jitted, *args):
    # Autotuning would time kernels on the device.
    compiled = jitted.lower(*jax.tree.map(_on_device, args)).compile({"xla_gpu_autotune_level": "0"})
    costs, memory = costs_without_a_device(compiled), compiled.memory_analysis()
    return Program(compiled.as_text(), costs.get("flops", 0), costs.get("bytes accessed", 0), memory.temp_size_in_bytes)

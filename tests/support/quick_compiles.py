"""Import this before JAX runs anything. Most of a test's time goes to LLVM, whose work no test examines."""

import os

import jax

_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11)),
]
os.environ["XLA_FLAGS"] = " ".join([*_FLAGS, os.environ.get("XLA_FLAGS", "")])
# The cost model counts the cores, and the tests must decide alike on every machine.
os.environ["PJRT_NPROC"] = "2"

"""Every pass on eight devices, on two processes, and on accelerators."""

import contextlib
import os
import pathlib
import re
import socket
import subprocess
import sys

import firing
import jax
import numpy as np
import pytest
from helpers import assert_close, collectives, mesh
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxpasses import explain, optimize, passes

# These could add communication where XLA splits arrays by itself.
NEED_SHARD_MAP = {"WindowAttention", "CompactLanes", "NarrowSelects", "ComputeParts", "DropFinishedLanes", "ExitEarly"}
NEED_SHARD_MAP |= {"SkipZeros", "IndexOneHots", "BlockAttention", "TrimPadding", "DeriveKVCache"}
NEED_SHARD_MAP |= {"Respell", "StoreStencils", "SplitShortAxes", "FuseSmallLoops", "TileLargeValues", "RollLoops"}
FOR_A_CPU = {"SplitShortAxes", "FuseSmallLoops", "Respell", "StoreStencils", "WriteInPlace"}


def test_the_programs_cover_every_pass():
    assert {*firing.PROGRAMS, "DEFAULT"} == {*passes.__all__}


@pytest.mark.sweep
@pytest.mark.parametrize("sharding", ["automatic", "automatic_columns", "explicit", "shard_map"])
@pytest.mark.parametrize("name", firing.PROGRAMS)
def test_shardings_are_kept_and_no_collective_is_added(name, sharding):
    (one, fun), (level, x) = firing.PROGRAMS[name], firing.ARGS
    devices = mesh(AxisType.Explicit if sharding == "explicit" else AxisType.Auto, (8,))
    x = jax.device_put(x, NamedSharding(devices, P(None, "i") if sharding == "automatic_columns" else P("i")))
    if sharding == "shard_map":
        fun = jax.shard_map(fun, mesh=devices, in_specs=(P(), P("i")), out_specs=P("i"))
    if sharding == "explicit" and name in ("ComputeParts", "NarrowSelects", "ShareOperands"):
        fun = jax.sharding.auto_axes(fun, out_sharding=P("i"))  # JAX cannot type these
    with jax.set_mesh(devices) if sharding == "explicit" else contextlib.nullcontext():
        fast = optimize(fun, passes=[one], verify=True)
        ours, plain = (jitted.lower(level, x).compile() for jitted in (fast, jax.jit(fun)))
        report = explain(fast)(level, x)
        got, want = ours(level, x), plain(level, x)
    assert_close(got, want)
    assert got.sharding.is_equivalent_to(want.sharding, want.ndim)
    assert not collectives(ours) - collectives(plain)
    if sharding != "explicit":
        assert (report.after is not report.before) == (sharding == "shard_map" or name not in NEED_SHARD_MAP)


@pytest.mark.slow
def test_two_processes_build_the_same_programs():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, pathlib.Path(__file__).parent / "support" / "one_of_two_processes.py", address]
    workers = [
        subprocess.Popen(
            [*command, str(i)], stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONHASHSEED": str(i)}
        )
        for i in range(2)
    ]
    try:
        first, second = (re.findall(r"^program .*", worker.communicate(timeout=240)[0], re.M) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert first == second and len(first) == 2 * len(firing.PROGRAMS) + 1


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", [name for name in firing.PROGRAMS if name not in FOR_A_CPU])
def test_every_pass_lowers_for_accelerators_under_their_own_costs(name, platform):
    one, fun = firing.PROGRAMS[name]
    # The defaults decide by the platform's costs, which need large arrays. Some passes need an option.
    needs_option = name in ("FoldTransposes", "TransposeKVCache", "OutlineSubgraphs", "RollLoops", "TileLargeValues")
    chosen = [one] if needs_option else [type(one)()]
    args = firing.ARGS[0], jax.ShapeDtypeStruct((2**17, 64) if fun is firing.decoder else (2**15, 2**13), np.float32)
    fast = optimize(fun, passes=chosen, verify=True)
    report = explain(fast, platform=platform)(*args)
    assert (report.after is report.before) == ((name, platform) == ("IndexOneHots", "tpu"))
    ours, plain = (jax.export.export(jitted, platforms=[platform])(*args) for jitted in (fast, jax.jit(fun)))
    assert ours.out_avals == plain.out_avals and ours.platforms == (platform,)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_padded_program_lowers_for_accelerators(platform):
    padded = explain(optimize(firing.per_lane, dynamic={"x": "n, _"}), platform=platform)(4, firing.ARGS[1][:5]).after
    exported = jax.export.export(jax.jit(jax.extend.core.jaxpr_as_fun(padded)), platforms=[platform])(*padded.in_avals)
    assert exported.out_avals[0].shape == (32, 16)


needs_accelerator = pytest.mark.skipif(jax.default_backend() == "cpu", reason="no GPU or TPU is present")


@needs_accelerator
@pytest.mark.parametrize("name", firing.PROGRAMS)
def test_every_pass_on_an_accelerator(name):
    one, fun = firing.PROGRAMS[name]
    with jax.default_matmul_precision("highest"):
        assert_close(optimize(fun, passes=[one], verify=True)(*firing.ARGS), jax.jit(fun)(*firing.ARGS))


@needs_accelerator
@pytest.mark.parametrize("rows", [5, 50_000], ids=["through the host", "on the device"])
def test_dynamic_shapes_on_an_accelerator(rows):
    x = jax.numpy.ones((rows, 16)).cumsum(0)
    got = optimize(lambda x: x[::-1] - x.max(), dynamic="n, _")(x)
    assert_close(got, x[::-1] - rows)
    assert got.devices() == x.devices()

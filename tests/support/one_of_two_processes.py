"""Run by `test_devices.py`, twice at once. It prints a digest of each program, and checks the results."""

import hashlib
import sys

import jax
import quick_compiles  # noqa: F401

address, process = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address, initialization_timeout=120)


def main():
    import firing
    from helpers import assert_close
    from jax.sharding import AxisType, NamedSharding
    from jax.sharding import PartitionSpec as P

    from jaxpasses import optimize

    mesh = jax.make_mesh((4,), ("i",), axis_types=(AxisType.Auto,))
    level, rows = firing.ARGS
    # One process has flagged lanes and the other has none, so they take different branches.
    rows[16:, 0] = -1

    def spread(rows):
        return jax.make_array_from_callback(rows.shape, NamedSharding(mesh, P("i")), rows.__getitem__)

    def check(name, fast, fun, x):
        got, want = fast(level, x), jax.jit(fun)(level, x)
        assert got.sharding.is_equivalent_to(want.sharding, want.ndim), name
        assert_close(*([shard.data for shard in result.addressable_shards] for result in (got, want)))
        print("program", name, hashlib.sha256(fast.lower(level, x).as_text().encode()).hexdigest(), flush=True)

    for name, (one, fun) in firing.PROGRAMS.items():

        def manual(level, x, fun=fun):
            result = fun(level, x)
            return result + jax.lax.pmean(result, "i")

        for program in (fun, jax.shard_map(manual, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i"))):
            check(name, optimize(program, passes=[one], verify=True), program, spread(rows))

    def centre(level, x):
        return x - x.mean(0)

    check("dynamic", optimize(centre, dynamic={"x": "n, _"}, verify=True), centre, spread(rows[:20]))


main()

"""Which loops a CPU can run as one kernel, with no cost for starting each operation.

From 0.12.2 XLA decides that by itself. An earlier release must be asked, and then checks nothing: it fails to compile
what its older code generator lacks. So only what the tests have run there is allowed.
"""

from __future__ import annotations

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.targets.model import kernels, releases
from jaxpasses.targets.model.rates import Rates

# From these sizes on, a reduction and the side of a matrix product go to a library.
_LEAST_FOR_A_LIBRARY, _LEAST_SIDE = 4096, 8
_KNOWN = (families.FUSIBLE | families.REDUCTIONS | families.CUMULATIVE | families.RANDOM).union(
    "cond dot_general dynamic_update_slice gather optimization_barrier random_clone scan while".split()
)
_PICKING = frozenset("cond dynamic_slice dynamic_update_slice gather scan slice while".split())
_DTYPES = jnp.float32, jnp.float64, jnp.bool_, jnp.int32, jnp.int64, jnp.uint8, jnp.uint32, jnp.uint64


def is_small(eqn: ir.Eqn) -> bool:
    """A loop may hold large arrays, if it only reads and writes small parts of them."""
    atoms = (*eqn.invars, *eqn.outvars)
    if not all(ir.is_array(atom) and ir.has_static_shape(atom) for atom in atoms):
        return False
    if eqn.primitive.name in _PICKING | families.SCATTERS:
        atoms = () if ir.bodies(eqn) else (ir.slices_of(eqn) if eqn.primitive.name != "slice" else eqn.outvars[0],)
    return all(ir.size(atom) < _LEAST_FOR_A_LIBRARY for atom in atoms)


def fits(eqn: ir.Eqn, target: Rates) -> bool:
    """Whether an equation can be part of such a kernel, apart from its bodies."""
    name = eqn.primitive.name
    if eqn.effects or not is_small(eqn) or not all(map(_has_known_dtype, (*eqn.invars, *eqn.outvars))):
        return False
    if releases.compiles_loops_whole(target) and name in families.SCATTERS:
        return ir.count(ir.shape(eqn.invars[1])[:-1]) == 1  # It becomes a dynamic update.
    if name == "dot_general":
        return _is_plain_product(eqn, target)
    return name in _KNOWN and not eqn.ctx.xla_metadata


def _has_known_dtype(atom: ir.Atom) -> bool:
    return ir.has_dtype(atom, *_DTYPES) or str(ir.dtype(atom)) == "key<fry>"


def _is_plain_product(eqn: ir.Eqn, target: Rates) -> bool:
    if len({ir.dtype(atom) for atom in (*eqn.invars, *eqn.outvars)}) > 1 or ir.has_algorithm(eqn):
        return False
    _, (batch_axes, _) = eqn.params["dimension_numbers"]
    batch, depth = ir.count(ir.shape(eqn.invars[0])[axis] for axis in batch_axes), kernels.depth(eqn)
    rows, columns = (ir.size(operand) / max(batch * depth, 1) for operand in eqn.invars)
    if min(rows, columns, depth) == 1:
        return True
    if releases.compiles_loops_whole(target):
        return min(rows, columns, depth) <= kernels.TINY_SIDE
    return max(rows, columns, depth) < _LEAST_SIDE

"""Read, walk and build jaxprs. This is the only package that knows how JAX's releases differ."""

from jaxpasses.ir.bodies import (
    Body,
    Scope,
    bind_with_bodies,
    bodies,
    is_branch,
    rewrite_bodies,
    rewrite_everywhere,
    scan_counts,
    while_operands,
)
from jaxpasses.ir.build import (
    Builder,
    Values,
    bind,
    constants,
    evaluate,
    full_like,
    located_at,
    trace,
    with_derivative_of,
    with_weak_type,
)
from jaxpasses.ir.check import check_same_type, check_well_formed
from jaxpasses.ir.deferred import absorb_deferred_calls, deferring, nested_deferred_calls, open_deferred_call
from jaxpasses.ir.flatten import drop_dead_code, flatten
from jaxpasses.ir.read import (
    Atom,
    Eqn,
    Jaxpr,
    Literal,
    Var,
    atom_key,
    aval,
    code_size,
    count,
    dtype,
    free_variables,
    has_dtype,
    has_static_shape,
    in_named_scope,
    is_array,
    is_dropped,
    is_ref,
    nbytes,
    nested_jaxprs,
    operation_key,
    per_jaxpr,
    same_type,
    shape,
    short_source,
    size,
    source,
    variables,
    varying_axes,
    walk,
)

"""What the analyses claim of each primitive, run on that primitive. The census finds the primitives."""

import itertools
from fractions import Fraction

import census
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close

from jaxpasses import ir
from jaxpasses.analysis import axes, effects, families
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks import vanishing
from jaxpasses.emit.resizing import resize

pytestmark = pytest.mark.slow

LEFT_ALONE = {
    "approx_top_k": "its result depends on the size of the whole",
    "call_hi_primitive": "it may have any effect",
    "create_token": "it orders effects",
    "dce_sink": "it is an effect",
    "device_put": "it places a whole array",
    "pmax": "a collective",
    "pmin": "a collective",
    "psum": "a collective",
    "rng_bit_generator": "its bits depend on the whole shape",
    "scaled_dot": "its scales cover blocks of an axis",
}
# Their values are arbitrary.
UNDEFINED = {"empty", "empty2"}


def operands_of(eqn, seed=0):
    rng, values = np.random.default_rng(seed), []
    for atom in eqn.invars:
        shape, dtype = ir.shape(atom), ir.dtype(atom)
        if isinstance(atom, ir.Literal):
            values.append(jnp.asarray(atom.val, dtype))
        elif jnp.issubdtype(dtype, jax.dtypes.prng_key):
            values.append(jax.random.wrap_key_data(rng.integers(0, 1000, (*shape, 2), np.uint32)))
        elif jnp.issubdtype(dtype, jnp.inexact):
            is_factorized = eqn.primitive.name in families.FACTORIZATIONS and len(shape) > 1
            diagonal = 4 * np.eye(*shape[-2:]) if is_factorized else 0
            values.append((rng.uniform(0.1, 0.9, shape) + diagonal).astype(dtype))
        else:
            values.append(rng.integers(0, 2, shape).astype(dtype))
    return values


def last_block(value, labels, label, blocks):
    index = [slice(size - size // blocks if own == label else 0, None) for own, size in zip(labels, value.shape)]
    return value[tuple(index)]


def parts_and_wholes(eqn, operands):
    """Along each label that reaches the results: the result of the last block, and the last block of the result."""
    table, whole = axes.AxisTable(), ir.bind(eqn, operands)
    signature = table[eqn]
    for label, blocks in signature.blocks.items():
        if blocks > 1 and any(label in labels for labels in signature.results):
            cut = [last_block(x, labels, label, blocks) for x, labels in zip(operands, signature.operands)]
            results = zip(resize(table, eqn, cut, {label: Fraction(1, blocks)}), whole, signature.results)
            yield from ((part, last_block(x, labels, label, blocks)) for part, x, labels in results if label in labels)


def lanes_and_loops(eqn, *lanes):
    """What `vmap` gives for the last lane, and what that lane gives alone."""
    varying = [i for i, atom in enumerate(eqn.invars) if isinstance(atom, ir.Var)]

    def run(own):
        return ir.bind(eqn, [own[i] if i in varying else eqn.invars[i].val for i in range(len(eqn.invars))])

    if varying and axes.may_be_batched(eqn):
        stacked = {i: jnp.stack([lane[i] for lane in lanes]) for i in varying}
        yield from zip((x[-1] for x in jax.vmap(run)(stacked)), run(lanes[-1]))


def results_and_zeros(eqn, operands):
    """The results that are said to vanish with some operands."""
    graph = Graph(ir.trace(lambda *values: ir.bind(eqn, values), [atom.aval for atom in eqn.invars]))
    if len(graph.eqns) != 1 or not all(ir.has_dtype(atom, jnp.number, jnp.bool_) for atom in eqn.invars):
        return
    count = len(operands)
    all_or_all_but_one = [[True] * count, [False] + [True] * (count - 1)]
    for is_zero in itertools.product([False, True], repeat=count) if count <= 3 else all_or_all_but_one:
        vanishes = vanishing.vanishing_results(graph.eqns[0], is_zero, graph, trusts_divisors=True)
        if any(vanishes) and not (eqn.primitive.name == "div" and is_zero[1]):
            results = ir.bind(eqn, [jnp.zeros_like(x) if zero else x for x, zero in zip(operands, is_zero)])
            for result in itertools.compress(results, vanishes):
                yield result.astype(jnp.complex64), jnp.zeros(result.shape, jnp.complex64)


def check_claims(eqn):
    @jax.jit
    def pairs(first, second):
        return {
            "a part of the result is the result of the parts": list(parts_and_wholes(eqn, first)),
            "lanes stay apart": list(lanes_and_loops(eqn, second, first)),
            "zeros stay zero": list(results_and_zeros(eqn, first)),
        }

    checked = []
    for claim, found in pairs(operands_of(eqn), operands_of(eqn, 1)).items():
        for got, want in found:
            try:
                assert_close(got, want)
            except AssertionError as error:
                raise AssertionError(f"it is not true that {claim}, in {eqn}") from error
            checked.append(claim)
    return checked


def is_classified(eqn):
    return axes.has_rule(eqn) or bool(ir.bodies(eqn))


def test_every_claim_holds_for_every_primitive():
    """One test, so that one process takes the census."""
    found = census.equations()
    assert len(census.functions()) > 700 and len(found) > 150
    unknown = {name: each[0][0] for name, each in found.items() if not any(is_classified(eqn) for _, eqn in each)}
    assert not {name: function for name, function in unknown.items() if name not in LEFT_ALONE}
    assert unknown.keys() >= LEFT_ALONE.keys() & found.keys()

    checked, failures = [], []
    for name in sorted(found.keys() - UNDEFINED - LEFT_ALONE.keys()):
        for function, eqn in census.telling(found[name]):
            # Made-up operands could keep a loop from ending.
            if effects.is_pure(eqn) and not effects.may_hang(eqn):
                try:
                    checked += check_claims(eqn)
                except Exception as error:
                    failures.append(f"{function}: {error!r}")
    assert not failures, "\n".join(failures)
    assert len(set(checked)) == 3 and len(checked) > 1000


def test_a_wrong_rule_is_caught(monkeypatch):
    (eqn,) = ir.flatten(jax.make_jaxpr(jnp.cumsum)(jnp.ones(4)), differentiable=False).eqns
    monkeypatch.setitem(axes.rules._RULES, "cumsum", axes.rules._elementwise)
    with pytest.raises(AssertionError, match="a part of the result"):
        check_claims(eqn)

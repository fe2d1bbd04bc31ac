"""Number the values of two programs so that equal numbers mean equal elements."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis import effects, families
from jaxpasses.shapes import expressions
from jaxpasses.shapes.confirm import constants, forms, views
from jaxpasses.shapes.confirm.views import Elements
from jaxpasses.shapes.padding import is_dynamic

# A value is a NumPy array if it follows from the sizes alone.
Value = Elements | np.ndarray

_IDENTITIES = frozenset({"copy", "name", "reshape", "squeeze", "stop_gradient"})
_PICKING = frozenset({"broadcast_in_dim", "rev", "slice", "transpose"})


class Comparison(NamedTuple):
    """Whether two programs compute the same elements.

    Attributes:
        floats: The values of `floats_from_sizes` with which they do.
        difference: If they do not, an equation that one of them lacks.
    """

    same: bool
    floats: Sequence[np.ndarray] = ()
    difference: ir.Eqn | None = None


def compare(symbolic: ir.Jaxpr, sizes: Mapping[str, int], concrete: ir.Jaxpr, floats: Sequence[ir.Var]) -> Comparison:
    table = _Table()
    found = _Program(table, {}, ()).outcome(concrete)
    own = len(table.origins)
    program = _Program(table, sizes, floats)
    expected = program.outcome(symbolic)
    if found == expected:
        return Comparison(True, [program.floats[var] for var in floats])
    # What the true size does and no other does is the best clue, and then the reverse.
    for view in (view for pair in zip(found, expected) if pair[0] != pair[1] for view in pair):
        number = view.base
        if number >= own or number not in program.met:
            while earlier := [n for n in table.origins[number].operands if n >= own or n not in program.met]:
                number = earlier[0]
            if eqn := table.origins[number].eqn:
                return Comparison(False, difference=eqn)
    return Comparison(False)


class _Origin(NamedTuple):
    eqn: ir.Eqn | None
    operands: Sequence[int]


class _Table:
    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.origins: list[_Origin] = []
        self.pool = constants.Pool()


class _Program:
    """Numbers one program. Bodies are numbered with their operands put in, so their order does not matter."""

    def __init__(self, table: _Table, sizes: Mapping[str, int], floats: Sequence[ir.Var]) -> None:
        self._table, self._sizes = table, sizes
        self.floats: dict[ir.Var, Any] = dict.fromkeys(floats)
        self.met: set[int] = set()
        self._dims: dict[int, int] = {}
        self._shapes: dict[int, tuple[int, ...]] = {}
        self._eqn: ir.Eqn | None = None
        self._depth = 0
        # With 64-bit types on, JAX indexes a symbolic axis with int64 and a static one with int32.
        self._ignores_index_width = jax.enable_x64.value
        self._last_effect = self._new("no effect", 1)

    def outcome(self, jaxpr: ir.Jaxpr) -> list[Elements]:
        inputs = [self._new(("input", i), math.prod(self._shape(var))) for i, var in enumerate(jaxpr.invars)]
        return self._body(jaxpr, inputs)

    def _new(self, key: Hashable, count: int, operands: Sequence[Elements] = ()) -> Elements:
        number = self._table.numbers.setdefault((key, *operands), len(self._table.origins))
        if number == len(self._table.origins):
            self._table.origins.append(_Origin(self._eqn, [operand.base for operand in operands]))
        self.met.add(number)
        return Elements.whole(number, count)

    def _static(self, value: Any) -> Any:
        """A dimension, or a parameter that holds some, at this program's sizes."""
        if type(value) in (tuple, list):
            return tuple(map(self._static, value))
        if not is_dynamic(value):
            return value
        if id(value) not in self._dims:
            self._dims[id(value)] = expressions.of(value).at(self._sizes)
        return self._dims[id(value)]

    def _shape(self, atom: ir.Atom) -> tuple[int, ...]:
        if (shape := self._shapes.get(id(atom.aval))) is None:
            shape = self._shapes[id(atom.aval)] = self._static(ir.shape(atom))
        return shape

    def _constant(self, value: Any, atom: ir.Atom) -> Value:
        if not isinstance(value, jax.Array) and not ir.is_ref(atom):
            return np.asarray(value).astype(ir.dtype(atom), copy=False)
        if ir.has_dtype(atom, jax.dtypes.prng_key) and value.is_fully_addressable:
            data = np.asarray(jax.random.key_data(value))
            return self._new(("keys", value.dtype, self._table.pool.key(data)), value.size)
        if not ir.is_array(atom) or value.size > 4096:
            return self._new(("constant", self._table.pool.key(value)), ir.size(atom))
        return np.asarray(value)

    def _view(self, value: Value) -> Elements:
        if isinstance(value, Elements):
            return value
        if self._ignores_index_width and value.dtype == np.int32:
            value = value.astype(np.int64)
        if value.size > 1 and value.dtype.kind != "c" and _is_uniform(value):
            return Elements.of(self._view(value.flat[:1]).base, 0, [(value.size, 0)])
        return self._new(("constant", self._table.pool.key(value)), value.size)

    def _body(self, jaxpr: ir.Jaxpr, operands: Sequence[Value]) -> list[Elements]:
        """The results of a body that runs apart from the code around it, and then its last effect."""
        outer, eqn = self._last_effect, self._eqn
        self._last_effect, self._depth = self._new("no effect", 1), self._depth + 1
        results = [*map(self._view, self._inline(jaxpr, operands)), self._last_effect]
        self._last_effect, self._eqn, self._depth = outer, eqn, self._depth - 1
        return results

    def _inline(self, jaxpr: ir.Jaxpr, operands: Sequence[Value]) -> list[Value]:
        values: dict[ir.Var, Value] = dict(zip(jaxpr.invars, operands, strict=True))
        values.update({var: self._constant(value, var) for var, value in ir.constants(jaxpr).items()})

        def read(atom: ir.Atom) -> Value:
            value = values[atom] if isinstance(atom, ir.Var) else self._constant(atom.val, atom)
            if not self._sizes and isinstance(value, np.ndarray):
                self._table.pool.note(value)
            return value

        caller = self._eqn
        # JAX's own functions are traced once for all callers, so only the call knows the user's line.
        in_jax = caller is not None and ir.calls_into_jax(caller)
        for eqn in jaxpr.eqns:
            self._eqn = caller if in_jax else eqn
            values.update(zip(eqn.outvars, self._apply(eqn, list(map(read, eqn.invars))), strict=True))
            if self.floats and (var := next(iter(eqn.outvars), None)) in self.floats:
                self.floats[var] = values[var] = self._table.pool.nearest(np.asarray(values[var]))
        self._eqn = caller
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: ir.Eqn, operands: list[Value]) -> Sequence[Value]:
        name = eqn.primitive.name
        if name in ("custom_linear_solve", "cond") and (plain := ir.plain_body(eqn)):
            return self._inline(plain, operands)
        if name in ir.CALLS:
            return self._inline(ir.bodies(eqn)[0].jaxpr, operands)
        if name == "optimized":
            return self._inline(eqn.params["call_jaxpr"], operands)
        if name in ("scan", "while"):
            return self._loop(eqn, operands)
        params = {key: self._static(value) for key, value in eqn.params.items()} if self._sizes else eqn.params
        shapes = list(map(self._shape, (*eqn.invars, *eqn.outvars)))
        if len(eqn.outvars) == 1 and 0 in shapes[-1] and effects.is_pure(eqn):
            return [self._new(("empty", ir.dtype(eqn.outvars[0])), 0)]
        if len(eqn.outvars) == 1 and all(map(math.prod, shapes[:1] + shapes[-1:])):
            result = self._in_normal_form(eqn, operands, params, shapes)
            if result is not None:
                return [result]
        if name == "cond":
            results = [self._body(body.jaxpr, operands[1:]) for body in ir.bodies(eqn)]
            parts = [self._view(operands[0]), *(view for body in results for view in body)]
            return self._results(eqn, (name, params.get("branches_platforms")), parts)
        key = name, tuple(shapes), *((key, self._parameter(value)) for key, value in sorted(params.items()))
        return self._results(eqn, key, list(map(self._view, operands)))

    def _results(self, eqn: ir.Eqn, key: Hashable, operands: list[Elements]) -> list[Elements]:
        if effects.is_pure(eqn):
            whole = self._new(key, 1, operands)
        else:
            whole = self._last_effect = self._new(key, 1, [*operands, self._last_effect])
        return [self._new(i, math.prod(self._shape(var)), [whole]) for i, var in enumerate(eqn.outvars)]

    def _parameter(self, value: Any) -> Hashable:
        if value is None or isinstance(value, (int, np.integer)):
            return value
        if jaxpr := ir.as_closed(value):
            inputs = [self._bound(i, var) for i, var in enumerate(jaxpr.invars)]
            return tuple(self._body(jaxpr, inputs))
        if isinstance(value, jax.core.ShapedArray):
            return self._static(value.shape), value.dtype
        if isinstance(value, (tuple, list)):
            return tuple(map(self._parameter, value))
        return constants.object_key(value, self._table.pool)

    def _bound(self, place: Hashable, var: ir.Var) -> Elements:
        return self._new(("bound", self._depth, place), math.prod(self._shape(var)))

    def _loop(self, eqn: ir.Eqn, operands: list[Value]) -> list[Value]:
        """`fori_loop` is a scan up to a static size, and a while loop with one more carry up to a symbolic one."""
        *test, body = ir.bodies(eqn)
        loop = ir.Loop(eqn)
        carried = {body.sources.index(carry.position): carry.number for carry in loop.carries}
        changing = [i for i, result in carried.items() if body.jaxpr.outvars[result] is not body.jaxpr.invars[i]]
        inputs, moving = [operands[position] for position in body.sources], []
        for i, var in enumerate(body.jaxpr.invars):
            if i in changing or len(ir.shape(var)) != len(ir.shape(eqn.invars[body.sources[i]])):
                moving.append(self._view(inputs[i]))
                inputs[i] = self._bound(len(moving), var)
        *results, last_effect = self._body(body.jaxpr, inputs)
        fixed = {result: inputs[i] for i, result in carried.items() if i not in changing}
        parts = [*moving, *(view for i, view in enumerate(results) if i not in fixed), last_effect]

        key: Hashable = len(changing), len(moving)
        if not test:
            key = key, self._static(eqn.params["length"]), eqn.params["reverse"]
        elif (trips := forms.counted_trips(eqn, operands)) is not None:
            key = key, trips, False
        else:
            consts = loop.split(operands).test_constants
            parts += self._body(test[0].jaxpr, [*consts, *(inputs[i] for i in carried)])
            key = key, self._shape(test[0].jaxpr.outvars[0])
        others = [var for i, var in enumerate(eqn.outvars) if i not in fixed]
        made = iter(self._results(eqn.replace(outvars=others), key, parts))
        return [fixed[i] if i in fixed else next(made) for i in range(len(eqn.outvars))]

    def _in_normal_form(
        self, eqn: ir.Eqn, operands: list[Value], params: dict[str, Any], shapes: list[tuple[int, ...]]
    ) -> Value | None:
        name, shape, dtype = eqn.primitive.name, shapes[-1], getattr(eqn.outvars[0].aval, "dtype", None)
        if name == "dim_as_value":
            # It wraps around as it would at run time, and then differs from Python's own value.
            return np.asarray(params["dim"] % 2**64, np.uint64).astype(dtype)
        same_type = name == "convert_element_type" and ir.dtype(eqn.invars[0]) == dtype
        if same_type or (name in _IDENTITIES and not params.get("dimensions" if name == "reshape" else "")):
            return operands[0].reshape(shape) if isinstance(operands[0], np.ndarray) else operands[0]
        if self._ignores_index_width and ir.is_index_cast(eqn) and isinstance(operands[0], Elements):
            return operands[0]
        if Elements not in map(type, operands):
            known = [np.reshape(x, own) for x, own in zip(operands, shapes)]
            if (folded := constants.fold(name, known, params, shape, dtype)) is not None:
                return folded
        if self._ignores_index_width and name == "iota" and dtype in (np.int32, np.int64):
            return self._new((name, shape, params["dimension"]), math.prod(shape))
        if name in _PICKING:
            return self._pick(operands[0], shapes[0], views.picks(name, params, shapes[0], shape), shape)
        if name in families.ELEMENTWISE:
            return self._elementwise(name, operands, params, shapes)
        if picks := forms.known_picks(name, operands, params, shapes):
            if name in ("gather", "dynamic_slice"):
                return self._pick(operands[0], shapes[0], picks, shape)
            return self._put(eqn, operands, picks, shapes)
        if key := forms.without_unit_axes(name, params, shapes):
            if key == forms.NOTHING_TO_REDUCE:
                return operands[0]
            others = [(key, self._parameter(params[key])) for key in forms.other_parameters(params)]
            return self._new((name, dtype, key, *others), math.prod(shape), list(map(self._view, operands)))
        return None

    def _stretch(self, view: Elements, shape: tuple[int, ...], result: tuple[int, ...]) -> Elements:
        if shape == result:
            return view
        if not view.runs:
            return Elements.of(view.base, view.offset, [(math.prod(result), 0)])
        picks = views.Picks([0] * len(shape), [{axis: 1} if size != 1 else {} for axis, size in enumerate(shape)])
        return self._view(self._pick(view, shape, picks, result))

    def _pick(self, value: Value, shape: Sequence[int], picks: views.Picks, result: Sequence[int]) -> Value:
        if isinstance(value, np.ndarray) and constants.is_small(result):
            if value.size == 1:
                return np.full(result, value.ravel()[0])
            return value.ravel()[picks.of(0, 0, views.row_major(shape), result).positions()].reshape(result)
        view = self._view(value)
        if (strides := view.strides(shape)) is None:
            view, strides = self._new("copy", math.prod(shape), [view]), views.row_major(shape)
        return picks.of(view.base, view.offset, strides, result)

    def _put(self, eqn: ir.Eqn, operands: list[Value], picks: views.Picks, shapes: list[tuple[int, ...]]) -> Elements:
        """Pads, updates of slices and scatters to evenly spaced places. A slice's gradient may be any of them."""
        name, count = eqn.primitive.name, math.prod(shapes[-1])
        target, update = (1, 0) if name == "pad" else (0, 1 if name == "dynamic_update_slice" else 2)
        old, new = self._view(operands[target]), self._view(operands[update])
        if name == "pad":
            old = Elements.of(old.base, old.offset, [(count, 0)])
        places = picks.of(0, 0, views.row_major(shapes[-1]), shapes[update])
        how: Hashable = name if name in families.SCATTERS else "scatter", None
        if name == "scatter-add" and forms.are_distinct(places):
            zero = self._view(np.zeros((), ir.dtype(eqn.outvars[0])))
            how = ("scatter", None) if old.base == zero.base else how
        elif name == "scatter":
            how = name, self._parameter(eqn.params["update_jaxpr"]) if eqn.params["update_jaxpr"] else None
        if how == ("scatter", None) and places == Elements.whole(0, count):
            return new
        return self._new(("put", how, places), count, [old, new])

    def _elementwise(
        self, name: str, operands: list[Value], params: dict[str, Any], shapes: list[tuple[int, ...]]
    ) -> Elements:
        shape, count = shapes[-1], math.prod(shapes[-1])
        inputs = [self._stretch(self._view(value), own, shape) for value, own in zip(operands, shapes)]
        key = name, *((key, self._parameter(params[key])) for key in forms.other_parameters(params))
        if all(view.is_uniform for view in inputs):
            one = self._new(key, 1, [Elements(view.base, view.offset, ()) for view in inputs])
            return Elements.of(one.base, 0, [(count, 0)])
        return self._new(key, count, inputs)


def _is_uniform(value: np.ndarray) -> bool:
    bits = value.view(f"u{value.itemsize}")
    return bool(bits.flat[0] == bits.flat[-1] and (bits == bits.flat[0]).all())

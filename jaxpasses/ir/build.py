"""Build jaxprs: keep equations as they are, and make new ones by tracing public JAX functions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, linear_util, source_info_util
from jax.extend.core import primitives
from jax.interpreters import ad, partial_eval

from jaxpasses.ir import read
from jaxpasses.ir.read import Atom, Eqn, Jaxpr, Var

# Gives the source information of an equation that moves into another jaxpr.
_Locator = Callable[[Any], Any]


class Values(dict[Var, Any]):
    """The traced value of each variable, while equations are being replayed."""

    @staticmethod
    def entering(jaxpr: Jaxpr, operands: Sequence[Any]) -> Values:
        return Values({**constants(jaxpr), **dict(zip(jaxpr.invars, operands, strict=True))})

    def read(self, atom: Atom) -> Any:
        return atom.val if isinstance(atom, core.Literal) else self[atom]

    def read_all(self, atoms: Iterable[Atom]) -> list[Any]:
        return [self.read(atom) for atom in atoms]

    def fork(self) -> Values:
        return Values(self)

    def replay(self, eqns: Iterable[Eqn], rule: Callable[[Eqn], Sequence[Any] | None] | None = None) -> None:
        """Evaluate `eqns`. Where `rule` returns results for an equation, they stand in for its own."""
        for eqn in eqns:
            with located_at(eqn):
                results = rule(eqn) if rule else None
                if results is None:
                    results = bind(eqn, self.read_all(eqn.invars))
            self.update(zip(eqn.outvars, results, strict=True))


def bind(eqn: Eqn, operands: Sequence[Any], **changed_params: Any) -> list[Any]:
    """Apply an equation's primitive to new operands."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changed_params})
    results = eqn.primitive.bind(*operands, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def evaluate(jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    return list(jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *operands))


@contextlib.contextmanager
def located_at(eqn: Eqn) -> Iterator[None]:
    """Give new equations the source location, named scopes and metadata of `eqn`."""
    scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes), eqn.ctx.manager:
        yield


def trace(fun: Callable[..., Sequence[Any]], avals: Sequence[Any], *, lower: bool = False, names: Any = None) -> Jaxpr:
    """Trace a function of flat arguments. With `lower`, expand high-level ("hijax") primitives."""
    names = names or core.DebugInfo("jaxpasses", getattr(fun, "__name__", "jaxpasses"), None, None)
    flat = linear_util.wrap_init(fun, debug_info=names)
    jaxpr, _, consts = partial_eval.trace_to_jaxpr_dynamic(flat, avals, lower=lower)
    return core.ClosedJaxpr(jaxpr, consts)


def trace_at(eqn: Eqn, fun: Callable[..., Sequence[Any]], inputs: Sequence[Atom], *, lower: bool = False) -> Jaxpr:
    """Trace a function of `inputs` under the mesh and the settings that hold at `eqn`."""
    with eqn.ctx.manager:
        return trace(fun, [atom.aval for atom in inputs], lower=lower)


def lowered(code: Jaxpr, at: Eqn) -> Jaxpr:
    """Without high-level primitives. JAX cannot expand those once they are put into a body that had none."""
    return trace_at(at, lambda *args: evaluate(code, args), code.invars, lower=True) if code.jaxpr.is_high else code


def trace_tree(fun: Callable[..., Any], avals: Sequence[Any], *, lower: bool = True) -> tuple[Jaxpr, Any]:
    """Trace a function that returns a pytree. Gives the tree's structure too."""
    trees = []

    def flat(*args: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(fun(*args))
        trees.append(tree)
        return leaves

    return trace(flat, avals, lower=lower), trees[0]


def trace_arrays(fun: Callable[..., Any], avals: Sequence[Any]) -> tuple[Jaxpr, Any]:
    """`trace_tree` for a function that must have no state but arrays and refs. Lowering other state would change it."""
    if jax.__version_info__ >= (0, 11):  # which has no such state
        return trace_tree(fun, avals)
    jaxpr, tree = trace_tree(fun, avals, lower=False)
    if any(map(read.has_changing_type, jaxpr.constvars)):
        raise NotImplementedError("it closes over a mutable variable")
    return trace(core.jaxpr_as_fun(jaxpr), avals, lower=True) if jaxpr.jaxpr.is_high else jaxpr, tree


def full_like(atom: Atom, number: float) -> Any:
    """A constant of exactly this type, with its sharding. Zero also works for random keys."""
    if read.has_dtype(atom, jax.dtypes.prng_key):
        aval = read.aval(atom)
        zeros = jax.lax.full(aval.shape, 0, aval.dtype, sharding=None if read.is_unsharded(atom) else aval.sharding)
        return jax.lax.pcast(zeros, tuple(varying), to="varying") if (varying := read.varying_axes(atom)) else zeros
    zeros = ad.zeros_like_aval(atom.aval)
    return with_weak_type(jax.lax.full_like(zeros, number) if number else zeros, read.aval(atom).weak_type)


def varying_like(value: Any, atoms: Iterable[Atom]) -> Any:
    """Inside `shard_map`, type a value as differing between devices wherever one of `atoms` does."""
    missing = frozenset[Any]().union(*map(read.varying_axes, atoms)) - jax.typeof(value).manual_axis_type.varying
    return jax.lax.pcast(value, tuple(sorted(missing)), to="varying") if missing else value


def with_weak_type(value: Any, weak_type: bool) -> Any:
    aval = jax.typeof(value)
    if aval.weak_type == weak_type:
        return value
    convert = primitives.convert_element_type_p
    return convert.bind(value, new_dtype=aval.dtype, weak_type=weak_type, sharding=None)


def differentiated_as(original: Jaxpr, fast: Jaxpr) -> Jaxpr:
    """A program that runs as `fast` and is differentiated as `original`, which must equal it. Both must be pure."""

    @jax.custom_jvp
    def run(*args: Any) -> list[Any]:
        return [with_weak_type(result, False) for result in evaluate(fast, args)]

    def derivative(primals: Any, tangents: Any) -> Any:
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, jax.custom_derivatives.SymbolicZero)]

        def partly(*args: Any) -> list[Any]:
            moved = dict(zip(moving, args))
            return evaluate(original, [moved.get(i, primal) for i, primal in enumerate(primals)])

        return jax.jvp(partly, [primals[i] for i in moving], [tangents[i] for i in moving])

    def typed(*args: Any) -> list[Any]:
        return [with_weak_type(result, aval.weak_type) for result, aval in zip(run(*args), original.out_avals)]

    run.defjvp(derivative, symbolic_zeros=True)
    return trace(typed, original.in_avals)


def assemble(
    invars: Sequence[Var], outvars: Sequence[Atom], eqns: Sequence[Eqn], like: Jaxpr, *, consts: dict[Var, Any]
) -> Jaxpr:
    """A jaxpr from its parts. It keeps the effects of `like`, which enclosing equations declare."""
    inputs = {*consts, *invars}
    effects = {*like.effects, *(effect for eqn in eqns for effect in eqn.effects)}
    effects = {effect for effect in effects if not hasattr(effect, "input") or effect.input in inputs}
    debug_info = like.jaxpr.debug_info.with_unknown_names()
    jaxpr = core.Jaxpr(list(consts), invars, outvars, eqns, effects, debug_info, like.jaxpr.is_high)
    return core.ClosedJaxpr(jaxpr, list(consts.values()))


def identity(like: Atom) -> Jaxpr:
    """The program that returns its one argument."""
    var = core.Var(like.aval)
    names = core.DebugInfo("jaxpasses", "identity", None, None)
    return core.ClosedJaxpr(core.Jaxpr([], [var], [var], [], debug_info=names), [])


def constants(jaxpr: Jaxpr) -> dict[Var, Any]:
    return dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))


def without_constants(jaxpr: Jaxpr, at: Eqn) -> Jaxpr:
    """The same program with its constants held in equations, as a loop's body must be."""
    if not jaxpr.consts:
        return jaxpr
    outvars = [core.Var(atom.aval) for atom in jaxpr.outvars]
    builder = Builder(assemble(jaxpr.invars, outvars, [], jaxpr, consts={}))
    builder.define(outvars, builder._splice(jaxpr, jaxpr.invars, at, _in_place_of(at)), at)
    return builder.finish()


class Builder:
    """Makes a changed copy of one jaxpr, an equation at a time.

    Callers speak only of the original's variables; the builder tracks what each has become.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._jaxpr = jaxpr
        self._constants = constants(jaxpr)
        self._eqns: list[Eqn] = []
        self._renamed: dict[Var, Atom] = {}
        self._set_aside: dict[Var, Eqn] = {}

    def current(self, atom: Atom) -> Atom:
        return self._renamed.get(atom, atom) if isinstance(atom, core.Var) else atom

    def keep(self, eqn: Eqn) -> None:
        if self._renamed and not self._renamed.keys().isdisjoint(read.variables(eqn.invars)):
            eqn = _rewire(eqn, self.current)
        self._eqns.append(eqn)

    def set_aside(self, eqns: Iterable[Eqn]) -> None:
        """Leave out equations that were replaced. If new code turns out to read one, it is kept after all."""
        self._set_aside.update({var: eqn for eqn in eqns for var in eqn.outvars if var not in self._renamed})

    def _bring_back(self, atoms: Iterable[Atom]) -> None:
        for var in read.variables(atoms):
            if eqn := self._set_aside.get(var):
                for result in eqn.outvars:
                    self._set_aside.pop(result, None)
                self._bring_back(eqn.invars)
                self.keep(eqn)

    def alias(self, var: Var, atom: Atom, at: Eqn) -> None:
        """Let the users of `var` read `atom`, which may differ from it in weak type only."""
        atom = self.current(atom)
        if read.is_array(var) and read.aval(var).weak_type != read.aval(atom).weak_type:
            with at.ctx.manager:
                cast = trace(lambda x: [with_weak_type(x, read.aval(var).weak_type)], [atom.aval])
            (atom,) = self._splice(cast, [atom], at, _called_from(at))
        if not read.same_type(var.aval, atom.aval):
            raise TypeError(f"cannot replace a value of type {var.aval} with one of type {atom.aval}")
        self._renamed[var] = atom

    def define(self, outputs: Sequence[Var], results: Sequence[Atom], at: Eqn) -> None:
        for var, result in zip(outputs, results, strict=True):
            if not read.is_dropped(var):
                self.alias(var, result, at)

    def inline(self, eqn: Eqn, body: Jaxpr, operands: Sequence[Atom], scope: str | None = None) -> None:
        """Replace `eqn` by the equations of `body`."""
        self.define(eqn.outvars, self._splice(body, operands, eqn, _called_from(eqn, scope)), eqn)

    def emit(self, outputs: Sequence[Var], inputs: Sequence[Atom], code: Jaxpr, at: Eqn) -> None:
        """Define `outputs` as what `code` makes of `inputs`. Its new equations are attributed to `at`."""
        self._bring_back(inputs)
        self.define(outputs, self._splice(code, inputs, at, _in_place_of(at)), at)

    def finish(self) -> Jaxpr:
        """The new jaxpr, or the original itself if nothing changed."""
        old = self._jaxpr
        same = len(old.eqns) == len(self._eqns) and all(a is b for a, b in zip(old.eqns, self._eqns))
        if same and not self._renamed:
            return old
        outvars = [self.current(atom) for atom in old.outvars]
        return assemble(old.invars, outvars, self._eqns, old, consts=self._constants)

    def _splice(self, body: Jaxpr, operands: Sequence[Atom], at: Eqn, locate: _Locator) -> list[Atom]:
        """Append a copy of `body` with fresh variables, since a body may have many callers."""
        local: dict[Var, Atom] = dict(zip(body.invars, map(self.current, operands), strict=True))

        def lookup(atom: Atom) -> Atom:
            return local[atom] if isinstance(atom, core.Var) else atom

        for var, value in constants(body).items():
            local[var] = var if var in self._constants else self._constant(value, var, at)
        for eqn in body.eqns:
            fresh = [type(var)(var.aval) for var in eqn.outvars]
            self._eqns.append(_rewire(eqn, lookup, outvars=fresh, source_info=locate(eqn.source_info)))
            local.update(zip(eqn.outvars, fresh))
        return [lookup(atom) for atom in body.outvars]

    def _constant(self, value: Any, like: Var, at: Eqn) -> Var:
        """Hold a constant in an equation: loop bodies and branches cannot take on new constants."""
        var, literal = core.Var(like.aval), core.Literal(value, like.aval)
        self._eqns.append(core.new_jaxpr_eqn([literal], [var], primitives.copy_p, {}, set(), at.source_info))
        return var


def _called_from(call: Eqn, scope: str | None = None) -> _Locator:
    """Tracebacks and named scopes are relative to the enclosing jaxpr, so inlining joins them."""
    outer = call.source_info
    scopes = outer.name_stack.extend(scope) if scope else outer.name_stack

    def locate(inner: Any) -> Any:
        if inner.traceback is None or outer.traceback is None:
            traceback = inner.traceback or outer.traceback
        else:
            traceback = inner.traceback + outer.traceback
        return source_info_util.SourceInfo(traceback, scopes + inner.name_stack)

    return locate


def _in_place_of(old: Eqn) -> _Locator:
    """A replayed equation keeps its traceback, and a new one takes that of `old`. Joined, they would keep doubling."""

    def locate(own: Any) -> Any:
        return own if source_info_util.summarize(own) else own.replace(traceback=old.source_info.traceback)

    return locate


def _rewire(eqn: Eqn, lookup: Callable[[Atom], Atom], **changes: Any) -> Eqn:
    old: Any = eqn.effects
    effects = old and {e.replace(lookup(e.input)) if hasattr(e, "input") else e for e in old}
    return eqn.replace(invars=[lookup(atom) for atom in eqn.invars], effects=effects, **changes)

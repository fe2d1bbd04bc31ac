"""Loops around a random block, which end at different trips or repeat work. Each takes the machine that runs it."""

import jax
import jax.numpy as jnp
from jax import lax


def _where(flag, these, those):
    return [jnp.where(flag, a, b) for a, b in zip(these, those)]


def freeze(machine, block, values):
    def step(state, i):
        values, done = state
        values = _where(done, values, machine.with_m(i).run(block, values))
        return (values, done | (i >= machine.scalars["n"] * 3)), values[0]

    (values, _), rows = lax.scan(step, (values, machine.scalars["f"] > 1), jnp.arange(9), reverse=len(block) == 2)
    return [jnp.cos(jnp.arange(9.0) @ rows), *values[1:]]


def mask(machine, block, values):
    """The state goes on changing, unread."""

    def step(i, state):
        values, total, alive = state
        values = machine.run(block, values)
        return values, total + alive * values[0], alive * (i < machine.scalars["m"] * jnp.arange(4))

    return [lax.fori_loop(0, 8, step, (values, values[0], jnp.ones_like(values[0])))[1] / 8, *values[1:]]


def schedule(machine, block, values):
    def step(i, values):
        return lax.cond(i < machine.scalars["n"] * 2, lambda: machine.run(block, values), lambda: values)

    return lax.fori_loop(0, 7, step, values)


def settle(machine, block, values):
    """The first vector comes to rest, or swaps its halves for ever."""

    def step(_, x):
        pulled = jnp.tanh(machine.run(block, values)[0])
        return jnp.where(machine.scalars["f"] > 0, jnp.roll(x, 2), jnp.maximum(x - 0.75, pulled))

    trips = 11 if machine.differentiable else 9 + machine.scalars["n"]
    return [lax.fori_loop(0, trips, step, values[0]), *values[1:]]


def uneven(machine, block, values):
    if machine.differentiable:
        return schedule(machine, block, values)

    def one(trips):
        def step(i, state):
            values = machine.with_m(i).run(block, state[0])
            return values, state[1].at[i].set(values[0][0])

        return lax.fori_loop(0, trips, step, (values, jnp.zeros(8, values[0].dtype)))

    lanes, logs = jax.vmap(one)((jnp.arange(7) * machine.scalars["n"]) ** 2 % 11)
    weights = jnp.arange(7.0) / 21
    return [weights @ lanes[0] + weights @ logs.reshape(7, 2, 4).mean(1), weights @ lanes[1], lanes[2][5], lanes[3][3]]


def layers(machine, block, values):
    def layer(x, i):
        own = machine.with_m(i).run(block, [jnp.sin(values[0] * i), *values[1:]])
        return jnp.tanh(x @ (jnp.outer(own[0], own[1]) @ jnp.outer(values[1], values[2])) / 4 + x), None

    return [lax.fori_loop(0, 3, lambda _, x: lax.scan(layer, x, jnp.arange(2))[0], values[0]), *values[1:]]


def ring(machine, block, values):
    def step(i, state):
        rows, x = state
        at, new = i * machine.scalars["n"] % 9, machine.run(block, [x, *values[1:]])[0]
        if len(block) == 1:
            arms = [lambda: rows.at[at].set(new), lambda: rows, lambda: rows.at[at + 1].add(new).at[0].set(x)]
            return lax.switch(i % 3, arms), new
        return rows.at[at].set(rows[i] if len(block) == 2 else new).at[i].set(rows[at]), jnp.sin(new - rows[at])

    rows, x = lax.fori_loop(0, 6, step, (jnp.outer(jnp.arange(9.0) / 9, values[1]), values[0]))
    return [x, jnp.cos(jnp.arange(9.0) @ rows), *values[2:]]

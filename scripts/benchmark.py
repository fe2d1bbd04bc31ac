"""Time `jax.jit`, `optimize`, a hand-tuned twin and Enzyme-JAX on each program, and print a Markdown table.

    scripts/figures      # installs all that is needed, runs every row and draws docs/benchmark.svg
    python scripts/benchmark.py [GROUP | shares | PROGRAM ...]

Run it on a quiet machine. It exits with 1 if the result of `optimize` or of a twin is wrong.
"""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np
from measuring.timing import agree, interleave, prepare, speed_up, trace_once
from workloads import benchmark as workloads
from workloads import twins

from jaxpasses import optimize

SHARES = (0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9, 1)
COLUMNS = ("jit", "optimize", "twin", "Enzyme")
HEADER = """\
| Program | jit | optimize | Twin | Enzyme | First call, s | Scratch memory, MB |
|---|--:|--:|--:|--:|--:|--:|"""


def enzyme(fun, **options):
    from enzyme_ad.jax import enzyme_jax_ir

    return jax.jit(enzyme_jax_ir()(fun), **options)


def race(work, twin, with_enzyme, budget):
    """The contenders, their times, and the names of those that are wrong."""
    trace_once(work)
    entered = {"jit": prepare(work, jax.jit), "optimize": prepare(work, optimize)}
    if twin:
        entered["twin"] = prepare(work, jax.jit, twin)
    if with_enzyme:
        entered["Enzyme"] = prepare(work, enzyme)
    right = entered["jit" if work.comparable else "twin"].result
    wrong = [name for name, one in entered.items() if not agree(one.result, right)]
    times = interleave([one.run for one in entered.values()], work.args, budget)
    return entered, dict(zip(entered, times)), wrong


def row(name, entered, times, wrong):
    def each(figure):
        return " / ".join(f"{getattr(entered[c], figure):.1f}" if c in entered else "-" for c in COLUMNS)

    speeds = {column: f"{speed_up(times['jit'], own):.2f}x" for column, own in times.items()}
    speeds["jit"] = f"{np.median(times['jit']) * 1e3:.1f} ms"
    cells = [speeds.get(column, "-") + " (wrong)" * (column in wrong) for column in COLUMNS]
    return f"| `{name}` | {' | '.join(cells)} | {each('first_call')} | {each('scratch_memory')} |"


def bandwidth_share(work, times, budget):
    """Each token reads every weight once, except the table of positions."""
    positions = work.args[0]["transformer"]["wpe"]["embedding"]
    weights = sum(x.nbytes for x in jax.tree.leaves(work.args[0])) - positions.nbytes
    matrix = jnp.ones((weights // 4 // 1024, 1024))
    readers = [jax.jit(jnp.sum), jax.jit(lambda matrix: matrix @ matrix[0])]
    limit = interleave(readers, (matrix,), budget).min()
    token = times.min() / (workloads.GPT2_LENGTH - workloads.GPT2_PROMPT)
    return (
        f"distilgpt2 takes {token * 1e3:.1f} ms per token. Reading its {weights / 1e6:.0f} MB of weights takes"
        f" {limit * 1e3:.1f} ms at {weights / limit / 1e9:.0f} GB/s, so it runs at {limit / token:.0%} of that limit."
    )


def print_shares(budget):
    """Print the speed-up at each share of flagged lanes, and return what was wrong."""
    races = [race(workloads.flagged_lanes(share), None, False, budget) for share in SHARES]
    print("\n| Flagged lanes |", *(f"{share:.0%} |" for share in SHARES))
    print("|---|" + "--:|" * len(SHARES))
    print("| Speed-up |", *(f"{speed_up(times['jit'], times['optimize']):.2f}x |" for _, times, _ in races))
    return [f"{share:.0%} flagged" for share, (*_, wrong) in zip(SHARES, races) if wrong]


def main():
    builders = {build.__name__: (group, build) for group, members in workloads.GROUPS.items() for build in members}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wanted", nargs="*", help="groups or programs; the default is all")
    parser.add_argument("--seconds", type=float, default=3, help="the least time to measure each row")
    parser.add_argument("--enzyme", action="store_true", help="also time Enzyme-JAX; needs the enzyme extra")
    parser.add_argument("--chart", metavar="FILE", help="draw the speed-ups, as SVG or PNG")
    options = parser.parse_args()
    if unknown := set(options.wanted) - {*builders, *workloads.GROUPS, "shares"}:
        parser.error(f"no such group or program: {', '.join(sorted(unknown))}")

    machine = f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"
    print(f"{machine}\n\n{HEADER}")
    speeds, notes, faults = {}, [], []
    for name, (group, build) in builders.items():
        if options.wanted and not {name, group} & set(options.wanted):
            continue
        work = build()
        entered, times, wrong = race(work, twins.BY_PROGRAM.get(name), options.enzyme, options.seconds)
        print(row(name, entered, times, wrong), flush=True)
        speeds[name] = {column: speed_up(times["jit"], times[column]) for column in COLUMNS[1:] if column in times}
        faults += [f"{name} under {column}" for column in wrong if column in ("optimize", "twin")]
        notes += [bandwidth_share(work, times["optimize"], options.seconds)] if build is workloads.distilgpt2 else []
    print("", *notes, sep="\n")

    if options.chart:
        from measuring import chart

        chart.draw(speeds, COLUMNS[1:], machine, options.chart)
    if not options.wanted or {"shares", "lanes"} & set(options.wanted):
        faults += print_shares(options.seconds)
    if faults:
        sys.exit(f"wrong results: {', '.join(faults)}")


if __name__ == "__main__":
    main()

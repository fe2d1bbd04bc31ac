"""Compile each program of the benchmark for an H100, and print a Markdown table of what XLA makes of it.

    pip install -e ".[benchmark,gpu-compiler]"
    JAX_PLATFORMS=cpu python scripts/gpu_programs.py [GROUP | PROGRAM ...]

No device is needed and nothing runs. It exits with 1 if a program needs over 1.2x jit's scratch memory, and 2 MB
more, without a remark that says so.
"""

import argparse
import functools
import sys

import jax
from measuring import h100
from workloads import benchmark as workloads
from workloads import twins

from jaxpasses import explain, optimize

# Without a device XLA guesses how to split each product, and that guess alone can take a little memory.
MOST_MEMORY, SLACK = 1.2, 2 * 2**20
HEADER = """\
| Program | Rewritten by | Kernels | Conditionals | Loops | GFLOP | MB moved | Scratch memory, MB |
|---|---|--:|--:|--:|--:|--:|--:|"""
FIGURES = [
    lambda program: f"{program.kernels:,}",
    lambda program: program.count("conditional"),
    lambda program: program.count("while"),
    lambda program: f"{program.flops / 1e9:.2f}" if program.flops >= 0 else "?",
    lambda program: f"{program.bytes / 2**20:,.0f}",
    lambda program: f"{program.scratch / 2**20:,.1f}",
]


def check(name, work):
    """Print the program's row, and return whether its memory is accounted for."""

    def compiled(decorate, fun):
        return h100.compile_program(decorate(functools.partial(fun), **work.options), *work.args)

    report = explain(work.fun, platform="gpu")(*work.args)
    applied = [remark for remark in report.remarks if remark.applied and report.after is not report.before]
    programs = [compiled(jax.jit, work.fun)]
    if report.after is not report.before:
        programs.append(compiled(optimize, work.fun))
        programs += [compiled(jax.jit, twins.BY_PROGRAM[name])] if name in twins.BY_PROGRAM else []
    names = ", ".join(dict.fromkeys(remark.pass_name for remark in applied)) or "-"
    cells = (" / ".join(str(figure(program)) for program in programs) for figure in FIGURES)
    print(f"| `{name}` | {names} | {' | '.join(cells)} |", flush=True)
    is_lean = all(ours.scratch <= MOST_MEMORY * programs[0].scratch + SLACK for ours in programs[1:2])
    return is_lean or any("more memory" in remark.message for remark in applied)


def main():
    builders = {build.__name__: (group, build) for group, members in workloads.GROUPS.items() for build in members}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wanted", nargs="*", help="groups or programs; the default is all")
    wanted = set(parser.parse_args().wanted)
    if unknown := wanted - {*builders, *workloads.GROUPS}:
        parser.error(f"no such group or program: {', '.join(sorted(unknown))}")

    print(f"JAX {jax.__version__}. Each cell has jit / optimize / twin.\n\n{HEADER}")
    chosen = {name: build for name, (group, build) in builders.items() if not wanted or {name, group} & wanted}
    if hungry := [name for name, build in chosen.items() if not check(name, build())]:
        sys.exit(f"more memory without a remark: {', '.join(hungry)}")


if __name__ == "__main__":
    main()

"""Plant one fault in each pass, in a copy of the project, and show which of its own tests catches it.

    pip install -e ".[test]"
    python scripts/plant_faults.py [PASS ...]

Every fault leaves the program well formed and changes its results. It exits with 1 if one goes unnoticed.
"""

import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).parent.parent

# The file, a piece of it, and what takes its place.
FAULTS = {
    "Simplify": ("rewriting/sharing.py", "(ir.operation_key(eqn), *operands", "(eqn.primitive, *operands"),
    "ShareOperands": ("analysis/choices.py", "for case in eqn.invars[1:]}) == 1", "for case in eqn.invars[1:]}) <= 2"),
    "PruneSwitches": (
        "rewriting/resolving.py",
        "assuming(index, body.index)",
        "assuming(index, count - 1 - body.index)",
    ),
    "ComputeParts": ("passes/parts/shifts.py", "start=span.start - low", "start=span.start + low"),
    "SkipZeros": ("emit/flagged.py", "self._size) < self._flagged", "self._size) <= self._flagged"),
    "IndexOneHots": ("passes/zeros/hot_rows.py", "(ids <= high)", "(ids < high)"),
    "BlockAttention": ("passes/attention/blocked.py", "True if width is None else self._is_exact(tiles)", "True"),
    "TrimPadding": ("passes/attention/tail_tests.py", "positions >= run.length", "positions > run.length"),
    "DeriveKVCache": (
        "passes/attention/stepping.py",
        "like.shape, axis) < position",
        "like.shape, axis) < position - 1",
    ),
    "HoistInvariants": ("passes/loops/summed_cotangents.py", "total + values[var] for", "values[var] for"),
    "DropFinishedLanes": (
        "passes/lanes/lane_loops.py",
        "before.goes_on, before.trips)",
        "before.goes_on, so_far.trips - 1)",
    ),
    "WriteInPlace": ("passes/loops/branch_writes.py", "which == case, []", "which >= case, []"),
    "ExitEarly": ("passes/loops/exit_early.py", "trips + 1).max() + 1, length)", "trips).max(), length)"),
    "FunctionalizeConds": ("passes/branches/regions.py", "eqn.invars[1 + arm]", "eqn.invars[1 + case]"),
    "MergeConds": ("passes/branches/unswitch.py", "[choice.arms[case]]", "[choice.arms[0]]"),
    "SplitStackedCarries": (
        "passes/loops/split_stacked_carries.py",
        "jnp.stack(x, axes[i])",
        "jnp.stack(x[::-1], axes[i])",
    ),
    "FoldTransposes": ("analysis/views.py", "for place in self.places]", "for place in range(len(self.places))]"),
    "WindowAttention": ("passes/attention/windowed.py", "last + 1 - first, length", "last - first, length"),
    "CompactLanes": ("emit/flagged.py", "+ (size - 1)) // size", "+ 0) // size"),
    "NarrowSelects": (
        "emit/masked_writes.py",
        "lax.select(mask, update, idle)",
        "lax.select(mask, update, update)",
    ),
    "TransposeKVCache": (
        "emit/moving.py",
        "= _permuted(operands[-len(order) :], order)",
        "= operands[-len(order) :]",
    ),
    "Respell": (
        "passes/spellings/convolutions/operands.py",
        "for number, axis in zip(tap, axes)]",
        "for number, axis in zip(tap[::-1], axes)]",
    ),
    "StoreStencils": (
        "passes/layout/store_stencils.py",
        "ir.bind(eqn, operands))",
        "ir.bind(eqn, operands[:1] * len(operands)))",
    ),
    "SplitShortAxes": ("passes/short_axes/rules.py", "index.array >= position", "index.array > position"),
    "FuseSmallLoops": ("emit/doubts.py", "(state[0] & is_sure,", "(is_sure,"),
    "TileLargeValues": ("passes/tiling/planning.py", "span.low + shift, span.high + shift", "span.low, span.high"),
    "RollLoops": ("passes/rolling/looping.py", "queues[place][0] for", "queues[place][-1] for"),
    "OutlineSubgraphs": ("analysis/dependence.py", "earlier.update(memory.reads_since)", "pass"),
    "EraseShapes": ("shapes/padding.py", "axis) < self.true(", "axis) <= self.true("),
}


def first_failure(name):
    file, old, new = FAULTS[name]
    with tempfile.TemporaryDirectory() as copy:
        shutil.copy(ROOT / "pyproject.toml", copy)
        for part in ("jaxpasses", "tests"):
            shutil.copytree(ROOT / part, f"{copy}/{part}", ignore=shutil.ignore_patterns("__pycache__"))
        path = pathlib.Path(copy, "jaxpasses", file)
        if old not in path.read_text():
            sys.exit(f"the fault for {name} no longer fits {file}")
        path.write_text(path.read_text().replace(old, new, 1))
        snake_case = "_".join(re.findall("KV|[A-Z][a-z]+", name)).lower()
        (own,) = pathlib.Path(copy, "tests").rglob(f"test_{snake_case}.py")
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", own]
        run = subprocess.run(command, cwd=copy, env=os.environ | {"PYTHONPATH": copy}, capture_output=True, text=True)
    return next(iter(re.findall(r"^FAILED tests/(\S+)", run.stdout, re.M)), None)


def main(wanted):
    if unknown := set(wanted) - FAULTS.keys():
        sys.exit(f"no such pass: {', '.join(sorted(unknown))}")
    missed = []
    for name in wanted or FAULTS:
        test = first_failure(name)
        print(f"{name}: {f'caught by {test}' if test else 'NOT CAUGHT'}", flush=True)
        if test is None:
            missed.append(name)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main(sys.argv[1:])

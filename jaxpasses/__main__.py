"""Run a script with jax.jit meaning jaxpasses.optimize, and list the functions that gain."""

# Nothing may import JAX before the script does, since JAX reads the script's JAX_* variables as it is imported.

from __future__ import annotations

import argparse
import atexit
import builtins
import importlib.machinery
import io
import os
import pathlib
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable
from typing import Any


def main() -> None:
    options = _parse_arguments()
    sys.argv = options.command
    atexit.register(_mention_if_unused)
    if "jax" in sys.modules:
        _start(options)
    else:
        sys.meta_path.insert(0, _AfterImport(lambda: _start(options)))
    try:
        _run(sys.argv[0], options.is_module)
    except BaseException:
        sys.excepthook = _without_own_frames(sys.excepthook)
        raise


def _parse_arguments() -> argparse.Namespace:
    usage = "%(prog)s [--measure] [--report FILE] [--strict] (SCRIPT | -m MODULE) [ARG ...]"
    parser = argparse.ArgumentParser("python -m jaxpasses", usage, __doc__, allow_abbrev=False)
    parser.add_argument("--measure", action="store_true", help="time the run, and race its functions against jit")
    parser.add_argument("--report", metavar="FILE", type=pathlib.Path, help="also write a report in HTML")
    parser.add_argument("--strict", action="store_true", help="keep a NaN or infinity that is multiplied by zero")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("command", metavar="SCRIPT", nargs=argparse.REMAINDER, help="all that follows is its own")
    options = parser.parse_args()
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("name a script to run, or a module after -m")
    if not options.is_module and not os.path.exists(options.command[0]):
        parser.error(f"there is no file {options.command[0]!r}")
    if options.report:
        # The script may change the directory, and may run for hours before the report is written.
        options.report = options.report.expanduser().resolve()
        if options.report.is_dir() or not options.report.parent.is_dir():
            parser.error(f"--report needs a file in a folder that exists, not {str(options.report)!r}")
        if not options.is_module and options.report == pathlib.Path(options.command[0]).resolve():
            parser.error("--report would overwrite the script")
    return options


def _run(target: str, is_module: bool) -> None:
    """As Python does. The public functions of `runpy` take `__main__` away too early, and change `sys.argv`."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]  # what the interpreter itself calls
    path = os.path.abspath(target)
    if is_module:
        run_as_main(target)
    elif pkgutil.get_importer(path):  # a folder or an archive
        sys.path[: 0 if sys.flags.safe_path else 1] = [path]
        run_as_main("__main__", alter_argv=False)
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __cached__=None)
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(path))
        source = pathlib.Path(path).read_bytes()
        exec(pkgutil.read_code(io.BytesIO(source)) or compile(source, path, "exec", dont_inherit=True), vars(main))


class _AfterImport:
    """An import hook that acts once, when JAX or jaxpasses has been imported."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        # Under `python -m`, our package was imported without its contents.
        self._own_spec = sys.modules.pop("jaxpasses").__spec__

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("jax", "jaxpasses"):
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = self._own_spec if name == "jaxpasses" else next(filter(None, others))
        load = spec.loader.exec_module

        def load_and_act(module: types.ModuleType) -> None:
            action, self._action = self._action, lambda: None
            load(module)
            action()

        spec.loader.exec_module = load_and_act
        return spec


def _start(options: argparse.Namespace) -> None:
    from jaxpasses.measure.calls import Stopwatch
    from jaxpasses.measure.whole_run import measure_run
    from jaxpasses.pipeline import Pipeline
    from jaxpasses.replace_jit import Replacement

    pipeline, stopwatch = Pipeline.create(None, options.strict, verify=False), Stopwatch() if options.measure else None
    watch = stopwatch.watch if stopwatch else lambda compiled: compiled
    summary = Replacement(pipeline, keeps_programs=bool(options.report), watch=watch)

    # Registered after JAX's own exit handlers, so it runs before them, and after the script's threads have ended.
    @atexit.register
    def finish() -> None:
        print(summary, file=sys.__stderr__)
        measured = measure_run(stopwatch, summary) if stopwatch else ""
        if options.report:
            summary.save(options.report)
            print(f"The report is in {options.report}", file=sys.__stderr__)
        if measured:
            print(f"\n{measured}", file=sys.__stderr__)


def _mention_if_unused() -> None:
    if "jax" not in sys.modules:
        print("jaxpasses: JAX was never imported, so there is nothing to report.", file=sys.__stderr__)


def _without_own_frames(excepthook: Callable[..., Any]) -> Callable[..., Any]:
    def hook(kind: type[BaseException], error: BaseException, entry: types.TracebackType | None) -> None:
        while entry and any(entry.tb_frame.f_globals is own for own in (globals(), vars(runpy))):
            entry = entry.tb_next
        excepthook(kind, error.with_traceback(entry), entry)

    return hook


if __name__ == "__main__":
    main()

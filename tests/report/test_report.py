"""The report's page, its text, and its details."""

import html.parser
import re

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from firing import ARGS, PROGRAMS
from helpers import X, count, line_of, mesh, tower
from jax import lax
from jax.sharding import PartitionSpec as P
from workloads import scaling

from jaxpasses import explain, optimize
from jaxpasses.report import costs
from jaxpasses.report.diff import diff


def step(flag, x):
    y = jnp.sin(x)
    return jnp.where(flag, tower(y), y)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text, self.unclosed = set(), set(), "", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        self.unclosed += [tag] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self.unclosed.pop() == tag

    def handle_data(self, data):
        self.text += data


def kinds(before, after, primitive):
    return [line.kind for line in diff(before, after) if f"= {primitive}" in line.text]


def test_the_page_groups_remarks_with_their_source_lines():
    report = explain(step)(True, X)
    page = Page(report._repr_html_())
    assert not page.unclosed
    for part in ["FunctionalizeConds 1 applied", report.remarks[0].message, "jnp.where(flag, tower(y), y)", "= cond"]:
        assert part in page.text


def test_the_saved_file_stands_alone(tmp_path):
    report = explain(step, details=True)(True, X)
    report.save(tmp_path / "report.html")
    source = (tmp_path / "report.html").read_text(encoding="utf-8")
    page = Page(source)
    assert source.startswith("<!doctype html>") and not page.unclosed
    assert not page.tags & {"script", "link", "img"} and not page.attributes & {"src", "href"}
    assert "url(" not in source and "@import" not in source
    assert report.compiled_after.hlo.splitlines()[-2] in page.text and "stablehlo.case" in page.text


def test_the_users_text_stays_text(tmp_path):
    hostile = '"><script>alert(1)</script><img src=x>&amp;'
    file = tmp_path / '"><img src=x>.py'
    file.write_text(f"def fun(x):\n    with named_scope({hostile!r}):\n        return name(x + 1, {hostile!r})\n")
    names = {"named_scope": jax.named_scope, "name": jax.ad_checkpoint.checkpoint_name}
    exec(compile(file.read_text(), str(file), "exec"), names)

    def my_pass(jaxpr, context):
        context.missed(jaxpr.eqns[0], hostile)
        return jaxpr

    my_pass.__name__ = names["fun"].__name__ = hostile
    report = explain(optimize(names["fun"], passes=[my_pass]), details=True)(X)
    report.save(tmp_path / "report.html")
    for page in (Page(report._repr_html_()), Page((tmp_path / "report.html").read_text(encoding="utf-8"))):
        assert not page.tags & {"script", "img"} and "src" not in page.attributes
        assert page.text.count(hostile) >= 4


def test_the_diff_tells_moved_from_added_and_removed():
    report = explain(step)(True, X)
    sides = report.before, report.after
    assert (kinds(*sides, "sin"), kinds(*sides, "cond"), kinds(*sides, "select_n")) == (
        ["same"],
        ["added"],
        ["removed"],
    )
    assert set(kinds(*sides, "dot_general")) == {"moved"}
    assert {line.kind for line in diff(report.before, report.before)} == {"same"}


def test_the_diff_keeps_names_after_an_insertion():
    def program(extra):
        return jax.make_jaxpr(lambda x: jnp.exp(jnp.cos(jnp.sin(x) if extra else x)))(1.0)

    old, new = ([line.text for line in diff(program(False), program(extra))] for extra in (False, True))
    assert old[-2:] == new[-2:] and "= exp" in old[-2]


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_diff_accounts_for_every_equation(name):
    chosen, fun = PROGRAMS[name]
    report = explain(optimize(fun, passes=[chosen]))(*ARGS)
    lines = [line for line in diff(report.before, report.after) if line.is_equation]
    for side, absent in [(report.before, "added"), (report.after, "removed")]:
        assert sum(line.kind != absent for line in lines) == sum(line.is_equation for line in diff(side, side))
    assert not Page(report._repr_html_()).unclosed


def test_costs_go_to_their_lines_and_count_a_loops_trips():
    def looped(flag, x):
        return lax.scan(lambda x, _: (step(flag, x), None), x, length=10)[0]

    def spans(fun):
        report = explain(fun)(True, X)
        whole, lines, _ = costs.rows(report.before, report.after, "cpu", 10)
        return whole, {row.place.source: row for row in lines}

    (whole, lines), (_, in_loop) = spans(step), spans(looped)
    assert whole.after.least < whole.before.least / 2 and whole.before.least == whole.before.most
    sine = line_of(step, "jnp.sin")
    assert lines[sine].after == lines[sine].before
    assert in_loop[sine].before.most == pytest.approx(10 * lines[sine].before.most)
    assert max(lines.values(), key=lambda row: row.before.most).after.least == 0


@pytest.mark.slow
def test_a_large_program_stays_small_in_a_notebook_and_whole_in_a_file(tmp_path):
    def fun(flag, x):
        y = x
        for _ in range(7500):
            x, y = lax.sin(x), lax.cos(y)
        return lax.select(flag, x, y * 2)

    report = explain(optimize(fun, passes=scaling.UNROLLED))(True, X)
    shown = report._repr_html_()
    assert len(shown) < 100_000 and "report.save" in shown and "= cond" in shown
    report.save(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("= sin") == 7500


@pytest.mark.parametrize("columns", [40, 80])
def test_the_text_fits_the_terminal(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    report = explain(step, details=True)(True, X)
    assert max(map(len, str(report).splitlines())) <= columns
    assert report.remarks[0].message in " ".join(str(report).split())


def test_details_are_what_jit_and_optimize_compile():
    plain = explain(step)(True, X)
    assert (plain.steps, plain.compiled_before, plain.compiled_after) == ([], None, None)
    report = explain(optimize(step, donate_argnums=1), details=True)(True, X)
    assert "FunctionalizeConds" in [name for name, _ in report.steps] and report.steps[-1].jaxpr is report.after
    for found, decorate in [(report.compiled_before, jax.jit), (report.compiled_after, optimize)]:
        real = decorate(step, donate_argnums=1).lower(True, X).compile()
        assert found.flops == real.cost_analysis()["flops"]
        assert found.scratch_bytes == real.memory_analysis().temp_size_in_bytes
        assert "input_output_alias" in found.hlo
        assert ("conditional(" in found.hlo) == ("stablehlo.case" in found.stablehlo) == (decorate is optimize)


def test_details_for_an_absent_platform_are_stablehlo_only():
    report = explain(step, platform="tpu", details=True)(True, X)
    assert "stablehlo.dot_general" in report.compiled_after.stablehlo and report.compiled_after.hlo is None
    assert "only StableHLO" in report._repr_html_() and "FLOPs" not in str(report)


def test_details_keep_shardings():
    rows = jax.NamedSharding(mesh(), P("i"))
    fun = optimize(lambda x, unused, n: (x.sum() * n, None), static_argnums=2)
    report = explain(fun, details=True)(jax.device_put(X, rows), [None, 1.0], 3)
    assert "all-reduce" in report.compiled_before.hlo


def test_details_with_refs_keys_and_padding():
    def fun(ref, key):
        ref[...] += jax.random.normal(key, ref.shape)

    ref = jax.new_ref(jnp.zeros(3))
    report = explain(fun, details=True)(ref, jax.random.key(0))
    assert "f32[3]" in report.compiled_after.hlo and "random_bits" in report._repr_html_() and not ref[...].any()

    report = explain(optimize(lambda x: x.mean(), dynamic="n"), details=True)(np.ones(37, np.float32))
    assert report.steps[0].pass_name == "EraseShapes"
    assert "f32[37]" in report.compiled_before.hlo and "f32[37]" not in report.compiled_after.hlo


def test_a_nested_functions_rewrites_show_on_the_right_side():
    inner = optimize(step, strict=True)
    report = explain(lambda flag, x: inner(flag, x + 1), details=True)(True, X)
    assert (count(report.before, "cond"), count(report.after, "cond")) == (0, 1)
    assert "conditional(" not in report.compiled_before.hlo and "No rewrite applies" not in str(report)


def test_a_function_with_no_equations():
    assert re.search(
        "No rewrite applies.*Whole program", Page(explain(lambda: None, details=True)()._repr_html_()).text, re.S
    )

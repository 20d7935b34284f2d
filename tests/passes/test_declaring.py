"""Declaring epilogues, checking them, and offering passes."""

import ast
import runpy
from pathlib import Path

import pytest
import torch
from torch import Tensor

import graphsplit
import graphsplit_passes
from graphsplit import GraphsplitError
from graphsplit.fusion import discovery
from graphsplit.testing import assert_epilogue
from tests.passes.support import added, attend, attended, check, gated, normed, program, project
from tests.support import accumulate, contiguous_like_input, warned

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("op", "fused", "function", "message"),
    [
        (torch.sin, gated, None, "torch.sin is not a custom op"),
        ("fusing::atend", gated, None, "Did you mean 'fusing::attend'"),
        (attend, attend, None, "must be another op"),
        (project, gated, None, r"(?s)takes the arguments of fusing::project.*Tensor gate"),
        (accumulate, gated, lambda out, gate: out, "returns nothing"),
        (attend, gated, lambda out: out, r"a function of \(result, gate\)"),
        (attend, gated, lambda out, gate: out if gate.sum() else gate, "cannot be traced"),
        (attend, gated, lambda out, gate: out * gate * torch.ones(1), "no other tensors"),
        (attend, gated, lambda out, gate: out.sigmoid(), "does not depend on its argument 'gate'"),
    ],
)
def test_bad_declarations(op, fused, function, message):
    with pytest.raises(GraphsplitError, match=message):
        graphsplit.epilogue(op, fused=fused)(function)


def test_both_ops_must_write_to_the_same_arguments():
    @graphsplit.split_op("fusing::forgets")
    def forgets(q: Tensor, kv: Tensor, gate: Tensor) -> Tensor: ...

    with pytest.raises(GraphsplitError, match=r"mutates_args=\['kv'\]"):
        graphsplit.epilogue(attend, fused=forgets)


def test_names_and_positions_that_disagree_are_refused():
    @graphsplit.split_op("fusing::shifted", mutates_args=("kv",))
    def shifted(q: Tensor, kv: Tensor, cache: Tensor) -> Tensor: ...

    with pytest.raises(GraphsplitError, match=r"by name.*'cache'\], but by position.*'kv'\]"):
        graphsplit.epilogue(attend, fused=shifted)


def test_a_redefined_op_loses_its_epilogue():
    def define():
        @graphsplit.split_op("fusing::again", mutates_args=("cache",))
        def again(q: Tensor, cache: Tensor) -> Tensor: ...

        return again

    graphsplit.epilogue(define(), fused=gated)(lambda out, gate: out * gate)
    define()
    assert "fusing::gated" not in graphsplit_passes.passes()


@pytest.mark.parametrize(
    ("passes", "message"),
    [(["fusing::gate"], "Did you mean 'fusing::gated'"), ("fusing::gated", "a list of names")],
)
def test_bad_passes_option(passes, message):
    with pytest.raises(GraphsplitError, match=message):
        graphsplit.wrap(torch.sin, "breakable", passes=passes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_passes_right_ops_and_changes_nothing(device, dtype):
    args = torch.randn(3, 4, 6, device=device).to(dtype).unbind()
    before = [tensor.clone() for tensor in args]
    assert_epilogue(gated, args)
    assert_epilogue(added, args[:2], kwargs={"factor": 3.0})
    assert_epilogue(normed, (args[0], 1.0, args[1], args[2][0]))
    torch.testing.assert_close(list(args), before, rtol=0, atol=0)
    with pytest.raises(GraphsplitError, match="no fused op"):
        assert_epilogue(attend, args[:2])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda out, cache, gate: out * 1.001, r"its result differs in 24 of 24 .* At \[0, 0\]"),
        (lambda out, cache, gate: out.double(), r"float64\[4, 6\] on cpu, and should be"),
        (lambda out, cache, gate: out.index_fill(0, torch.tensor(2), torch.nan), "it is nan"),
        (lambda out, cache, gate: (cache[1, 2].add_(1), out)[1], "leaves in `cache` differs in 1 "),
        (lambda out, cache, gate: (gate.neg_(), out)[1], "it writes to `gate`"),
        (
            lambda out, cache, gate: out.t().contiguous().t(),
            r"fake .*\[6, 1\], and its body .*\[1, 4",
        ),
    ],
)
def test_the_check_fails_wrong_ops(fault, message):
    @graphsplit.split_op("fusing::wrong", mutates_args=("cache",))
    def wrong(q: Tensor, cache: Tensor, gate: Tensor) -> Tensor:
        return fault(attended(q, cache) * gate, cache, gate)

    wrong.register_fake(contiguous_like_input)
    graphsplit.epilogue(attend, fused=wrong)(lambda out, gate: out * gate)
    with pytest.raises(AssertionError, match=message):
        assert_epilogue(wrong, torch.randn(3, 4, 6).unbind())


def test_the_check_fails_nan_on_both_sides():
    with pytest.raises(AssertionError, match="it is nan, and should be nan"):
        assert_epilogue(gated, torch.full((3, 4), torch.nan).unbind())


THIRD_PARTY = """
import torch
from graphsplit.passes import usual_name

def passes():
    return {"doubling": doubling}

def doubling(rewriting):
    for node in list(rewriting.graph.nodes):
        if usual_name(node) == "add" and node.args[0] is node.args[1]:
            rewriting.note_fusion(node)
            rewriting.replace(node, rewriting.insert(torch.mul, (node.args[0], 2), {}, node))
            rewriting.graph.erase_node(node)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source):
        name, info = f"passes_{tmp_path.name}", tmp_path / "third-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: third\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[graphsplit.passes]\nthird = {name}:passes\n")
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        discovery._offers.cache_clear()

    yield install
    discovery._offers.cache_clear()


def test_a_third_partys_pass(wrapped, install):
    install(THIRD_PARTY)
    model = program("y = attend(x, cache) * g.sigmoid(); (y + y).t().add_(1)")
    check(wrapped, model, fusions=["gated", "doubling"])
    check(wrapped, model, fusions=["doubling"], passes=["doubling"])


@pytest.mark.parametrize(
    ("source", "cause"),
    [("import missing_dependency", "missing_dependency"), ("passes = list", "must return a dict")],
)
def test_a_package_that_fails_to_load_is_left_out(breakable, install, source, cause):
    install(source)
    with warned(f"leaving out the passes of .*{cause}"):
        check(breakable, program("project(x) + g"), fusions=["added"])


def test_a_pass_that_fails_is_named(wrapped, install):
    install("def passes(): return {'faulty': lambda rewriting: 1 / 0}")
    with pytest.raises(GraphsplitError, match=r"the pass faulty failed \(ZeroDivisionError"):
        wrapped.compile(program("x + g"))(*wrapped.randn(3, 4))


def test_the_passes_import_no_model_and_only_public_names():
    imported = {
        node.module if isinstance(node, ast.ImportFrom) else alias.name
        for path in Path(graphsplit_passes.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    ours = {name for name in imported if name.partition(".")[0] in ("graphsplit", "qwen4exp")}
    assert ours == {"graphsplit", "graphsplit.passes"}
    assert not any("._" in name for name in imported)


def test_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "epilogue.py"), run_name="__main__")
    assert capsys.readouterr().out.count("1 fusion, 0 near misses") == 2

"""`explain`, `stats`, metadata and options: what a user sees."""

import io
import os

import pytest
import torch
from rich.console import Console

import graphsplit
from benchmarks.decoder import Decoder, Layer, attention
from graphsplit.debug.report import Report, SplitPoint
from graphsplit.fusion.rewrite import FusionNotes, NearMiss
from graphsplit.testing import assert_splits
from tests.support import counting, line_of, pair, ramp, scaled, warned, wave


def model(x, *, gain=2):
    return pair(wave(x + 1) * gain)[0] - 1


def test_report_of_a_decoder():
    ids = torch.tensor([1, 2])
    with graphsplit.metadata(start=0), counting() as grown:
        report = graphsplit.explain(Decoder(6, hidden=64, vocabulary=8, context=4), ids, ids)
    source = line_of(Layer.forward, "self.attention(")
    assert report.split_points == [SplitPoint("bench::attention", source)] * 6
    assert [piece.code_id for piece in report.pieces] == [0, 1, 1, 1, 1, 1, 2]
    assert (report.distinct_pieces, report.uncaptured, report.graph_breaks) == (3, [], 0)
    assert not any(vars(grown).values())

    (row,) = [line for line in str(report).splitlines() if "bench::attention" in line]
    assert row.split() == [
        "split",
        "bench::attention",
        "6",
        source.rpartition("/")[2],
    ]
    assert str(report).endswith("6 split points, 7 pieces (3 distinct), 0 graph breaks")
    assert_splits(Decoder(2, 64, 8, 4).to("meta"), [ids.to("meta")] * 2, [attention] * 2)


@pytest.mark.parametrize("is_used", [False, True])
def test_draw_on_the_host_cuts_a_piece_only_if_it_is_used(is_used):
    def layer(x):
        y, chance = x.sin(), torch.rand([])
        return y * chance if is_used else y.cos()

    report = graphsplit.explain(layer, torch.ones(3, device="meta"))
    assert bool(report.uncaptured) == is_used


def test_user_text_stays_text():
    notes = FusionNotes(near_misses=[NearMiss("[i]\x1b[1m", "op", "[/reason]\x1b[2J", None)])
    report = Report([SplitPoint("[bold]op[/x]", "a\x1b[31m.py:1")], [notes], 0)
    console = Console(file=io.StringIO(), width=100)
    console.print(report)
    assert all(text in console.file.getvalue() for text in ("[bold]op[/x]", "[i]", "[/reason]"))
    assert "\x1b" not in console.file.getvalue()


def test_explain_makes_one_real_call():
    count = torch.zeros(1)
    graphsplit.explain(lambda count: wave(count.add_(1)), count)
    assert count.item() == 1


def test_explain_counts_each_run_of_a_graph_and_leaves_dynamo_as_it_was():
    def layer(x):
        y = wave(x + 1)
        torch._dynamo.graph_break()
        return y * 2

    def stack(x):
        for _ in range(3):
            x = layer(x)
        return x

    for size in range(2, 14):
        assert_splits(stack, torch.ones(size), ["test::wave"] * 3, strict=False)
    fast = torch.compile(
        stack, backend="graphsplit", options={"simulate": True, "compiler": "eager"}
    )
    with counting() as grown:
        fast(torch.ones(2))
    assert grown.replays == 2


@pytest.mark.parametrize("original", [model, torch.nn.Sequential(torch.nn.Softmax(0))])
def test_explain_sees_through_torch_compile(original):
    options = {"split_ops": [torch.ops.aten.sub if original is model else "aten::_softmax"]}
    fast = torch.compile(original, backend="graphsplit", options=options)
    last = graphsplit.explain(fast, torch.ones(3)).split_points[-1]
    assert last.op == ("aten::sub" if original is model else "aten::_softmax")


def test_explain_says_what_is_not_captured():
    layer = torch.nn.Linear(3, 3)
    with torch.enable_grad():
        report = graphsplit.explain(layer, torch.ones(3), options={"simulate": True})
    assert "gradients are enabled" in report.uncaptured[0].cause


def test_stats_is_a_snapshot():
    before = graphsplit.stats()
    fast = torch.compile(
        model, backend="graphsplit", options={"simulate": True, "compiler": "eager"}
    )
    for _ in range(5):
        fast(torch.ones(3))
    assert graphsplit.stats().replays - before.replays == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"simulated": True}, "unknown option 'simulated'. Did you mean 'simulate'"),
        ({"split_op": []}, "Did you mean 'split_ops'"),
        ({"compiler": "inducter"}, "Did you mean 'inductor'"),
        ({"graphs": "peicewise"}, "Did you mean 'piecewise'"),
        ({"graphs": None}, "must be 'piecewise' or 'full' or 'none'"),
        ({"simulate": "yes"}, "must be True or False"),
        ({"max_recordings": 0}, "positive integer"),
        ({"split_ops": ["test::wav"]}, "Did you mean 'test::wave'"),
        ({"split_ops": [None]}, "cannot split at None"),
        (["simulate"], "must be a dict"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(graphsplit.GraphsplitError, match=message):
        graphsplit.explain(model, torch.ones(3), options=options)
    with pytest.raises(graphsplit.GraphsplitError, match=message):
        torch.compile(model, backend="graphsplit", options=options)(torch.ones(3))


def test_inductor_modes_are_refused():
    with pytest.raises(graphsplit.GraphsplitError, match="Leave it out"):
        torch.compile(model, backend="graphsplit", mode="reduce-overhead")(torch.ones(3))


def test_metadata_nests_and_names_what_is_missing():
    with graphsplit.metadata(lengths=[1], scale=2):
        with graphsplit.metadata(scale=3):
            assert vars(graphsplit.current_metadata()) == {"lengths": [1], "scale": 3}
        assert graphsplit.current_metadata().scale == 2
        with pytest.raises(graphsplit.GraphsplitError, match="Did you mean 'lengths'"):
            _ = graphsplit.current_metadata().length
    with pytest.raises(graphsplit.GraphsplitError, match=r"graphsplit.metadata\(scale="):
        scaled(torch.ones(1))


def test_metadata_used_by_the_model_itself_is_not_frozen(machine):
    def reads(x):
        return wave(x + 1) * graphsplit.current_metadata().scale

    def sets(x):
        with graphsplit.metadata(scale=x.sum()):
            return scaled(x + 1) * 2

    fast = machine.compile(reads)
    for scale in (1, 1, 1, 2, 3):
        with graphsplit.metadata(scale=scale):
            machine.check(reads, fast=fast, calls=1, replays=False)
    machine.check(sets, replays=False)


def test_a_read_of_metadata_leaves_the_graphs_before_it_alone(machine):
    def model(x):
        return wave(x + 1), graphsplit.current_metadata().tag

    fast = machine.compile(model)
    with counting() as grown:
        for tag in "abcd":
            with graphsplit.metadata(tag=tag):
                assert fast(machine.randn(4, 6))[1] == tag
    assert (grown.recordings, grown.replays) == (1, 2)


def test_the_model_itself_sees_a_field_come_and_go(machine):
    def model(x):
        return wave(x + 1) * getattr(graphsplit.current_metadata(), "scale", 7)

    fast = machine.compile(model)
    for fields in ({}, {"scale": 2}, {"other": 3}, {"scale": machine.randn(6)}, {}):
        with graphsplit.metadata(**fields):
            machine.check(model, fast=fast, calls=3, replays=False)


@pytest.mark.parametrize("how", ["forward", "in place"])
def test_explain_takes_the_options_of_a_module_that_was_compiled(how):
    class Gated(torch.nn.Module):
        def forward(self, x):
            return (x * 2).tanh() + 1

    module, settings = Gated(), {"backend": "graphsplit", "options": {"split_ops": ["aten::tanh"]}}
    if how == "forward":
        module.forward = torch.compile(module.forward, **settings)
    else:
        module.compile(**settings)
    assert_splits(module, torch.ones(3), ["aten::tanh"])


def test_explain_says_when_dynamo_gave_up():
    def looping(x):
        for _ in range(2):
            x = x + 1 if x.sum() > 0 else x - 1
        return x

    (row,) = graphsplit.explain(looping, torch.ones(3)).uncaptured
    assert "traced no graph" in row.cause


def test_metadata_is_read_only():
    with pytest.raises(graphsplit.GraphsplitError, match="read-only"):
        graphsplit.current_metadata().layer = 1


def test_a_narrow_terminal_breaks_no_name(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    op, source = "aten::scaled_dot_product_attention", "a_file_with_a_long_name.py:1234"
    assert {op, source} <= {*str(Report([SplitPoint(op, source)], [], 0)).split()}


def branching(x):
    return ramp(x + 1 if len(x) == 3 else x - 1)


def writing(x):
    return ramp(x.add_(1))


def plain(x):
    return ramp(x + 1) * 2


@pytest.mark.filterwarnings("ignore::graphsplit.GraphsplitWarning")
@pytest.mark.parametrize(
    ("function", "sizes", "count", "said"),
    [
        (plain, [4, 8], 3, "Padded: 3 tokens run at the capture size 4."),
        (plain, None, 3, 'Not padded: the "capture_sizes" option is not set'),
        (plain, [4], 5, "more tokens than the largest capture size"),
        (plain, [4], 1, "a call of one token"),
        (branching, [4], 3, os.path.basename(line_of(branching, "len(x)"))),
        (writing, [4], 3, "Not padded"),
    ],
)
def test_explain_says_whether_the_call_is_padded(wrapped, function, sizes, count, said):
    fast = wrapped.compile(function, capture_sizes=sizes)
    report = graphsplit.explain(fast, wrapped.randn(count, 6))
    assert said in " ".join(str(report).split())
    # It is padded exactly if its recording serves the next larger count.
    for _ in range(4):
        fast(wrapped.randn(count, 6))
    with counting() as grown:
        fast(wrapped.randn(count + 1, 6))
    assert grown.replays == (report.padding.bucket is not None) == (report.padding.reason is None)


class Decode(torch.nn.Module):
    def forward(self, x):
        return x.cos()


class TwoPhases(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.decode, self.op = Decode(), torch.ops.test.pair

    def forward(self, x):
        if len(x) > 1:
            return x + 1
        return self.step(self.op(self.decode(helper(x.erf())))[0])

    def step(self, x):
        return ramp(x)


def helper(x):
    return x.sin()


@pytest.mark.parametrize(
    "point", [Decode, TwoPhases.step, helper, ramp, "test::pair", "aten::erf", torch.Tensor.erf]
)
def test_a_split_point_that_only_decode_calls_gets_no_warning(wrapped, point):
    fast = wrapped.compile(TwoPhases(), split_ops=[point])
    assert len(graphsplit.explain(fast, wrapped.randn(4, 6)).not_called) == 1
    fast(wrapped.randn(4, 6))
    assert graphsplit.explain(fast, wrapped.randn(1, 6)).not_called == []


@pytest.mark.parametrize("point", [torch.nn.Linear, plain, wave, "aten::tanh"])
def test_a_split_point_that_no_branch_calls_gets_one(wrapped, point):
    with warned("the model's code does not name it"):
        wrapped.compile(TwoPhases(), split_ops=[point])(wrapped.randn(4, 6))


def test_a_split_point_inside_a_function_of_torchs_gets_one(machine):
    attention, x = torch.nn.MultiheadAttention(6, 2, device=machine.device), machine.randn(4, 6)
    options = machine.options | {"split_ops": [torch.nn.functional.scaled_dot_product_attention]}
    with warned("matches nothing"):
        graphsplit.wrap(lambda x: attention(x, x, x, need_weights=False)[0], **options)(x)


def test_explain_says_when_padding_needs_a_second_size(machine):
    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    options = machine.options | {"capture_sizes": [8]}
    for fast in (machine.compile(plain, **options), graphsplit.wrap(broken, **options)):
        padding = graphsplit.explain(fast, machine.randn(5, 6)).padding
        assert (padding.bucket, padding.needs_second_size) == ((8,), True)

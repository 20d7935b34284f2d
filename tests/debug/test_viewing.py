"""What the viewer says of real dumps. It must never say "fine" when it is not."""

import functools
import json
import re

import numpy
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import graphsplit
from graphsplit.debug import dump_file, timing
from graphsplit.debug.attributes import attributes_text
from graphsplit.debug.dump_section import write_new_counts
from graphsplit.viewer import cli
from tests.debug.test_dumps import gated_mix, mix
from tests.support import Machine, line_of, warned, wave


@pytest.fixture
def device():
    """Nothing here depends on it."""
    return "cpu"


@pytest.fixture
def view(capsys, tmp_path):
    """Ends the run as its process would. Returns the view with single spaces, or its JSON."""

    def run(*flags):
        end_run()
        capsys.readouterr()
        assert cli.main(["view", str(tmp_path), *flags]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in flags else " ".join(out.split())

    return run


def end_run():
    write_new_counts()
    dump_file._files.clear()


class Block(nn.Module):
    def __init__(self, bias=False, activation=F.silu, scale=0.25):
        super().__init__()
        self.up, self.down = nn.Linear(6, 12, bias), nn.Linear(6, 6, False)
        self.activation, self.scale = activation, scale

    def forward(self, x):
        q, k = self.up(x)[None].chunk(2, -1)
        return self.down(self.activation(self.attend(q, k)[0]))

    def attend(self, q, k):
        return F.scaled_dot_product_attention(q, k, k, scale=self.scale)


class Swapped(Block):
    def attend(self, q, k):
        return F.scaled_dot_product_attention(k, q, q, scale=self.scale)


class Stack(nn.Module):
    def __init__(self, order=(0, 1, 2), block=Block, **settings):
        super().__init__()
        self.blocks, self.order = nn.ModuleList(block(**settings) for _ in order), order

    def forward(self, x):
        for index in self.order:
            x = self.blocks[index](x)
        return x


def dump_both(machine, folder, *models, split_ops=(F.scaled_dot_product_attention,)):
    for model in models:
        machine.check(model, split_ops=split_ops, dump_dir=folder)
        end_run()


def changed_calls(view):
    (graph,) = view("--diff", "--json")["graphs"]
    return [line for hunk in graph["calls"] for line in hunk["lines"]]


def test_other_weights_are_no_change_and_the_diff_says_so(wrapped, view, tmp_path):
    dump_both(wrapped, tmp_path, Stack(), Stack())
    assert "The same in 1 other run" in view()
    assert "fallback differs. Not compared: the values of tensors" in view("--diff")


@pytest.mark.parametrize(
    ("settings", "shown"),
    [
        ({"scale": 0.5}, "scale=0.5"),
        ({"activation": F.gelu}, "gelu("),
        ({"order": (0, 2, 1)}, "blocks.2.up.weight"),
        ({"block": Swapped}, "scaled_dot_product_attention("),
    ],
    ids=["a constant", "an op", "the order", "two operands"],
)
def test_a_changed_call_makes_a_different_run(wrapped, view, tmp_path, settings, shown):
    dump_both(wrapped, tmp_path, Stack(), Stack(**settings))
    assert "Different: run-" in view()
    assert any(line.startswith("+") and shown in line for line in changed_calls(view))


def test_new_biases_change_only_their_own_calls(wrapped, view, tmp_path):
    dump_both(wrapped, tmp_path, Stack(), Stack(bias=True))
    lines = changed_calls(view)
    assert all("up.weight" in line and ("up.bias" in line) == (line[0] == "+") for line in lines)
    text = view("--diff")
    assert lines
    assert text.index("up.bias") < text.index("pieces piece")


def test_what_only_a_split_point_reads_or_does(wrapped, view, tmp_path):
    dump_both(wrapped, tmp_path, Stack(), Stack(scale=0.5), split_ops=[Block])
    assert "-self.blocks.0.scale = 0.25 +self.blocks.0.scale = 0.5" in view("--diff")

    def first():
        def body(x):
            return x.sin()

        return body

    def second():
        def body(x):
            return x.cos()

        return body

    for body in (first(), second()):
        body.__qualname__ = "body"
        dump_both(wrapped, tmp_path, lambda x, body=body: body(x + 1), split_ops=[body])
    assert "- return x.sin() + return x.cos()" in view("--diff")


def test_a_llama_under_the_adapter(breakable, view, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    layers = model.model.layers

    def diff_after(change):
        change()
        breakable.compile(model, dump_dir=tmp_path)(torch.tensor([[1, 2, 3]]), use_cache=False)
        end_run()
        return view("--diff") if len([*tmp_path.iterdir()]) > 1 else None

    def set_all(**values):
        return lambda: [vars(layer.self_attn).update(values) for layer in layers]

    diff_after(lambda: None)
    assert diff_after(lambda: None).startswith("No call")
    assert "self_attn.scaling = 0.5" in diff_after(set_all(scaling=0.5))
    assert "self_attn.is_causal = False" in diff_after(set_all(is_causal=False))
    reordered = diff_after(lambda: layers.append(layers.pop(0)))
    assert "layers.0.self_attn.layer_idx = 1" in reordered


class Holder(nn.Module):
    def __init__(self, setting=None):
        super().__init__()
        self.setting = setting

    def forward(self, x, *constants):
        return x.sin()


def test_attributes_and_arguments_reveal_no_text_or_ids(wrapped, view, tmp_path):
    for number in (31336, 31337):
        secrets = f"hunter{number}", [number + 1]
        holder = Holder([*secrets, {"a secret": 1}])
        holder.key, holder.ids = secrets

        def model(x, holder=holder, secrets=secrets):
            return holder(x + 1, *secrets)

        dump_both(wrapped, tmp_path, model, split_ops=[Holder])
    assert "<text " in changed_calls(view)[0]
    for path in tmp_path.iterdir():
        assert not re.search(r"hunter\d|\[3133[78]\]|'a secre[t]'", path.read_text())


@pytest.mark.parametrize(
    "settings",
    [
        ({0: 4}, {0: 2}),
        (numpy.float32(0.5), numpy.float32(0.75)),
        (functools.partial(torch.add, alpha=1), functools.partial(torch.add, alpha=2)),
        (lambda x: x + 1, lambda x: x + 2),
        ("a/b", "a/c"),
        ([0] * 999 + [1], [0] * 999 + [2]),
    ],
)
def test_every_kind_of_setting_is_compared(settings):
    first, again, second = (attributes_text({"self": Holder(settings[n])}) for n in (0, 0, 1))
    assert first == again != second


def attend(x, scale):
    return x * scale * GAIN


GAIN = 1


@pytest.mark.parametrize(
    "models",
    [
        (lambda x, y: attend(x + y, 0.5), lambda x, y: attend(x + y, 0.25)),
        (lambda x, y: attend(x - y, 1), lambda x, y: attend(y - x, 1)),
        (lambda x, y: (attend(x, 1), y + 1), lambda x, y: (attend(x, 1), y + 1)[::-1]),
        (lambda x, y: attend(x, 1) + y, lambda x, y: (attend(x, 1) + y)[:1]),
    ],
    ids=["a split point's constant", "two arguments", "two results", "a slice of the result"],
)
def test_changes_at_the_edges(wrapped, view, tmp_path, models):
    for model in models:
        wrapped.check(
            model, lambda: [*wrapped.randn(2, 4, 6)], split_ops=[attend], dump_dir=tmp_path
        )
        end_run()
    assert changed_calls(view)


def test_a_global_that_a_split_point_reads(wrapped, view, tmp_path, monkeypatch):
    for gain in (1, 2):
        monkeypatch.setitem(globals(), "GAIN", gain)
        dump_both(wrapped, tmp_path, lambda x: attend(x + 1, 1), split_ops=[attend])
    assert "-GAIN = 1 +GAIN = 2" in view("--diff")


def test_the_order_of_modules_that_are_split_points(wrapped, view, tmp_path):
    dump_both(wrapped, tmp_path, Stack(), Stack(order=(0, 2, 1)), split_ops=[Block])
    assert any(line[0] == "+" and "self.blocks.2" in line for line in changed_calls(view))


def test_shapes_that_never_repeat_are_no_warm_up(breakable, view, tmp_path):
    breakable.check_counts(nn.Tanh(), [4] * 80 + [*range(5, 25)], dump_dir=tmp_path)
    assert view().startswith(
        "78% of calls replayed (78 of 100). Largest obstacle (too few repeats, 20"
    )


def test_the_fix_for_a_branch_works_and_a_near_miss_of_it_says_why(view, tmp_path):
    def halve(x):
        return x / 2 if x.sum() > 1e9 else x.clone()

    def halve_in_place(x):
        return x / 2 if x.sum() > 1e9 else x

    machine = Machine("cpu", "eager", "compiled")
    machine.check(lambda x: halve(x + 1) * 2, split_ops=[halve], dump_dir=tmp_path)
    assert "obstacle" not in view()
    with warned("cannot be one step"):
        model, options = lambda x: halve_in_place(x + 1) * 2, {"split_ops": [halve_in_place]}
        machine.check(model, dump_dir=tmp_path, replays=False, **options)
    assert "a clone in place of an argument" in view()


def test_the_first_line_counts_the_calls(wrapped, view, tmp_path):
    wrapped.check(Stack(), calls=50, dump_dir=tmp_path)
    assert view().startswith("96% of calls replayed (48 of 50). The rest were warm-up.")


def test_the_calls_of_warm_up_are_not_lost(wrapped, view, tmp_path):
    fast = wrapped.compile(nn.Tanh(), capture_sizes=[2, 4, 8, 16], dump_dir=tmp_path)
    graphsplit.warm_up(fast, lambda count: fast(wrapped.randn(count, 6)), progress_bar=False)
    assert view().startswith("The model was called only by `warm_up`. Nothing is in the way.")
    for count in (3, 4, 3):
        fast(wrapped.randn(count, 6))
    assert re.match(r"100% of calls replayed \(3 of 3, after \d+ in `warm_up`\). Nothing", view())


def test_a_slow_op_after_a_graph_break(view, tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr(timing.time, "perf_counter_ns", lambda: clock[0])

    def slow(x):
        clock[0] += 5000
        return x.sin()

    def model(x):
        y = wave(wave(x + 1) * 2) * 3
        if y.sum().item() is None:
            return y
        return torch.ops.test.callback(y + 1)

    with graphsplit.metadata(callback=slow):
        options = {"dump_dir": tmp_path, "dump_timings": True}
        Machine("cpu", "eager", "compiled").check(model, calls=6, **options)
    text = view()
    assert "share test::callback " in text
    assert "Largest obstacle (graph break at test_viewing.py:" in text
    assert f"{line_of(model, 'item')} if y.sum().item() is None: Fix: keep the value as a" in text
    assert "capture_scalar_outputs" not in text


def test_a_missing_fusible_is_the_near_miss_that_explain_gives(breakable, view, tmp_path):
    graphsplit.epilogue(mix, fused=gated_mix)(lambda out, gate: out * gate.sigmoid())
    fast = breakable.compile(lambda x: mix(x + 1) * x.sigmoid(), dump_dir=tmp_path)
    fast(x := breakable.randn(4))
    (miss,) = graphsplit.explain(fast, x).near_misses
    assert "fusible" in miss.reason
    assert view("--json")["graphs"][0]["near_misses"] == [vars(miss) | {"count": 1}]


@pytest.mark.filterwarnings("ignore::graphsplit.GraphsplitWarning")
@pytest.mark.parametrize(
    ("options", "counts", "cause", "fix"),
    [
        ({}, [4], "recorded on its second call", "graphsplit.warm_up"),
        ({"simulate": False}, [4] * 3, "not on a CUDA device", "simulate=True"),
        ({"graphs": "none"}, [4] * 3, "asks for no graphs", "leave that out"),
        ({"capture_sizes": [2]}, [4] * 3, "largest capture size", "add a larger size"),
        ({"gradients": True}, [4] * 3, "gradients are enabled", "torch.no_grad()"),
    ],
)
def test_no_recording_says_why(wrapped, view, tmp_path, options, counts, cause, fix):
    options = dict(options)
    with torch.set_grad_enabled(options.pop("gradients", False)):
        fast = wrapped.compile(nn.Linear(6, 6), dump_dir=tmp_path, **options)
        for count in counts:
            fast(wrapped.randn(count, 6))
    verdict = view("--json")["run"]["verdict"]
    assert verdict.startswith(f"0% of calls replayed (0 of {len(counts)}).")
    assert cause in verdict
    assert fix in view()


def test_calls_that_never_reach_a_graph_are_counted(view, tmp_path):
    def looping(x: Tensor) -> Tensor:
        for _ in range(2):
            x = x + 1 if x.sum() > 0 else x - 1
        return x

    fast = Machine("cpu", "eager", "compiled").compile(looping, dump_dir=tmp_path)
    for _ in range(3):
        fast(torch.ones(3))
    assert "(0 of 3)" in (text := view())
    assert "Fix: compute both sides" in text


def test_an_adapters_fallbacks_are_counted(breakable, view, tmp_path):
    config = transformers.GPT2Config(vocab_size=9, n_layer=1, n_embd=8, n_head=2)
    fast = breakable.compile(transformers.GPT2LMHeadModel(config).eval(), dump_dir=tmp_path)
    ids = torch.tensor([[1, 2, 3]])
    for _ in range(4):
        fast(ids, use_cache=False)
    fast(ids, use_cache=False, output_hidden_states=True)
    verdict = view("--json")["run"]["verdict"]
    assert "of 5)" in verdict
    assert "output_hidden_states" in verdict

"""What a warm start reuses, and what makes it miss."""

import random
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from benchmarks.decoder import Decoder
from graphsplit.compiled import hashing
from graphsplit.fusion import discovery
from tests.compiled.support import restarted
from tests.support import Machine, accumulate, like_input, pair, ramp, warned, wave


@pytest.fixture
def inductor(device):
    return Machine(device, "inductor", "compiled")


def model(x):
    return wave(x + 1) * 2


def work(machine, function=model, *args, **settings):
    """How many frames were traced, and how many pieces compiled."""
    with restarted() as grown:
        machine.check(function, *args, **settings)
    return grown.traces, grown.compiles


def test_a_padded_decoder(inductor):
    found = []
    for counts in ([5, 3, 1, 1, 1, 7], [1, 1, 1, 2, 3, 8]):
        decoder = Decoder(layers=3, hidden=64, vocabulary=50, context=8).to(inductor.device)

        def arguments(count):
            return [torch.randint(high, (count,), device=inductor.device) for high in (50, 9)]

        with restarted() as grown, graphsplit.metadata(start=0):
            fast = inductor.compile(decoder, capture_sizes=[8])
            for args in map(arguments, counts):
                torch.testing.assert_close(fast(*args), decoder(*args), rtol=1e-4, atol=1e-4)
        found.append((grown.traces, grown.compiles, grown.cache_hits, grown.replays))
    # On a GPU there is also a program for short steps, and last pieces that need no compiler.
    compiles, hits = (7, 3) if inductor.device == "cuda" else (6, 2)
    assert found == [(2, compiles, hits, 2), (0, 0, compiles + hits, 2)]


def test_each_part_of_the_key(inductor, monkeypatch):
    assert [work(inductor), work(inductor)] == [(1, 2), (0, 0)]
    for options in ({"passes": []}, {"max_recordings": 9}):
        assert work(inductor, **options) == (1, 2)
    versions = hashing.versions()
    changes = [("versions", lambda n=name: versions | {n: "0.1"}) for name in ("torch", "triton")]
    for name, changed in [*changes, ("hardware", lambda: ["another card"])]:
        with monkeypatch.context() as patch:
            patch.setattr(hashing, name, changed)
            assert work(inductor) == (1, 2)
    with torch._inductor.config.patch(size_asserts=False):
        assert work(inductor) == (1, 2)
    assert work(inductor, model, lambda: [inductor.randn(6, 4).t()]) == (1, 2)
    assert work(inductor, lambda x: wave(x + 1) * 3) == (1, 1)
    assert work(inductor) == (0, 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.inference_mode(),
        lambda: torch.autocast("cpu"),
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        lambda: torch.device("cpu"),
    ],
)
def test_global_modes(change):
    machine = Machine("cpu", "eager", "compiled")
    assert work(machine) == (1, 0)
    with change():
        assert [work(machine), work(machine)] == [(1, 0), (0, 0)]


def test_pieces_in_a_region_are_kept_apart_in_a_seeded_program(inductor):
    def in_autocast(function):
        def model(x):
            with torch.autocast(x.device.type):
                return function(x)

        return model

    found = []
    for function in (torch.sin, torch.cos, torch.sin):
        random.seed(0)
        found.append(work(inductor, in_autocast(function)))
    assert found == [(1, 1), (1, 1), (0, 0)]


def test_a_piece_with_a_constant(inductor):
    def with_constant(x):
        return wave(x) * torch.tensor([float(n) for n in range(24)], device=x.device).view(4, 6)

    assert [work(inductor, with_constant) for _ in range(2)] == [(1, 1), (0, 0)]


def test_a_branch_on_a_symbolic_size(machine):
    def branching(x):
        return wave(x) + 1 if len(x) > 4 else wave(x) - 1

    def traces(rows):
        return work(machine, branching, lambda: [machine.randn(rows, 6)], dynamic=True)[0]

    assert [*map(traces, (9, 7, 3, 2, 8))] == [1, 0, 1, 0, 0]


def test_a_stored_piece_brings_inductors_guards(device):
    """Inductor indexes with 32 bits where the sizes that it first sees allow that."""

    def broken_up(x):
        y = (x[:, None] * x).sum(1)
        torch._dynamo.graph_break()
        return y

    machine, guards = Machine(device, "inductor"), []
    for compiles in (1, 0):
        assert work(machine, broken_up, lambda: [machine.randn(5)], dynamic=True)[1] == compiles
        (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(broken_up.__code__)
        guards.append([entry.guard_manager.check({"x": machine.randn(n)}) for n in (7, 70_000)])
    assert guards[0] == guards[1]
    assert guards[0][0]
    assert device == "cpu" or not guards[0][1]


def test_a_second_size_is_symbolic_after_a_warm_start(machine):
    work(machine)
    with restarted() as grown:
        machine.check_counts(model, [4, 5, 6, 7, 7, 7])
    assert grown.traces == 1


def test_stored_sizes_cannot_use_up_the_recompile_limit(machine):
    with torch._dynamo.config.patch(recompile_limit=3):
        for rows in range(2, 6):
            work(machine, model, lambda rows=rows: [machine.randn(rows, 6)], fullgraph=True)
        with restarted() as grown:
            machine.check_counts(model, [2, 3, 4, 5, 6, 6, 6], fullgraph=True)
    assert grown.traces == 1


def test_floats_and_strings_are_not_mixed_up(machine):
    def scaled(x, factor, how):
        return wave(x) * factor if how == "times" else wave(x) / factor

    def traces(*others):
        with restarted() as grown:
            x = machine.randn(3)
            got = machine.compile(scaled, dynamic=True)(x, *others)
        torch.testing.assert_close(got, scaled(x, *others))
        return grown.traces

    calls = [(2.5, "times"), (3.5, "times"), (2.5, "over"), (3.5, "times")]
    assert [traces(*others) for others in calls] == [1, 1, 1, 0]


Result = namedtuple("Result", "first rest")


def test_outputs_and_side_effects(either):
    class Counting(torch.nn.Module):
        def forward(self, x, state):
            first, second = pair(x)
            accumulate(first, state)
            with torch.autocast(x.device.type, torch.bfloat16):
                self.last = second.round().matmul(second.round().t())
            return Result(first[1:], {"state": state.sum(), "input": x, "number": 3})

    for traces in (1, 0):
        module, state = Counting(), either.randn(4, 6)
        with restarted() as grown:
            either.check(module, state=[state], fast=(fast := either.compile(module)))
            fast(x := either.randn(4, 6), state)
        assert grown.traces == traces
        torch.testing.assert_close(module.last, ((y := (x + 1).round()) @ y.t()).bfloat16())


def test_a_warm_start_pads_and_captures_whole(machine):
    machine.mode = "compiled"

    def attending(x):
        return F.scaled_dot_product_attention(*[ramp(x * 2)[:, None]] * 3) + 1

    options = {"split_ops": [F.scaled_dot_product_attention], "capture_sizes": [8]}
    for traces in (1, 0):
        with restarted() as grown:
            machine.check_counts(attending, [3, 5, 8, 2], **options)
            machine.check(attending, graphs="full", split_ops=options["split_ops"])
        assert grown.traces == 2 * traces


def test_a_warm_start_still_warns(machine):
    for traces in (1, 0):
        with warned("matches nothing"):
            assert work(machine, split_ops=["aten::erf"])[0] == traces


def test_overlapping_inputs_after_a_warm_start(inductor):
    def writing(a, b):
        return a.add_(1) + b

    work(inductor, writing, lambda: [inductor.randn(4), inductor.randn(4)], replays=False)
    with restarted() as grown:
        ours, theirs = (torch.ones(5, device=inductor.device) for _ in range(2))
        got = inductor.compile(writing)(ours[1:], ours[:4])
    torch.testing.assert_close(got, writing(theirs[1:], theirs[:4]))
    assert grown.traces == 0


def helper(x):
    return x / max(1.0, x.abs().max().item())


def test_pieces_are_reused_where_dynamo_cannot_be_skipped(inductor):
    def calling(x):
        return helper(x + 1) * 2

    assert [work(inductor, calling, split_ops=[helper]) for _ in range(2)] == [(1, 2), (1, 0)]


@graphsplit.split_op("test::wave_times")
def wave_times(x: Tensor, factor: float) -> Tensor:
    return x.sin() * factor


wave_times.register_fake(like_input)


def test_a_changed_epilogue_misses(machine):
    def traces(epilogue):
        graphsplit.epilogue(wave, fused=wave_times)(epilogue)
        return work(machine, lambda x: wave(x) * 2.5 + 1)[0]

    def times(out, factor):
        return out * factor

    assert [traces(times), traces(times), traces(lambda out, factor: factor * out)] == [1, 0, 1]


def test_a_pass_must_say_what_it_depends_on(machine, monkeypatch):
    def rewrite(rewriting):
        pass

    monkeypatch.setattr(discovery, "_offers", lambda: [lambda: {"theirs": rewrite}])
    assert [work(machine)[0] for _ in range(2)] == [1, 1]
    found = []
    for setting in (1, 1, 2):
        rewrite.depends_on = {"threshold": setting}
        found.append(work(machine)[0])
    assert found == [1, 0, 1]


def test_gradients_are_compiled_each_time(inductor):
    for _ in range(2):
        with restarted() as grown, torch.enable_grad():
            x = inductor.randn(3, requires_grad=True)
            inductor.compile(torch.nn.Tanh(), graphs="none")(x).sum().backward()
        torch.testing.assert_close(x.grad, 1 - x.tanh() ** 2)
        assert (grown.traces, grown.compiles) == (1, 1)

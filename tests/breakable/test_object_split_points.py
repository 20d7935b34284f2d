"""Module classes and methods as split points, and the objects that they take and change."""

from dataclasses import dataclass

import pytest
import torch
from torch import Tensor, nn

import graphsplit
from tests.support import counting


class History:
    def __init__(self, device):
        self.rows, self.scale = torch.zeros(0, 6, device=device), 2

    def extend(self, x):
        self.rows = torch.cat([self.rows, x])
        return self.rows


class Mixer(nn.Module):
    def forward(self, x, history):
        return x + history.extend(x).mean(0), history


class ScaledMixer(Mixer):
    def forward(self, x, history):
        return super().forward(x * history.scale, history)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Mixer(), ScaledMixer()])

    def forward(self, x, history):
        for layer in self.layers:
            x, history = layer(x.sin(), history)
        return x + 1


def check_requests(machine, model, fast, between=lambda history, call: None, rows=(4,)):
    with counting() as grown:
        for _ in range(3):
            ours, eagers = History(machine.device), History(machine.device)
            for call in range(5):
                between(ours, call), between(eagers, call)
                x = machine.randn(rows[call % len(rows)], 6)
                torch.testing.assert_close(
                    (fast(x, ours), ours.rows), (model(x, eagers), eagers.rows)
                )
    assert grown.fallbacks == 0
    return grown


@pytest.mark.parametrize("marks", [False, True], ids=["option", "split_at"])
@pytest.mark.parametrize("sizes", [None, [8]], ids=["exact", "padded"])
def test_module_class_takes_an_object_and_changes_it(breakable, marks, sizes):
    graphsplit.split_at(Mixer) if marks else None
    model, options = Model(), {} if marks else {"split_ops": [Mixer]}
    fast = breakable.compile(model, capture_sizes=sizes, **options)

    def between(history, call):
        history.scale = call

    grown = check_requests(breakable, model, fast, between, (4, 5, 7) if sizes else (4,))
    assert (grown.recordings, grown.replays) == (1, 12)
    report = graphsplit.explain(fast, breakable.randn(4, 6), History(breakable.device))
    assert [point.op.rpartition(".")[2] for point in report.split_points] == ["Mixer", "Mixer"]
    assert not report.uncaptured


def test_attribute_that_captured_code_reads_stays_in_the_key(breakable):
    def model(x, history):
        return mixer(x * history.scale, history)[0] + 1

    def between(history, call):
        history.scale = call % 2

    mixer = Mixer()
    fast = breakable.compile(model, split_ops=[Mixer])
    assert check_requests(breakable, model, fast, between).recordings == 2


def pooled(x, rows):
    return x + rows.mean(0)


def test_result_that_only_split_points_use_may_have_any_shape(breakable):
    def model(x, history):
        return pooled(x.cos(), history.extend(x.sin())) * 2

    fast = breakable.compile(model, split_ops=[History.extend, pooled])
    assert check_requests(breakable, model, fast).replays == 12


@dataclass
class Batch:
    lengths: list[int]
    weights: Tensor


def test_object_that_is_new_on_every_call(breakable):
    def attend(x, batch):
        return x * len(batch.lengths) + batch.weights.sum()

    def model(x, batch):
        return attend(x * 2, batch) + 1

    fast = breakable.compile(model, split_ops=[attend])
    with counting() as grown:
        for count in range(1, 9):
            x, batch = breakable.randn(4, 6), Batch([*range(count)], breakable.randn(count))
            torch.testing.assert_close(fast(x, batch), model(x, batch))
    assert (grown.recordings, grown.replays) == (1, 5)

"""`borrow_outputs` skips the copy, and outputs last until that model's next call."""

import gc

import torch

from tests.support import counting, wave


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(6, 6)

    def forward(self, x):
        return self.layer(wave(self.layer(x))) + x


def warmed(machine, model, **options):
    fast = machine.compile(model, borrow_outputs=True, **options)
    for _ in range(2):
        fast(machine.randn(4, 6))
    return fast


def test_outputs_last_until_the_next_call(machine):
    model = Net().to(machine.device)
    fast, x, y = warmed(machine, model), machine.randn(4, 6), machine.randn(4, 6)
    first = fast(x)
    torch.testing.assert_close(first, model(x))
    second = fast(y)
    torch.testing.assert_close(second, model(y))
    assert first.data_ptr() == second.data_ptr()


def test_other_models_leave_them_alone(machine):
    models = [Net().to(machine.device) for _ in range(3)]
    fast = [warmed(machine, model) for model in models[:2]] + [machine.compile(models[2])]
    x = machine.randn(4, 6)
    for _ in range(3):
        outputs = [function(x) for function in fast]
        torch.testing.assert_close(outputs, [model(x) for model in models])


def test_output_fed_back_in(machine):
    def model(x, y):
        return wave(x.cos() * 2) + y, x * y

    fast = machine.compile(model, borrow_outputs=True)
    got = wanted = (machine.randn(4, 6), machine.randn(4, 6))
    with counting() as grown:
        for _ in range(5):
            got, wanted = fast(*reversed(got)), model(*reversed(wanted))
            torch.testing.assert_close(got, wanted)
    assert grown.replays == 3


def test_graph_that_runs_twice_in_a_call_still_copies(machine):
    def step(x):
        return wave(x * 2) + 1

    @torch.compiler.disable(recursive=False)
    def model(x):
        return torch.stack([step(x), step(x + 1)])

    machine.check(lambda x: model(x), borrow_outputs=True)


def test_output_outlives_its_recording(machine):
    model, x = Net().to(machine.device), machine.randn(4, 6)
    kept, wanted = warmed(machine, model)(x), model(x)
    del model
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    clutter = [machine.randn(4, 6) for _ in range(50)]
    torch.testing.assert_close(kept, wanted)
    del clutter

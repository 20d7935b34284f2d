"""The device-graph interface itself: the simulation must freeze what CUDA freezes."""

import torch

from graphsplit.devices import graph_device


def test_replay_reads_and_writes_the_captured_addresses(machine):
    x = machine.randn(5)
    pool = graph_device(x.device, machine.options["simulate"]).pool("test")
    replay, (result,) = pool.capture(lambda t: [t * 2], [x], None)
    torch.testing.assert_close(result, x * 2)
    x.add_(1)
    replay()
    torch.testing.assert_close(result, x * 2)


def test_capture_takes_effect_once(machine):
    count = torch.zeros(1, device=machine.device)
    pool = graph_device(count.device, machine.options["simulate"]).pool("test")
    pool.capture(lambda t: [t.add_(1) * 1], [count], None)
    assert count.item() == 1

"""The device-graph interface itself: the simulation must freeze what CUDA freezes."""

import torch

from graphsplit.runtime.devices import graph_device


def captured(machine, body, tensor):
    pool = graph_device(tensor.device, machine.options["simulate"]).pool("test")
    capture = pool.capture(lambda value: value)
    capture.begin()
    result = body(tensor)
    capture.launched(body, [tensor], {}, result)
    return capture.end(), result, pool


def test_replay_reads_and_writes_the_captured_addresses(machine):
    x = machine.randn(5)
    replay, result, _pool = captured(machine, lambda t: t * 2, x)
    torch.testing.assert_close(result, x * 2)
    x.add_(1)
    replay()
    torch.testing.assert_close(result, x * 2)


def test_capture_takes_effect_once(machine):
    count = torch.zeros(1, device=machine.device)
    captured(machine, lambda t: t.add_(1) * 1, count)
    assert count.item() == 1

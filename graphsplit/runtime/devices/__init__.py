"""Device graphs: a small interface, implemented for CUDA and as a simulation."""

import functools

import torch

from graphsplit.errors import Reason
from graphsplit.runtime.devices.cuda import CudaDevice
from graphsplit.runtime.devices.interface import Device, Pool
from graphsplit.runtime.devices.simulated import SimulatedDevice

__all__ = ["NO_GRAPHS", "Device", "Pool", "graph_device", "has_graphs"]

NO_GRAPHS = Reason(
    "the model is not on a CUDA device, and no other has graphs.",
    'move it to a GPU. Without one, `simulate=True` shows how it would replay, and `graphs="none"` '
    "asks for no graphs.",
)


def has_graphs(device: torch.device, simulate: bool) -> bool:
    return device.type == "cuda" or (simulate and device.type != "meta")


@functools.cache
def graph_device(device: torch.device, simulate: bool) -> Device:
    """Return the one `Device` that every model on `device` shares."""
    return SimulatedDevice(device) if simulate else CudaDevice(device)

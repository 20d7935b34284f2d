"""A model that four ranks divide, and scripts that run as torchrun's would."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from qwen4exp.model.presets import PRESETS
from qwen4exp.settings import Settings

ROOT = Path(__file__).parents[3]
# Four ranks outnumber its KV heads. With so few ids, some drafts are right.
SIZES = {
    "vocab_size": 24,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "ple_layer_ids": [1],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "shared_expert_intermediate_size": 24,
}
CONFIG = PRESETS["tiny"] | SIZES
PROMPTS = [[(7 * n * n + length) % 24 for n in range(length)] for length in (1, 45, 3, 18, 6)]
ENGINE = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "capture_sizes": [16]}


class OnOneGpu(Settings):
    """For ranks that rank 0 starts. NCCL lets them share it if it takes them for other machines."""

    def __post_init__(self):
        with mock.patch("torch.cuda.device_count", return_value=8):
            super().__post_init__()

    def as_rank(self, rank):
        os.environ["NCCL_HOSTID"] = f"machine{rank}"
        other = super().as_rank(rank)
        other.device = self.device
        return other


@contextmanager
def ranks_running(program, count, *words):
    """Each as if on a machine of its own, so that no launcher ends the others, and NCCL lets them
    share one GPU."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    shared |= {"LOCAL_WORLD_SIZE": 1, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    processes = []
    try:
        for rank in range(count):
            own = shared | {"RANK": rank, "LOCAL_RANK": 0, "NCCL_HOSTID": f"machine{rank}"}
            processes.append(
                subprocess.Popen(
                    [sys.executable, "-u", "-c", program, *map(str, words)],
                    cwd=ROOT,
                    env=os.environ | {name: str(value) for name, value in own.items()},
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
            )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def outputs_of(program, count, *words):
    with ranks_running(program, count, *words) as processes:
        outputs = [process.communicate(timeout=280)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * count, "\n".join(outputs)
    return outputs

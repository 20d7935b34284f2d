"""An embedding service: a BERT at the sizes of all-MiniLM-L6-v2, on requests of mixed shapes.

Stock is `reduce-overhead` with `dynamic=True`, behind the buckets that a user would write. It
records every bucket ahead of the traffic, and does not copy its output. `graphsplit.wrap` gets
default options, and sees only the traffic.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import graphsplit
from benchmarks.timing import DRY_OPTIONS, Alone, Target, seconds

OURS = ("compiled", "breakable")
CONTENDERS = ("eager", *OURS, "stock")

MINILM = {"vocab_size": 30522, "hidden_size": 384, "intermediate_size": 1536}
MINILM |= {"num_hidden_layers": 6, "num_attention_heads": 12}
_DRY = {"vocab_size": 99, "hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}

BATCH_BUCKETS, LENGTH_BUCKETS, MIN_LENGTH = (1, 2, 4, 8), (16, 32, 48), 4
FIRST_REQUESTS, ROUNDS, REQUESTS_PER_ROUND = 60, 15, 20
# The hidden states are float32 and about 1 in size, so a token that sees padding is far past this.
MAX_DIFFERENCE = 1e-3

Request = dict[str, Tensor]
Encode = Callable[[Request], Tensor]
"""Returns the last hidden state, [texts, tokens, hidden]."""


def _request(model: Any, lengths: Tensor) -> Request:
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    ids = torch.randint(1, model.config.vocab_size, mask.shape) * mask
    request = {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}
    return {name: tensor.to(model.device) for name, tensor in request.items()}


def _traffic(model: Any, count: int) -> list[Request]:
    batches = torch.randint(1, BATCH_BUCKETS[-1] + 1, (count,)).tolist()
    lengths = [torch.randint(MIN_LENGTH, LENGTH_BUCKETS[-1] + 1, (batch,)) for batch in batches]
    return [_request(model, each) for each in lengths]


def _every_bucket(model: Any) -> list[Request]:
    """Return three requests for each bucket: to warm it up, to record it and to replay it."""
    # The largest comes first, since Inductor tunes dynamic kernels for the first sizes it sees.
    buckets = [*itertools.product(BATCH_BUCKETS, LENGTH_BUCKETS)][::-1]
    return [_request(model, torch.full((rows,), n)) for rows, n in buckets for _ in range(3)]


def _stock(model: Any, dry_run: bool) -> Encode:
    """Return the model behind buckets, with each of them compiled and recorded."""

    # The inputs travel as one tensor, so that they are padded and copied in once.
    def forward(packed: Tensor) -> Any:
        return model(input_ids=packed[0], attention_mask=packed[1], token_type_ids=packed[2])

    settings: dict[str, Any] = {"backend": "eager"} if dry_run else {"mode": "reduce-overhead"}
    compiled = torch.compile(forward, dynamic=True, **settings)

    def encode(request: Request) -> Tensor:
        batch, length = request["input_ids"].shape
        rows = next(size for size in BATCH_BUCKETS if size >= batch)
        columns = next(size for size in LENGTH_BUCKETS if size >= length)
        packed = torch.stack([*request.values()])
        if (rows, columns) != (batch, length):
            packed = F.pad(packed, (0, columns - length, 0, rows - batch))
        return compiled(packed).last_hidden_state[:batch, :length]

    requests = _every_bucket(model)
    with torch._dynamo.config.patch(recompile_limit=len(requests)):
        for request in requests:
            encode(request)
    return encode


def _encoder(model: Any, name: str, dry_run: bool) -> Encode:
    if name == "stock":
        return _stock(model, dry_run)
    if name in OURS:
        model = graphsplit.wrap(model, name, **DRY_OPTIONS if dry_run else {})
    return lambda request: model(**request).last_hidden_state


class _Service:
    """One contender, which keeps the time of each request that it serves."""

    def __init__(self, model: Any, name: str, first: Sequence[Request], dry_run: bool) -> None:
        self._model, self.times = model, list[float]()
        self.replays = self.calls = 0

        def warm_up() -> None:
            self._encode = _encoder(model, name, dry_run)
            for request in first:
                self._encode(request)

        self.row = {"warm-up s": seconds(warm_up)}

    def serve(self, requests: Sequence[Request]) -> None:
        before = graphsplit.stats()
        self.times += [seconds(functools.partial(self._encode, each)) for each in requests]
        self.replays += graphsplit.stats().replays - before.replays
        self.calls += graphsplit.stats().calls - before.calls

    def check(self, requests: Sequence[Request]) -> None:
        """Note the largest difference from eager on real tokens, and raise if it is too large."""
        differences = []
        for request in requests:
            difference = self._encode(request) - self._model(**request).last_hidden_state
            differences.append(difference[request["attention_mask"].bool()].abs().max())
        self.row["difference"] = largest = torch.stack(differences).max().item()
        if not largest < MAX_DIFFERENCE:
            raise RuntimeError(f"results differ from eager by {largest}")


@torch.inference_mode()
def _serve_in_turns(services: dict[str, _Service], rounds: list[list[Request]]) -> None:
    for service in services.values():
        service.times.clear()
    for requests, service in itertools.product(rounds, services.values()):
        service.serve(requests)


def measure(alone: Alone, dry_run: bool = False) -> dict[str, dict[str, float]]:
    """Serve the same requests with each contender. No request is timed twice.

    "early ms" and "replayed" cover the requests right after the first 60, with the recordings that
    they cause. "ms" covers as many again, once every contender has met every bucket, as stock has
    from the start. Times are means, so that calls that do not replay count.
    """
    torch.manual_seed(0)
    sizes = MINILM | _DRY if dry_run else MINILM
    config = transformers.BertConfig(**sizes, attn_implementation="sdpa")
    model = transformers.BertModel(config).to("cpu" if dry_run else "cuda").eval()
    with torch.inference_mode():
        first, unseen = (_traffic(model, FIRST_REQUESTS) for _ in range(2))
        early, late = (
            [_traffic(model, REQUESTS_PER_ROUND) for _ in range(2 if dry_run else ROUNDS)]
            for _ in range(2)
        )
        rare = _every_bucket(model)
        model(**first[0])  # Loading cuBLAS is nobody's warm-up.
        services = {name: _Service(model, name, first, dry_run) for name in CONTENDERS}

    with alone():
        for column, rounds in (("early ms", early), ("ms", late)):
            if rounds is late:
                _serve_in_turns(services, [rare])
            _serve_in_turns(services, rounds)
            for name, service in services.items():
                service.row[column] = 1000 * statistics.mean(service.times)
                if name in OURS and rounds is early:
                    # A request that never reaches graphsplit has not replayed either.
                    calls = max(service.calls, len(service.times))
                    service.row["replayed"] = service.replays / calls
        with torch.inference_mode():
            for service in services.values():
                service.check(unseen)
    return {name: service.row for name, service in services.items()}


def targets(rows: dict[str, Any]) -> Iterator[Target]:
    for mode in OURS:
        yield f"encoder, {mode}: replays over calls", rows[mode]["replayed"], "at least", 0.8
    for ours, peer, bound in (
        ("compiled", "eager", 4),
        ("breakable", "eager", 4),
        ("compiled", "stock", 1),
    ):
        speed = rows[peer]["ms"] / rows[ours]["ms"]
        yield f"encoder, {ours}: speed over {peer}", speed, "at least", bound

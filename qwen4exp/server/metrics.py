"""What /metrics tells Prometheus."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from qwen4exp.engine.core import EngineCore

_PREFIX = "qwen4exp_"
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 3.5, 5, 7.5)]


class Metrics:
    def __init__(self, engine: Callable[[], EngineCore | None]) -> None:
        self.registry, self._engine = CollectorRegistry(), engine

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=self.registry)

        def seconds(name: str, meaning: str) -> Histogram:
            bounds = [round(bound, 4) for bound in _SECONDS]
            name = f"{_PREFIX}{name}_seconds"
            return Histogram(name, meaning, buckets=bounds, registry=self.registry)

        self.prompt_tokens = counter("prompt_tokens", "Tokens of accepted prompts.")
        self.generation_tokens = counter("generation_tokens", "Tokens of completions.")
        self.completions = counter("completions", "Completions that ended.", "finish_reason")
        self.refusals = counter("http_errors", "Answers with an error's status.", "status")
        self.first_token = seconds("time_to_first_token", "From a call's arrival.")
        self.per_token = seconds("time_per_output_token", "A completion's mean, past its first.")
        self.latency = seconds("e2e_request_latency", "From a call's arrival to its last token.")
        self.registry.register(self)  # type: ignore[arg-type]

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that are read from the running engine."""
        if (engine := self._engine()) is None:
            return
        pool, scheduler, cache = engine.pool, engine.scheduler, engine.scheduler.cache
        encoded = engine.encoder.encoded_tokens if engine.encoder else 0
        for name, meaning, value in (
            ("num_requests_running", "Requests with state.", len(scheduler.running)),
            ("num_requests_waiting", "Requests that wait for state.", len(scheduler.waiting)),
            ("pool_slots", "The most requests that can run.", pool.slots),
            ("pool_slots_used", "Slots that are taken.", pool.slots - len(scheduler.free_slots)),
            ("pool_pages", "Pages of keys and values.", pool.pages),
            ("pool_pages_used", "Pages that running requests hold.", len(scheduler.held_pages)),
            (
                "pool_pages_free",
                "Pages that not even the cache holds.",
                scheduler.allocator.free_pages,
            ),
            ("prefix_cache_snapshots", "Snapshots in the pool.", cache.snapshots),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)
        for name, meaning, value in (
            ("draft_tokens", "Drafts verified.", engine.drafted),
            ("accepted_tokens", "Drafts accepted.", engine.accepted),
            ("prefix_cache_queries", "Prompt tokens looked up.", cache.queried_tokens),
            ("prefix_cache_hits", "Prompt tokens found.", cache.hit_tokens),
            ("vision_tokens", "Tokens that the vision tower has encoded.", encoded),
            ("num_preemptions", "Times that a request gave up its state.", scheduler.preemptions),
        ):
            yield CounterMetricFamily(_PREFIX + name, meaning, value)

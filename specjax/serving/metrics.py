"""Prometheus's metrics, under the names that vLLM gives them."""

import statistics
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from specjax.engine.outputs.results import Piece
from specjax.engine.scheduling.scheduler import Scheduler

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)


class Metrics:
    def __init__(self, model: str) -> None:
        # Some tools add up every series that begins with a counter's name.
        prometheus_client.disable_created_metrics()
        self.registry = CollectorRegistry()
        self._model = model
        ProcessCollector(registry=self.registry)

        def family(kind: Any, name: str, meaning: str, *labels: str, **settings: Any) -> Any:
            names = ["model_name", *labels]
            return kind(f"vllm:{name}", meaning, names, registry=self.registry, **settings)

        def series(kind: Any, name: str, meaning: str, **settings: Any) -> Any:
            return family(kind, name, meaning, **settings).labels(model)

        self._running = series(Gauge, "num_requests_running", "Answers that are running")
        self._waiting = series(Gauge, "num_requests_waiting", "Answers in the queue")
        self._usage = series(Gauge, "kv_cache_usage_perc", "The KV cache in use, from 0 to 1")
        self._prompt_tokens = series(Counter, "prompt_tokens", "Tokens of each answer's prompt")
        self._tokens = series(Counter, "generation_tokens", "Tokens generated")
        self._first_token = series(
            Histogram, "time_to_first_token_seconds", "From a request's arrival", buckets=_SECONDS
        )
        self._latency = series(
            Histogram, "e2e_request_latency_seconds", "To an answer's end", buckets=_SECONDS
        )
        self._ended = family(Counter, "request_success", "Answers that ended", "finished_reason")
        self._rounds = series(Counter, "spec_decode_num_drafts", "Rounds")
        self._drafted = series(Counter, "spec_decode_num_draft_tokens", "Drafts verified")
        self._accepted = series(Counter, "spec_decode_num_accepted_tokens", "Drafts accepted")
        self._by_depth = family(
            Counter, "spec_decode_num_accepted_tokens_per_pos", "The same, by depth", "position"
        )

    def count_start(self, prompt_tokens: int, seconds: float) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        self._first_token.observe(seconds)

    def count_piece(self, piece: Piece, seconds: float) -> None:
        """`seconds` have passed since its request arrived."""
        self._tokens.inc(len(piece.token_ids))
        if piece.result is None:
            return
        self._latency.observe(seconds)
        self._ended.labels(self._model, piece.result.finish_reason).inc()
        stats = piece.result.stats
        self._rounds.inc(stats.rounds)
        self._drafted.inc(stats.drafted)
        self._accepted.inc(stats.accepted)
        for depth, count in enumerate(stats.accepted_by_depth):
            self._by_depth.labels(self._model, depth).inc(count)

    def note_load(self, scheduler: Scheduler) -> None:
        self._running.set(len(scheduler.running))
        self._waiting.set(len(scheduler.waiting))
        self._usage.set(statistics.fmean(manager.usage for manager in scheduler.managers))

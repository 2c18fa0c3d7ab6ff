"""The server's Prometheus metrics, and its log: one JSON object a line on standard error."""

import functools
import json
import logging
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector

from polyvote.inference.drift import DriftReport
from polyvote.inference.replies import Failure, PredictReply

_STAGES = ("decode", "queue", "inference", "fusion", "total")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class Monitor:
    # No count has a version among its labels: each promotion would add series for good.

    def __init__(self, replica: str | None) -> None:
        self._own_labels = {"replica": replica} if replica else {}
        # Finding a series by its labels costs more than counting in it.
        self.series = functools.cache(lambda metric, *labels: metric.labels(*labels))
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "polyvote_requests", "Replies sent.", ["route", "status"], registry=registry
        )
        self.refusals = Counter(
            "polyvote_refusals", "Error replies, by their code.", ["code"], registry=registry
        )
        self.queue_depth = Gauge(
            "polyvote_queue_depth",
            "Images being decoded, waiting for a batch, or in one.",
            ["ensemble"],
            registry=registry,
        )
        self.batch_size = Histogram(
            "polyvote_batch_size",
            "Images in a batch.",
            ["ensemble"],
            buckets=(1, 2, 4, 8, 16, 32, 64, 128),
            registry=registry,
        )
        self._stage_seconds = Histogram(
            "polyvote_stage_seconds",
            "A request's time in each stage.",
            ["ensemble", "stage"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._predictions = Counter(
            "polyvote_predictions", "Images classified.", ["ensemble", "label"], registry=registry
        )
        self._bad_images = Counter(
            "polyvote_bad_images", "Images not classified.", ["ensemble", "code"], registry=registry
        )
        self._disagreement = Histogram(
            "polyvote_member_disagreement",
            "The share of members that voted against the answer.",
            ["ensemble"],
            buckets=(0, 0.1, 0.2, 0.35, 0.5, 0.75),
            registry=registry,
        )
        self._drifted = Gauge(
            "polyvote_drifted",
            "Whether a loaded version's recent images have drifted, once that can be told.",
            ["ensemble", "version"],
            registry=registry,
        )
        self._drift_signals = Gauge(
            "polyvote_drift_signal",
            "Each measure of a loaded version's recent images.",
            ["ensemble", "version", "signal"],
            registry=registry,
        )

    def show_drift(self, reports: Iterable[DriftReport]) -> None:
        """These versions' and no others'."""
        self._drifted.clear()
        self._drift_signals.clear()
        for report in reports:
            if report.drifted is not None:
                self._drifted.labels(report.ensemble, report.version).set(report.drifted)
            for name, signal in report.signals.items():
                self._drift_signals.labels(report.ensemble, report.version, name).set(signal.recent)

    def collect(self) -> Iterator[Metric]:
        """A scrape reaches any one replica, and its counts must not pass for another's."""
        for metric in self._registry.collect():
            metric.samples = [
                s._replace(labels=s.labels | self._own_labels) for s in metric.samples
            ]
            yield metric

    def observe(self, reply: PredictReply) -> None:
        name, series = reply.ensemble, self.series
        for stage in _STAGES:
            series(self._stage_seconds, name, stage).observe(getattr(reply.timing_ms, stage) / 1000)
        for result in reply.predictions:
            if isinstance(result, Failure):
                series(self._bad_images, name, result.error.code).inc()
            else:
                series(self._predictions, name, result.label).inc()
                series(self._disagreement, name).observe(1 - result.agreement)


class JsonFormatter(logging.Formatter):
    """Adds the dictionary that a call gives as `extra={"fields": ...}`."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
            "traceback": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({key: value for key, value in entry.items() if value is not None})


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("polyvote.app").setLevel(logging.INFO)

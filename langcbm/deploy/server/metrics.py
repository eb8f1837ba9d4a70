"""The server's Prometheus metrics. No label holds text from a client."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.request_counter = Counter(
            "langcbm_requests", "Requests answered", ["route", "code"], registry=registry
        )
        self.request_seconds = Histogram(
            "langcbm_request_seconds",
            "From a request's headers to the end of its reply",
            ["route"],
            buckets=(0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
            registry=registry,
        )
        self.image_counter = Counter(
            "langcbm_images", "Images answered", ["model_version", "status"], registry=registry
        )
        self.batch_size = Histogram(
            "langcbm_batch_size",
            "Images that the VLM read together",
            buckets=(1, 2, 4, 8, 16, 32, 64),
            registry=registry,
        )
        self.queued_images = Gauge(
            "langcbm_queued_images", "Images not yet answered", registry=registry
        )
        self.model_info = Gauge(
            "langcbm_model", "1 for the version in use", ["model_version"], registry=registry
        )
        self.alias_stale = Gauge(
            "langcbm_alias_stale", "1 while the alias cannot be followed", registry=registry
        )

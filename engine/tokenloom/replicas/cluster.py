"""Starts a local Ray or joins a cluster, and deploys the replicas on it."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from tokenloom.errors import LoadError
from tokenloom.options import Listed

ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
HEALTH_SECONDS = 2
TURNED_OFF = ("RAY_USAGE_STATS_ENABLED", "RAY_DEDUP_LOGS", "RAY_COLOR_PREFIX", "RAY_SERVE_LOG_TO_STDERR")


@contextmanager
def start_replicas(
    listed: list[Listed], embedding_model: str | None, count: int, address: str | None
) -> Iterator[tuple[Any, dict[str, str]]]:
    """The app that stands before them, and a description."""
    # Ray reads these as it is imported. Without the second it turns 127.0.0.1 into the LAN's address.
    os.environ.update(dict.fromkeys(TURNED_OFF, "0"))
    if not address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ.pop("TOKENLOOM_API_KEY", None)
    import ray
    from ray import serve
    from ray.serve.config import RequestRouterConfig

    from tokenloom.replicas.ingress import create_ingress
    from tokenloom.replicas.replica import Replica
    from tokenloom_kernels.cpu.team import usable_cores

    local: dict = {
        "address": "local",
        "include_dashboard": False,
        "num_cpus": max(usable_cores(), count),
        "object_store_memory": 256 << 20,
    }
    with ExitStack() as stack:
        try:
            ray.init(**{"address": address} if address else local, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise LoadError(
                f"Ray can't be {'reached' if address else 'started'} ({error}). Check --ray-address."
            ) from error
        stack.callback(ray.shutdown)
        resources, options = ray.cluster_resources(), listed[0].options
        gpu = options.device == "cuda" or (options.device == "auto" and "GPU" in resources)
        if not gpu:
            threads = options.threads or share_of_cores(ray.nodes(), count)
            listed = [
                one._replace(options=replace(one.options, device="cpu", threads=threads)) for one in listed
            ]
        kind, each = ("GPU", 1) if gpu else ("CPU", threads)
        if (there := resources.get(kind, 0)) < count * each:
            raise LoadError(
                f"{count} replicas need {count * each} {kind}s, and Ray has {there:g}. Ask for fewer."
            )
        deployment = serve.deployment(
            Replica,
            num_replicas=count,
            ray_actor_options={"num_gpus": int(gpu), "num_cpus": 0 if gpu else each},
            max_ongoing_requests=2 * options.max_queue + 64,  # never reached: it would hold up /health too
            request_router_config=RequestRouterConfig(request_router_class=ROUTER),
            health_check_period_s=HEALTH_SECONDS,
        )
        name, quiet = (
            f"tokenloom-{secrets.token_hex(4)}",
            {"log_level": "WARNING", "enable_access_log": False},
        )
        serve.start(proxy_location="Disabled", logging_config=quiet)
        stack.callback(serve.delete, name)
        handle = serve.run(
            deployment.bind(listed, embedding_model, -(-options.max_queue // count), not address),
            name=name,
            route_prefix=None,
            logging_config=quiet,
        )
        tables = handle.broadcast("describe").results()
        if refusal := next((table for table in tables if isinstance(table, str)), None):
            raise LoadError(refusal)
        yield (
            create_ingress(handle, count),
            tables[0] | {"replicas": f"{count}, on {address or 'a local Ray'}"},
        )


def share_of_cores(nodes: list[dict], count: int) -> int:
    """The most threads with which `count` replicas fit, each on one machine."""
    cores = [int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]]
    fitting = (
        threads for threads in range(max(cores), 0, -1) if sum(own // threads for own in cores) >= count
    )
    return next(fitting, 1)

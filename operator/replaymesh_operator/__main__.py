"""Runs the operator in its pod: `python -m replaymesh_operator`. The chart gives the arguments."""

from __future__ import annotations

import argparse
import functools
import logging
import sys

import prometheus_client

from replaymesh.model.extras import how_to_install

try:
    import kopf
    import kubernetes
except ModuleNotFoundError as missing:
    sys.exit(f"The operator needs {missing.name}: {how_to_install('operator')}")

from replaymesh_operator import metrics, names, watches
from replaymesh_operator.api import Api, ApiError
from replaymesh_operator.options import Options
from replaymesh_operator.reconcile import Reconciler
from replaymesh_operator.scheduler import WORKERS, Scheduler

METRICS_PORT = 9450
HEALTH_PORT = 9451

logger = logging.getLogger("replaymesh_operator")


def parse_options() -> Options:
    parser = argparse.ArgumentParser(prog="python -m replaymesh_operator")
    parser.add_argument("--image", required=True, help="the image for new shards")
    parser.add_argument("--image-pull-policy", default=Options.image_pull_policy)
    parser.add_argument("--image-pull-secrets", nargs="*", default=())
    parser.add_argument("--operator-namespace", required=True)
    parser.add_argument("--namespaces", nargs="*", default=(), help="default: all")
    parser.add_argument("--network-policy", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--metrics-namespace", default=Options.metrics_namespace)
    return Options(**vars(parser.parse_args()))


def _can_list(api: Api) -> bool:
    try:
        api.find(names.REPLAY_BUFFER, names.BUFFER_LABEL)
    except ApiError as error:
        advice = "Does the namespace exist, and are the CRD and the roles installed?"
        logger.error("Cannot list ReplayBuffers. %s %s", advice, error)
        return False
    return True


def main() -> None:
    options = parse_options()
    kopf.configure(log_format=kopf.LogFormat.JSON)
    for talkative in ("kopf", "aiohttp"):  # They would report every event and every probe.
        logging.getLogger(talkative).setLevel(logging.WARNING)
    logging.captureWarnings(True)

    configuration = kubernetes.client.Configuration()
    kubernetes.config.load_incluster_config(configuration)
    configuration.connection_pool_maxsize = WORKERS
    connection = kubernetes.client.ApiClient(configuration)
    # kopf looks for the CRD once, and without it would run and serve nothing.
    if not any(_can_list(Api(connection, each)) for each in options.namespaces or (None,)):
        sys.exit(1)

    scheduler = Scheduler(lambda where, name: Reconciler(Api(connection, where), name, options))
    for state in metrics.STATES:
        metrics.BUFFERS.labels(state).set_function(functools.partial(scheduler.count, state))
    prometheus_client.start_http_server(METRICS_PORT, registry=metrics.REGISTRY)
    scheduler.start()
    logger.info("Started", extra={"image": options.image, "namespaces": options.namespaces})
    try:
        kopf.run(
            registry=watches.registry(scheduler),
            settings=watches.settings(),
            # Peering would let any other kopf operator in the cluster pause this one.
            standalone=True,
            identity=names.MANAGER,  # type: ignore[arg-type]
            clusterwide=not options.namespaces,
            namespaces=options.namespaces,
            liveness_endpoint=f"http://0.0.0.0:{HEALTH_PORT}/livez",
        )
    finally:
        scheduler.stop()


if __name__ == "__main__":
    main()

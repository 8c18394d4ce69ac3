"""The kinds, labels and annotations that the operator uses. Users depend on these names."""

from __future__ import annotations

from typing import Any, NamedTuple

from replaymesh._manifest import API_VERSION, KIND
from replaymesh._manifest import GROUP as GROUP

#: A Kubernetes object, or a part of one, as on the wire.
Json = dict[str, Any]


class Kind(NamedTuple):
    api_version: str
    name: str
    plural: str


REPLAY_BUFFER = Kind(API_VERSION, KIND, "replaybuffers")
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
CRON_JOB = Kind("batch/v1", "CronJob", "cronjobs")
DISRUPTION_BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
EVENT = Kind("v1", "Event", "events")
JOB = Kind("batch/v1", "Job", "jobs")
NETWORK_POLICY = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
NODE = Kind("v1", "Node", "nodes")
POD = Kind("v1", "Pod", "pods")
QUOTA = Kind("v1", "ResourceQuota", "resourcequotas")
SECRET = Kind("v1", "Secret", "secrets")
SERVICE = Kind("v1", "Service", "services")
STATEFUL_SET = Kind("apps/v1", "StatefulSet", "statefulsets")
VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes")
VOLUME_CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")


class Child(NamedTuple):
    """An object that each buffer owns one of, named after the buffer."""

    kind: Kind
    suffix: str = ""


SHARD_SECRET = Child(SECRET, "-shards")
CONNECTION_SECRET = Child(SECRET, "-connection")
CONFIG = Child(CONFIG_MAP, "-config")
HEADLESS_SERVICE = Child(SERVICE)
POLICY = Child(NETWORK_POLICY)
BUDGET = Child(DISRUPTION_BUDGET)
SHARDS = Child(STATEFUL_SET)
#: Only with `spec.expose`. A buffer's name leaves room for this suffix in a Service's 63 letters.
EXTERNAL_SERVICE = Child(SERVICE, "-external")
#: Only with `spec.backup`. A CronJob's name has at most 52 letters, like a buffer's.
BACKUPS = Child(CRON_JOB)
#: In the order in which they are made: a pod should find all that it needs.
FOR_SHARDS = (SHARD_SECRET, CONNECTION_SECRET, CONFIG, HEADLESS_SERVICE, POLICY, BUDGET, SHARDS)
CHILDREN = (*FOR_SHARDS, EXTERNAL_SERVICE, BACKUPS)

MANAGER = "replaymesh-operator"
CONTAINER = "shard"
DATA_VOLUME = "data"
BUFFER_LABEL = f"{GROUP}/buffer"
COMPONENT_LABEL = "app.kubernetes.io/component"
MANAGER_LABEL = "app.kubernetes.io/managed-by"
#: The components of a buffer that are pods.
SHARD, BACKUP, INIT = "shard", "backup", "init"

# Annotations that users put on a ReplayBuffer.
PAUSED = f"{GROUP}/paused"
ALLOW_DATA_LOSS = f"{GROUP}/allow-data-loss"
RESTART = f"{GROUP}/restart"
ADOPT_VOLUMES_OF = f"{GROUP}/adopt-volumes-of"
REMOVE_TABLES = f"{GROUP}/remove-tables"
SWITCHES = (PAUSED, ALLOW_DATA_LOSS, RESTART, ADOPT_VOLUMES_OF, REMOVE_TABLES)

# Annotations that the operator puts on what it makes.
TEMPLATE = f"{GROUP}/template"
TEMPLATE_INPUTS = f"{GROUP}/template-inputs"
DATA_UID = f"{GROUP}/data-uid"
MEMBERS = f"{GROUP}/members"
INHERITED = f"{GROUP}/inherited"
INITIALIZING = f"{GROUP}/initializing"
NEW_VALUES = f"{GROUP}/new-values"
RETRIED = f"{GROUP}/retried"


def selector(buffer_name: str) -> dict[str, str]:
    """The labels that pick one buffer's shards. A StatefulSet's selector can never change."""
    return {BUFFER_LABEL: buffer_name, COMPONENT_LABEL: SHARD}


def selector_text(buffer_name: str) -> str:
    return ",".join(f"{key}={value}" for key, value in selector(buffer_name).items())


def labels(buffer_name: str, component: str = SHARD) -> dict[str, str]:
    return {
        BUFFER_LABEL: buffer_name,
        COMPONENT_LABEL: component,
        "app.kubernetes.io/name": "replaymesh",
        "app.kubernetes.io/instance": buffer_name,
        MANAGER_LABEL: MANAGER,
    }

"""What is measured, against what, and how good it has to be.

The tables of a suite exist at the same time, and its probes take turns.
"""

from __future__ import annotations

from dataclasses import replace

from benchmarks import rollouts
from benchmarks.plan import Probe, Row, Setup, Task
from benchmarks.workloads import EPISODE_LENGTHS

VECTOR = Setup("replaymesh", "vector")
ATARI = Setup("replaymesh", "atari")
LEARN_VECTOR = Probe(VECTOR, Task("learn", 256))
LEARN_ATARI = Probe(ATARI, Task("learn", 512), stretch=2)
ADD_1 = Probe(VECTOR, Task("add"))
ADD_64 = Probe(VECTOR, Task("add", 64))
ADD_ATARI = Probe(ATARI, Task("add"))
TWO_ACTORS = replace(LEARN_VECTOR, beside=(Task("add"), Task("add")), stretch=2)
ONLINE = Probe(replace(VECTOR, purpose="online"), Task("online", 256))
FLUSHED = Probe(replace(VECTOR, purpose="online"), Task("add", 1, "flushed"))
CROWD = Probe(replace(ATARI, purpose="crowd"), Task("crowd", 360, pace=35), stretch=3)
SCROLLING = Setup("replaymesh", "scrolling atari")
QUIET = Probe(replace(VECTOR, memory="2Gi"), LEARN_VECTOR.task, stretch=4)
BROADCAST = replace(QUIET, task=Task("learn", 256, "throughout"), beside=(Task("broadcast", 32),))
# Random removal leaves live items in every segment of the log, so it has to be copied forward.
CHURN = Probe(
    replace(VECTOR, capacity=200_000, memory="256Mi", remover="uniform"),
    LEARN_VECTOR.task,
    beside=(Task("add", 64, pace=300_000),),
    stretch=4,
)


def on(probe: Probe, **changes: object) -> Probe:
    """The same probe on a different table."""
    return replace(probe, setup=replace(probe.setup, **changes))  # type: ignore[arg-type]


def how(probe: Probe, variant: str) -> Probe:
    return replace(probe, task=replace(probe.task, how=variant))


def with_reverb(name: str, probe: Probe, **rest: object) -> Row:
    return Row(name, probe, on(probe, system="reverb"), "Reverb", **rest)  # type: ignore[arg-type]


def with_pyzmq(name: str, probe: Probe, must: float, goal: float) -> Row:
    bare = replace(probe, setup=Setup("pyzmq", probe.setup.workload))
    return Row(name, probe, bare, "bare pyzmq", must=must, goal=goal)


def with_cpprb(name: str, probe: Probe, **rest: object) -> Row:
    ours, theirs = on(probe, system="in-process"), on(probe, system="cpprb")
    return Row(f"in-process {name}", ours, theirs, "cpprb", **rest)  # type: ignore[arg-type]


def with_torchrl(name: str, probe: Probe, must: float | None = None) -> Row:
    ours, theirs = on(probe, system="ours for torchrl"), on(probe, system="torchrl")
    return Row(f"in-process {name}, TensorDicts", ours, theirs, "TorchRL", must=must)


def with_storage(
    name: str, probe: Probe, must: float | None = None, goal: float | None = None
) -> Row:
    return Row(f"{name}, storage on", on(probe, storage=True), probe, "off", must=must, goal=goal)


def with_encryption(name: str, probe: Probe) -> Row:
    return Row(f"{name}, encryption on", on(probe, encryption=True), probe, "off")


def through_one_address(name: str, probe: Probe) -> Row:
    direct = on(probe, shards=2)
    return Row(
        f"{name}, 2 shards, one address", on(direct, one_address=True), direct, "direct", must=0.4
    )


def memory(setup: Setup, must: int, goal: int) -> list[Row]:
    name, now = f"{setup.workload} resident bytes per item", Probe(setup, Task("resident"))
    return [
        with_reverb(
            name, how(now, "filled"), metric="resident", must=must, goal=goal, absolute=True
        ),
        with_reverb(f"{name}, in use", now, metric="resident"),
    ]


def busy_learner(name: str, probe: Probe) -> list[Row]:
    return [
        Row(f"{name}, wait of a learner {state} 5 ms a step", how(probe, state), metric="wait")
        for state in ("sleeping", "spinning")
    ]


def cameras(side: int) -> list[Row]:
    jpeg = Setup("replaymesh", f"cameras {side} JPEG")
    raw = Setup("replaymesh", f"cameras {side} raw", memory="2Gi")
    learn = Probe(jpeg, Task("learn", 256), stretch=3)
    learn_raw, add_raw = (
        replace(learn, setup=raw, most_rounds=3),
        Probe(raw, Task("add"), most_rounds=3),
    )

    def beside_reverb(name: str, ours: Probe, theirs: Probe) -> Row:
        return Row(name, ours, on(theirs, system="reverb"), "Reverb, raw")

    return [
        Row(
            f"{jpeg.workload} resident bytes per item",
            Probe(jpeg, Task("resident", how="filled")),
            Probe(jpeg, Task("encoded_bytes")),
            "simplejpeg",
            metric="resident",
            must=1.1,
        ),
        Row(
            f"{jpeg.workload} learn 256",
            learn,
            Probe(jpeg, Task("bare_decode", 256), stretch=3),
            "simplejpeg",
            must=0.8,
        ),
        beside_reverb(f"{jpeg.workload} learn 256, beside Reverb", learn, learn_raw),
        beside_reverb(f"{jpeg.workload} add 1", replace(add_raw, setup=jpeg), add_raw),
        beside_reverb(f"{raw.workload} learn 256", learn_raw, learn_raw),
        beside_reverb(f"{raw.workload} add 1", add_raw, add_raw),
    ]


def spilled() -> list[Row]:
    """Each table takes ten times its shard's memory."""

    def pair(kind: str, capacity: int, memory: str) -> tuple[Probe, Probe]:
        setup = Setup("replaymesh", f"cameras 128 {kind}", memory=memory)
        in_memory = Probe(setup, Task("learn", 256), stretch=3)
        return on(in_memory, capacity=capacity, memory="192Mi", storage=True, spill=True), in_memory

    jpeg, raw = pair("JPEG", 200_000, "1Gi"), pair("raw", 21_000, "1Gi")
    disk = replace(raw[0], task=Task("disk_reads", 64))
    return [
        Row("cameras 128 JPEG learn 256, spilled", *jpeg, "in memory", must=0.7),
        Row("cameras 128 raw learn 256, spilled", *raw, "in memory", must=0.5),
        Row("cameras 128 raw learn 256, spilled, beside the disk", raw[0], disk, "direct reads"),
    ]


def hindsight(length: int) -> list[Row]:
    """A batch may cost 1.5 times a plain one."""
    name = f"hindsight learn 256, episodes of {length}"
    ours, plain = (on(LEARN_VECTOR, workload=f"{kind} {length}") for kind in ("hindsight", "goals"))
    local = (on(probe, system="in-process") for probe in (ours, plain))
    return [
        Row(name, ours, plain, "no future", must=0.67),
        Row(f"in-process {name}", *local, "no future", must=0.67),
    ]


def dreamer() -> list[Row]:
    """Writing back as well may take 2.5 times as long as drawing alone."""
    setup = Setup("replaymesh", "dreamer", memory="2Gi")
    draw = Probe(setup, Task("dream", 16), stretch=2)
    local = on(draw, system="in-process")
    name = "dreamer draw 16 and write back"
    return [
        Row(name, how(draw, "write back"), draw, "draw alone", must=0.4),
        Row(f"in-process {name}", how(local, "write back"), local, "draw alone", must=0.4),
        Row(
            "dreamer resident bytes per step, in use",
            Probe(setup, Task("resident")),
            Probe(setup, Task("raw_bytes")),
            "raw",
            metric="resident",
            must=1.15,
        ),
    ]


def passed_through(workload: str, size: int) -> list[Row]:
    name = f"{workload}, {size} a put"
    ours = Probe(Setup("replaymesh", workload), Task("pass_through", size))
    theirs = on(ours, system="transferqueue")
    must, goal = {("short", 1): (0.6, 1), ("short", 16): (1, 2)}.get((workload[:5], size), (1, 1.5))
    lead = {"must": 4, "goal": 7} if name == "long rollouts, 1 a put" else {}
    return [
        Row(name, ours, on(ours, system="valkey"), "Valkey", must=must, goal=goal),
        Row(f"{name}, beside TransferQueue", ours, theirs, "TransferQueue", **lead),
    ]


def pipeline(workload: str, size: int) -> Row:
    name = f"pipeline's CPU per group, {workload}, {size} a claim"
    ours = Probe(Setup("replaymesh", workload, purpose="pipeline"), Task("pipeline", size))
    return Row(name, ours, on(ours, system="transferqueue"), "TransferQueue", "cpu", must=0.5)


SUITES = {
    "vector": [
        Row(
            "vector learn 256, 8 batches under way",
            how(LEARN_VECTOR, "8 ahead"),
            on(LEARN_VECTOR, system="reverb"),
            "Reverb",
            must=35,
            goal=50,
        ),
        with_reverb("vector learn 256", LEARN_VECTOR),
        with_reverb("vector add 1", ADD_1, must=6, goal=12),
        with_reverb("vector add 64", ADD_64, must=50, goal=100),
        *memory(VECTOR, must=160, goal=130),
        Row("vector learn 256, lock-step", how(LEARN_VECTOR, "lock-step"), LEARN_VECTOR, "batches"),
        *busy_learner("vector learn 256", LEARN_VECTOR),
        with_reverb("vector learn 256 beside 2 actors", TWO_ACTORS),
        with_reverb("vector add 1, those 2 actors", TWO_ACTORS, metric="beside_rate"),
    ],
    "atari": [
        with_reverb("atari learn 512", LEARN_ATARI, must=12, goal=20),
        with_reverb("atari add 1", ADD_ATARI, must=3, goal=6),
        *memory(ATARI, must=700, goal=400),
        with_reverb(
            "atari wire bytes per item",
            LEARN_ATARI,
            metric="wire",
            must=5000,
            goal=2500,
            absolute=True,
        ),
        Row("atari learn 512, lock-step", how(LEARN_ATARI, "lock-step"), LEARN_ATARI, "batches"),
        *busy_learner("atari learn 512", LEARN_ATARI),
        Row(
            "atari add 1, flushed in twos",
            Probe(replace(ATARI, purpose="trickle"), Task("add", 2, "flushed")),
        ),
        with_encryption("atari learn 512", LEARN_ATARI),
        with_storage("atari add 1", ADD_ATARI, must=0.7),
    ],
    "scrolling": [
        with_reverb("scrolling atari learn 512", replace(LEARN_ATARI, setup=SCROLLING)),
        with_reverb(
            "scrolling atari wire bytes per item",
            replace(LEARN_ATARI, setup=SCROLLING),
            metric="wire",
        ),
        with_reverb(
            "scrolling atari resident bytes per item",
            Probe(SCROLLING, Task("resident", how="filled")),
            metric="resident",
        ),
    ],
    "small calls": [
        with_pyzmq("online turn", ONLINE, must=0.5, goal=0.7),
        Row("online turn, 4 shards", on(ONLINE, shards=4), ONLINE, "1 shard", must=0.6, goal=0.8),
        with_pyzmq("add and flush", FLUSHED, must=0.75, goal=0.9),
    ],
    "crowd": [
        Row(
            "shard's CPU per step, 360 actors at 35 a second",
            CROWD,
            on(CROWD, release="8a82d44"),
            "release 0.1.0",
            metric="server_cpu",
            must=0.4,
            goal=0.2,
        ),
    ],
    "small cameras": [
        *cameras(128),
        with_pyzmq(
            "cameras 128 raw learn 256, beside pyzmq",
            Probe(Setup("replaymesh", "cameras 128 raw", memory="2Gi"), Task("learn", 256), (), 3),
            must=0.65,
            goal=0.9,
        ),
    ],
    "large cameras": cameras(224),
    "spilled": spilled(),
    "hindsight": [row for length in EPISODE_LENGTHS for row in hindsight(length)],
    "dreamer": dreamer(),
    "rollouts": [
        row for name in rollouts.TOKENS for size in (1, 16) for row in passed_through(name, size)
    ],
    "pipeline": [pipeline(name, size) for name in rollouts.TOKENS for size in (4, 16)],
    "in-process": [
        with_cpprb("vector learn 256", LEARN_VECTOR, must=7, goal=12),
        with_cpprb("atari learn 512", LEARN_ATARI, must=1.7, goal=2.5),
        with_cpprb("vector add 1", ADD_1),
        with_cpprb("vector add 64", ADD_64),
    ],
    "torchrl": [
        with_torchrl("vector learn 256", LEARN_VECTOR, must=3),
        with_torchrl("vector add 64", ADD_64),
    ],
    "scale": [
        Row(
            "learner's CPU per item, 16 shards",
            on(LEARN_VECTOR, shards=16),
            LEARN_VECTOR,
            "1 shard",
            metric="client_cpu",
            must=2,
            goal=1.3,
        ),
        Row(
            "vector learn 256 at 10M items",
            on(LEARN_VECTOR, capacity=10_000_000, memory="4Gi"),
            LEARN_VECTOR,
            "1M items",
            must=0.6,
            goal=0.8,
        ),
    ],
    "one address": [
        through_one_address("vector learn 256", LEARN_VECTOR),
        through_one_address("atari learn 512", LEARN_ATARI),
    ],
    "shapes": [
        Row(
            "vector add, 4096 environments",
            Probe(replace(VECTOR, purpose="wide"), Task("add", 4096, "envs")),
            ADD_64,
            "add 64",
        ),
        Row(
            "vector sequences of 80, learn 64",
            Probe(Setup("replaymesh", "vector sequences"), Task("learn", 64)),
        ),
        Row(
            "atari sequences of 80, learn 32",
            Probe(Setup("replaymesh", "atari sequences"), Task("learn", 32)),
        ),
        Row("ragged tokens learn 256", on(LEARN_VECTOR, workload="tokens")),
        Row("ragged tokens add 1", on(ADD_1, workload="tokens")),
        with_encryption("vector learn 256", LEARN_VECTOR),
        with_encryption("vector add 64", ADD_64),
    ],
    "storage": [
        with_storage("vector add 1", ADD_1, must=0.7),
        with_storage("vector add 64", ADD_64, must=0.75, goal=0.9),
        Row(
            "vector add 64, storage writes",
            on(ADD_64, storage=True),
            Probe(replace(VECTOR, storage=True), Task("plain_file")),
            "plain file",
            metric="disk",
        ),
        with_storage("vector learn 256", LEARN_VECTOR),
        Row(
            "learner's p99 during compaction",
            on(CHURN, storage=True),
            CHURN,
            "no storage",
            "p99",
            must=3,
        ),
        Row(
            "restore of 4M vector items",
            Probe(replace(VECTOR, capacity=4_000_000, memory="2Gi", storage=True), Task("restore")),
            metric="restore",
            must=300,
            absolute=True,
        ),
    ],
    "topic": [
        Row("100 MB topic, fetches by 32 actors", BROADCAST, metric="beside_rate"),
        *(
            Row(
                f"100 MB topic, learner's {name}",
                BROADCAST,
                QUIET,
                "alone",
                metric,
            )
            for name, metric in [("rate", "rate"), ("p99", "p99"), ("longest wait", "longest")]
        ),
    ],
}

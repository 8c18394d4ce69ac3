"""The features of a table, and the settings that any set of them adds up to."""

import itertools

FRAME = (16, 16, 3)
#: Each kind of value, as it is declared. Every table has the first.
KINDS = {
    "floats": {"dtype": "float32", "shape": [80]},
    "jpeg": {"compress": "jpeg", "dtype": "uint8", "shape": FRAME},
    "json": {"dtype": "json"},
    "texts": {"dtype": "str", "ragged": True},
    "ragged": {"dtype": "int32", "ragged": True},
}
STAGES = ["make", "score"]
_STAGED = {"stages": STAGES, "fields": {"made": {"stage": "make"}, "score": {"stage": "score"}}}
#: Each feature's settings. A parent in `PARENTS` holds one field of each kind that the table has,
#: so that a pair such as jpeg and future also meets in one field.
FEATURES = {
    "roles": {},
    "done": {},
    "agents": {},
    "nStep": {
        "n_step": 3,
        "gamma": 0.5,
        "fields": {"cost": {"nStep": "sum"}, "late": {"nStep": "last"}},
    },
    "stack": {"fields": {"seen": {"stack": 2}}},
    "jpeg": {},
    "json": {},
    "texts": {},
    "ragged": {},
    "mutable": {"fields": {"state": {"mutable": True}}},
    "future": {"fields": {"goal": {"future": True}}},
    "overhang": {"item": "sequence", "length": 3, "stride": 2, "boundary": "overhang"},
    "episode": {"item": "episode"},
    "group": {"item": "group"},
    "shared": {"item": "group", "fields": {"common": {"shared": True}}},
    "stages": _STAGED,
    "maxAttempts": _STAGED | {"max_attempts": 3},
    "leases": {"max_times_sampled": 1},
    "spill": {"spill": True},
    "fifo": {"sampler": "fifo"},
    "maxPolicyLag": {"max_policy_lag": 1},
}
PARENTS = ("obs", "late", "seen", "goal", "common", "made", "score")


def kinds_under(parent, features):
    kinds = [kind for kind in KINDS if kind == "floats" or kind in features]
    return [kind for kind in kinds if parent != "seen" or "shape" in KINDS[kind]]


def settings_of(features):
    settings, fields = {"capacity": 600}, {"obs": {}}
    for feature in sorted(features, key=list(FEATURES).index):
        settings |= FEATURES[feature]
        fields |= FEATURES[feature].get("fields", {})
    if "common" in fields and "score" in fields:
        fields["score"] = fields["score"] | {"shared": True}
    for parent in set(PARENTS).intersection(fields):
        fields |= {f"{parent}.{kind}": KINDS[kind] for kind in kinds_under(parent, features)}
    if "maxPolicyLag" in features and "stages" in settings:
        version = "version" if "roles" in features else "policy_version"
        fields[version] = {"dtype": "int64", "stage": "make"}
    if "roles" in features:
        moved = ["reward", *(["done"] if "done" in features else ["terminated", "truncated"])]
        settings["roles"] = {role: f"next.{role}" for role in moved}
        settings["roles"] |= {"next": "next.*", "policy_version": "version"}
    return settings | {"fields": dict(sorted(fields.items()))}


def _pairs(text):
    rows = (line.split(":") for line in text.strip().splitlines())
    return {frozenset((one.strip(), other)) for one, others in rows for other in others.split()}


#: These ask for two values of the one setting `item`.
EXCLUSIVE = _pairs("episode: group shared")
REFUSED = _pairs(
    """
    roles: group shared stages maxAttempts
    nStep: overhang episode group shared stages maxAttempts
    stack: group shared stages maxAttempts
    mutable: stages maxAttempts
    future: overhang episode group shared stages maxAttempts leases
    overhang: episode group shared stages maxAttempts
    episode: stages maxAttempts
    spill: stages maxAttempts
    """
)
#: Settings of one field, each with what the table needs for it.
OF_A_FIELD = {
    "jpeg": (KINDS["jpeg"], {}),
    "json": (KINDS["json"], {}),
    "ragged": ({"ragged": True}, {}),
    "stack": ({"stack": 2}, {}),
    "sum": ({"nStep": "sum"}, {"n_step": 2}),
    "mutable": ({"mutable": True}, {}),
    "future": ({"future": True}, {}),
    "shared": ({"shared": True}, {"item": "group"}),
}
#: A table may have both of these, but no one field of it.
REFUSED_IN_A_FIELD = _pairs(
    """
    jpeg: ragged sum mutable
    json: ragged stack sum mutable
    ragged: stack sum mutable
    stack: sum mutable future
    mutable: sum future shared
    """
)
WORKING = [
    pair
    for pair in itertools.combinations(FEATURES, 2)
    if frozenset(pair) not in REFUSED | EXCLUSIVE
]


def _crowded():
    """A few tables, each with as many features as go together, that have every working pair."""
    working = {frozenset(pair) for pair in WORKING}
    unmet, tables = list(WORKING), []
    while unmet:
        table = []
        for feature in itertools.chain(*unmet, FEATURES):
            if feature not in table and all({feature, other} in working for other in table):
                table.append(feature)
        tables.append(tuple(feature for feature in FEATURES if feature in table))
        unmet = [pair for pair in unmet if not set(pair) <= set(table)]
    return tables


CROWDED = _crowded()
#: The crowded tables all have fifo and done, which hide random draws and the two end flags.
PLAINER = [
    ("agents", "nStep", "stack", "jpeg", "json", "texts", "mutable", "future", "spill"),
    ("roles", "stack", "jpeg", "texts", "mutable", "overhang", "maxPolicyLag"),
    ("jpeg", "json", "ragged", "group", "stages"),
    ("jpeg", "json", "texts", "maxAttempts", "leases", "maxPolicyLag"),
]

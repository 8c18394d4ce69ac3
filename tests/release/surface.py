"""Lists everything that users may depend on. `make surface` writes the list to surface.txt.

Python is read as source, so that the integrations are covered without their libraries.
"""

import argparse
import ast
import functools
import re
from pathlib import Path

import yaml
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.parser import text_string_to_metric_families

import replaymesh as rm
from replaymesh.cli import _main
from replaymesh.model import jpeg_decoding, report, summary
from replaymesh.transport import credentials
from replaymesh_operator import metrics, names
from tests.cli.command import free_ports, whole_scrape

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("surface.txt")
CHART = ROOT / "helm" / "replaymesh"
#: Only the library makes these, so their constructors are its own affair.
HANDED_OUT = ("AsyncBuffer", "AsyncWriter", "Server", "Subscription", "Writer")
PRIVATE_BASE = re.compile(r"_|\w+Methods$")

# --- Python ---


@functools.cache
def statements(module):
    path = ROOT / "client" / module.replace(".", "/")
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    body = ast.parse(file.read_text()).body if file.exists() else []
    # The integrations import under `with needs_extra`, and lazy names are under `if TYPE_CHECKING`.
    blocks = ast.With | ast.If
    return [each for node in body for each in (node.body if isinstance(node, blocks) else [node])]


def assigned(node):
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
    return target and ast.unparse(target)


def definition(module, name):
    """Follows imports. None for what comes from another library."""
    for node in statements(module):
        if name in (getattr(node, "name", None), assigned(node)):
            return module, node
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return definition(node.module, name)
    return None


def signature(function):
    arguments = ast.parse(ast.unparse(function)).body[0].args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"({re.sub('^self(, )?', '', ast.unparse(arguments))})"


def is_twin(node):
    return isinstance(node, ast.Assign) and "_twin(" in ast.unparse(node.value)


def members(module, cls):
    """By name, the rest of each member's line."""
    found = {}
    for base in cls.bases:
        if inherited := definition(module, ast.unparse(base)):
            found |= members(*inherited)
    for node in cls.body:
        if isinstance(node, ast.AnnAssign) or is_twin(node):
            found[assigned(node)] = ""
        elif isinstance(node, ast.FunctionDef):
            is_property = any("property" in ast.unparse(each) for each in node.decorator_list)
            found[node.name] = "" if is_property else signature(node)
            for inner in ast.walk(node):
                is_set = isinstance(inner, ast.Attribute) and isinstance(inner.ctx, ast.Store)
                if is_set and ast.unparse(inner.value) == "self":
                    found.setdefault(inner.attr, "")
    return found


def module_lines(module):
    for name in ast.literal_eval(definition(module, "__all__")[1].value):
        home, node = definition(module, name)
        if isinstance(node, ast.FunctionDef):
            yield f"{module}.{name}{signature(node)}"
        elif not isinstance(node, ast.ClassDef):
            yield f"{module}.{name}"
        else:
            found = members(home, node)
            constructor = found.pop("__init__", "")
            bases = [base for base in map(ast.unparse, node.bases) if not PRIVATE_BASE.match(base)]
            kinds = f" is a {', '.join(bases)}" if bases else ""
            yield f"{module}.{name}{'' if name in HANDED_OUT else constructor}{kinds}"
            for member, rest in found.items():
                if member in ("__enter__", "__getitem__", "__iter__", "__len__", "__contains__"):
                    yield f"{module}.{name}.{member}"
                elif not member.startswith("_"):
                    yield f"{module}.{name}.{member}{rest}"


def python_lines():
    folder = ROOT / "client" / "replaymesh" / "integrations"
    integrations = [f"replaymesh.integrations.{path.stem}" for path in folder.glob("[!_]*.py")]
    for module in ("replaymesh", "replaymesh.collect", *integrations):
        yield from module_lines(module)


# --- The command line ---


def parser_lines(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from parser_lines(command)
        elif not action.option_strings:
            name = f"[{action.metavar}]" if action.nargs == "?" else action.metavar
            place = [each for each in parser._actions if not each.option_strings].index(action)
            yield f"{parser.prog}, argument {place + 1}: {name}"
        elif action.dest != "help":
            value = "" if action.nargs == 0 else f" (default: {action.default})"
            yield f"{parser.prog} {' '.join(action.option_strings)}{value}"


def command_lines():
    yield from parser_lines(_main.build_parser())


def status_lines():
    for prefix, keys in {
        "": summary.Summary.__struct_fields__,
        "shards[].": summary.ShardSummary.__struct_fields__,
        "tables[].": summary.TableSummary.__struct_fields__,
        "tables[].evicted.": report.EVICTION_CAUSES
        + report.SPILL_EVICTION_CAUSES
        + report.STAGE_EVICTION_CAUSES,
        "tables[].stages[].": summary.StageSummary.__struct_fields__,
        "tables[].waiting.": report.WAIT_REASONS,
    }.items():
        yield from (prefix + key for key in keys)


def variable_lines():
    names = vars(credentials) | vars(jpeg_decoding)
    return (value for name, value in names.items() if name.endswith("_VARIABLE"))


# --- Kubernetes ---


def schema_lines(schema, path):
    facts = {key: schema[key] for key in ("default", "minimum", "maximum") if key in schema}
    yield f"{path}: {schema.get('type', 'any')}" + "".join(f", {k} {v}" for k, v in facts.items())
    yield from (f"{path} may be {choice}" for choice in schema.get("enum", ()))
    yield from (f"{path} needs {name}" for name in schema.get("required", ()))
    for name, child in schema.get("properties", {}).items():
        yield from schema_lines(child, f"{path}.{name}")
    for key, step in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(schema.get(key), dict):
            yield from schema_lines(schema[key], path + step)


def resource_lines():
    crd = yaml.safe_load((CHART / "files" / "crd.yaml").read_text())["spec"]
    yield from (f"{crd['group']} {key}: {value}" for key, value in crd["names"].items())
    for version in crd["versions"]:
        lines = schema_lines(version["schema"]["openAPIV3Schema"], version["name"])
        yield from (line for line in lines if ".status.membership" not in line)  # the operator's
    yield f"label {names.BUFFER_LABEL}"
    for annotation in (names.PAUSED, names.ALLOW_DATA_LOSS, names.RESTART, names.ADOPT_VOLUMES_OF):
        yield f"annotation {annotation}"


def chart_lines(values=None, prefix=""):
    for key, value in (values or yaml.safe_load((CHART / "values.yaml").read_text())).items():
        if isinstance(value, dict) and value and key not in ("resources", "labels"):
            yield from chart_lines(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def metric_lines():
    (port,) = free_ports(1)
    table = rm.Table(capacity=1, stages=["a"], fields={"x": {"dtype": "int8", "stage": "a"}})
    with rm.serve([table], metrics_port=port):
        text = whole_scrape(port)
    for family in text_string_to_metric_families(text):
        if family.name.startswith("replaymesh_"):
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            yield f"{family.name}: {family.type} {sorted(labels)}"
    for metric in vars(metrics).values():
        if isinstance(metric, MetricWrapperBase):
            yield f"{metric._name}: {metric._type} {sorted(metric._labelnames)}"


def render():
    sections = {
        "Python": python_lines(),
        "The command line": command_lines(),
        "replaymesh status --json": status_lines(),
        "Environment variables": variable_lines(),
        "The resource": resource_lines(),
        "Chart values": chart_lines(),
        "Metrics": metric_lines(),
    }
    parts = (f"# {title}\n" + "\n".join(sorted(set(lines))) for title, lines in sections.items())
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PINNED.write_text(render())

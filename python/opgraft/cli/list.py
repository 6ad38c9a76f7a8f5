"""`opgraft list`: shows the schemas of a library's ops."""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opgraft import _core
from opgraft.base.library import load_or_run
from opgraft.base.paths import library_path
from opgraft.base.text import table
from opgraft.cli.common import Result, add_library_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "libraries", nargs="*", type=Path, metavar="LIB", help="by default the bundled ops"
    )
    add_library_option(parser)


def run(args: argparse.Namespace) -> Result:
    ops = []
    for library in load_or_run([*args.libraries, *args.library] or [library_path()]):
        ops += [describe(schema, library.table.cuda_architectures) for schema in library.table.ops]
    return Result({"ops": ops}, "\n\n".join(map(as_text, ops)))


def describe(schema: _core.Schema, architectures: Sequence[int]) -> dict[str, Any]:
    def argument(each: _core.Argument) -> dict[str, Any]:
        flags = [
            flag
            for flag in ("optional", "variadic", "is_size", "channels_last")
            if getattr(each, flag)
        ]
        return {
            "name": each.name,
            "rank": each.rank,
            "flags": [flag.removeprefix("is_") for flag in flags],
        }

    def plain(value: Any, kind: str) -> Any:
        if isinstance(value, list):
            return [plain(item, kind) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)  # JSON has no such numbers.
        return bool(value) if kind == "bool" and value is not None else value

    return {
        "name": schema.qualified_name,
        "version": schema.version,
        "doc": schema.doc,
        "inputs": list(map(argument, schema.inputs)),
        "outputs": list(map(argument, schema.outputs)),
        "attributes": [
            {"name": each.name, "type": each.type_name, "default": plain(each.default, each.kind)}
            for each in schema.attributes
        ],
        "types": [list(map(_core.dtype_name, row)) for row in schema.signatures],
        "devices": schema.devices,
        "cuda_architectures": architectures if "cuda" in schema.devices else [],
    }


def as_text(op: dict[str, Any]) -> str:
    rows = []
    for role in ("input", "output"):
        for each in op[f"{role}s"]:
            rank = "any rank" if each["rank"] is None else f"rank {each['rank']}"
            rows.append(
                (role, f"{each['name']}: {', '.join([rank, *each['flags']]).replace('_', '-')}")
            )
    for each in op["attributes"]:
        default = (
            "required" if each["default"] is None else f"default {json.dumps(each['default'])}"
        )
        rows.append(("attribute", f"{each['name']}: {each['type']}; {default}"))
    count = len(op["inputs"])
    rows += [
        ("types", f"{', '.join(row[:count])} -> {', '.join(row[count:])}") for row in op["types"]
    ]
    rows.append(
        (
            "devices",
            ", ".join([*op["devices"], *(f"sm_{each}" for each in op["cuda_architectures"])]),
        )
    )
    heading = f"{op['name']}, version {op['version']}" + (f": {op['doc']}" if op["doc"] else "")
    return "\n".join([heading, *(f"  {line}" for line in table(rows).splitlines())])

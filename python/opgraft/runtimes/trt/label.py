"""What an engine says about itself. It is the network's name, so it can be read before the engine
is loaded, and the file stays an ordinary plan."""

import dataclasses
import json
import re

from opgraft._core import Error
from opgraft.op import Op, loaded_ops

FORMAT_VERSION = 1
_PREFIX = "opgraft-engine:"


@dataclasses.dataclass(frozen=True)
class Label:
    module: str = "tensorrt"
    """The Python module that built the engine."""
    ops: dict[str, str] = dataclasses.field(default_factory=dict)
    """Each op that is a plugin, and its library's file name."""
    embedded: bool = False

    def needed_ops(self) -> list[Op]:
        """Throws unless all are loaded."""
        loaded = {str(op.name): op for op in loaded_ops()}
        if missing := [f"{op} from {file}" for op, file in self.ops.items() if op not in loaded]:
            raise Error(f"the engine needs {', '.join(missing)}: pass that library")
        return [loaded[op] for op in self.ops]

    def encode(self) -> str:
        return _PREFIX + json.dumps({"format": FORMAT_VERSION, **dataclasses.asdict(self)})


def read_label(plan: bytes) -> Label | None:
    for match in re.finditer(re.escape(_PREFIX).encode() + rb"(\{[ -~]*)", plan):
        try:
            fields, _ = json.JSONDecoder().raw_decode(match[1].decode())
            return Label(str(fields["module"]), dict(fields["ops"]), bool(fields["embedded"]))
        except (KeyError, TypeError, ValueError):
            continue
    return None

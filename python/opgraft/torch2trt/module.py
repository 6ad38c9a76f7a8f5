"""TRTModule: a converted model, saved with `state_dict`. docs/formats.md has its keys."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from opgraft._core import Error
from opgraft.base.library import load
from opgraft.base.op import OpName, find
from opgraft.base.paths import StrPath
from opgraft.graph.needs import as_record, from_record
from opgraft.plugin.definition import load_if_defined
from opgraft.pytorch.arguments import as_tuple, tensors_in
from opgraft.pytorch.calling import CallForm
from opgraft.pytorch.compile import CompiledModule
from opgraft.pytorch.engine_module import EngineModule
from opgraft.pytorch.outputs import with_absent
from opgraft.pytorch.session_module import SessionModule
from opgraft.runtimes.ort import MODEL_FILE

FORMAT_VERSION = 1
_FILES = {"engine": MODEL_FILE, "engine_data": f"{MODEL_FILE}.data"}
_KEYS = ("engine", "input_names", "output_names", "opgraft")


class TRTModule(torch.nn.Module):
    """A converted model. `TRTModule()` creates an empty one, to be filled by `load_state_dict`.

    Loading looks for the plugins among the program's `Plugin`s, the loaded libraries and
    `libraries`.
    """

    # Older pickles and states lack these.
    _call_form: CallForm | None = None
    _absent_outputs: Sequence[int] = ()

    def __init__(self, *, libraries: Sequence[StrPath] = ()) -> None:
        super().__init__()
        for library in libraries:
            load(library)
        self.runner: EngineModule | SessionModule | None = None
        self.input_names: list[str] = []
        self.output_names: list[str] = []
        self.needs: dict[OpName, str] = {}
        """Each op of the model, and the file name of its library."""
        self._output_spec: pytree.TreeSpec | None = None

    @classmethod
    def from_compiled(
        cls,
        compiled: CompiledModule,
        input_names: list[str],
        output_names: list[str],
        call_form: CallForm | None = None,
    ) -> "TRTModule":
        module = cls()
        module.runner, module.needs = compiled.runner, compiled.needs
        module.input_names, module.output_names = input_names, output_names
        module._output_spec = compiled.output_spec
        module._call_form, module._absent_outputs = call_form, compiled.absent_outputs
        return module

    @property
    def backend(self) -> str:
        return "tensorrt" if isinstance(self.runner, EngineModule) else "onnxruntime"

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.runner is None:
            raise Error("this TRTModule is empty: call load_state_dict first")
        is_plain = not kwargs and all(map(torch.is_tensor, args))
        tensors = args if is_plain else self._matched(args, kwargs)
        if len(tensors) != len(self.input_names):
            raise Error(f"the model takes ({', '.join(self.input_names)}), got {len(tensors)}")
        outputs = as_tuple(self.runner(*tensors))
        spec = self._output_spec
        if spec is None:
            return outputs
        return pytree.tree_unflatten(with_absent(outputs, self._absent_outputs), spec)

    def _matched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        form = self._call_form
        if form and (tensors := form.tensors(args, kwargs)) is not None:
            return tensors
        if kwargs or (form and _has_dict(args)):
            names = ", ".join(self.input_names)
            raise Error(f"the model takes ({names}), under the names and keys of its example")
        return tensors_in(args)

    def extra_repr(self) -> str:
        return "empty" if self.runner is None else f"on {self.backend}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.runner is None:
            return
        runner = self.runner
        files = {MODEL_FILE: runner.plan} if isinstance(runner, EngineModule) else runner.files
        for key, name in _FILES.items():
            if name in files:
                destination[prefix + key] = torch.tensor(np.frombuffer(files[name], np.uint8))
        destination[prefix + "input_names"] = self.input_names
        destination[prefix + "output_names"] = self.output_names
        destination[prefix + "opgraft"] = json.dumps(
            {
                "format": FORMAT_VERSION,
                "backend": self.backend,
                "ops": as_record(self.needs),
                "outputs": _outline(self._output_spec),
                "absent": list(self._absent_outputs),
                "inputs": _form_record(self._call_form),
            }
        )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *_: Any) -> None:
        if missing := [prefix + key for key in _KEYS if prefix + key not in state_dict]:
            raise Error(
                f"this is not the state of an opgraft TRTModule: it lacks {', '.join(missing)}"
            )
        try:
            record = json.loads(state_dict[prefix + "opgraft"])
            if record["format"] != FORMAT_VERSION:
                found = record["format"]
                raise Error(
                    f"the state has format {found}, but this opgraft reads {FORMAT_VERSION}"
                )
            needs = from_record(record["ops"])
            given = {name: state_dict.get(prefix + key) for key, name in _FILES.items()}
            files = {name: x.cpu().numpy().tobytes() for name, x in given.items() if x is not None}
            backend, outline = record["backend"], record["outputs"]
            absent, form = (
                list(map(int, record.get("absent", ()))),
                _form_from(record.get("inputs")),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise Error(f"the state of the TRTModule is damaged: {error!r}") from error
        _require_ops(needs)
        inputs, outputs = (list(state_dict[prefix + f"{x}_names"]) for x in ("input", "output"))
        if backend == "tensorrt":
            self.runner = EngineModule(files[MODEL_FILE], port_names=[*inputs, *outputs])
        else:
            self.runner = SessionModule(files)
        self.input_names, self.output_names = inputs, outputs
        self.needs, self._call_form, self._absent_outputs = needs, form, absent
        self._output_spec = None if outline is None else pytree.tree_structure(_filled(outline))


def _require_ops(needs: dict[OpName, str]) -> None:
    for name in needs:
        load_if_defined(name)
    if missing := [f"{name} from {file}" for name, file in needs.items() if not find(name)]:
        raise Error(
            f"the model needs {', '.join(missing)}: define that Plugin first, "
            "or pass its library as TRTModule(libraries=[...])"
        )


def _has_dict(tree: Any) -> bool:
    nodes = pytree.tree_leaves(tree, is_leaf=lambda node: isinstance(node, dict))
    return any(isinstance(node, dict) for node in nodes)


def _form_record(form: CallForm | None) -> Any:
    if form is None or not all(type(key) in (str, int) for path in form.paths for key in path):
        return None
    return {"names": form.names, "paths": form.paths}


def _form_from(record: Any) -> CallForm | None:
    return CallForm(record["names"], {}, list(map(tuple, record["paths"]))) if record else None


def _outline(spec: pytree.TreeSpec | None) -> Any:
    """Describes the outputs' nesting as plain data. torch's own format would import modules."""

    def describe(node: Any) -> Any:
        if isinstance(node, dict):
            return {"dict": [[key, describe(value)] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            return {"list" if isinstance(node, list) else "tuple": list(map(describe, node))}
        if not isinstance(node, torch.Tensor):
            raise TypeError(node)
        return "tensor"

    try:
        leaves = [torch.empty(0)] * (0 if spec is None else spec.num_leaves)
        return None if spec is None else describe(pytree.tree_unflatten(leaves, spec))
    except TypeError:
        return None  # The loaded module then returns a tuple.


def _filled(outline: Any) -> Any:
    match outline:
        case {"dict": items}:
            return {key: _filled(value) for key, value in items}
        case {"list": items}:
            return list(map(_filled, items))
        case {"tuple": items}:
            return tuple(map(_filled, items))
    return 0

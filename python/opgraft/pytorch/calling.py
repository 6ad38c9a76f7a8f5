"""The example call of a model, and how later calls are matched with it."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opgraft._core import Error
from opgraft.pytorch.arguments import as_tuple, cloned, tensors_in

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_CONSTANTS = (type(None), bool, int, float, str)
Path = tuple[Any, ...]  # A parameter's name, then the keys and indices that lead to one leaf.


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    had_keyword_dict: bool = False
    """Whether the keywords came as a last positional dict, as `torch.onnx.export` allows."""

    @classmethod
    def of(cls, model: Any, args: Any, kwargs: Mapping[str, Any] | None = None) -> "Example":
        if not isinstance(model, torch.nn.Module | ExportedProgram):
            kind = type(model).__name__
            raise Error(f"the model must be a torch.nn.Module or an ExportedProgram, got {kind}")
        args = as_tuple(args)
        if isinstance(model, ExportedProgram):
            with contextlib.suppress(Error):  # Its export needs no arguments at all.
                return cls(args, dict(kwargs or {}))._in_order_of(model)
        if not kwargs and _ends_in_keywords(model, args):
            return cls(args[:-1], dict(args[-1]), True)
        return cls(args, dict(kwargs or {}))

    def _in_order_of(self, program: ExportedProgram) -> "Example":
        """The graph has its inputs in the order of the keys that the program was exported with."""
        spec = program.call_spec.in_spec
        own = Example(*pytree.tree_unflatten(range(spec.num_leaves), spec))
        leaves = CallForm.of(program, own).leaves(self.args, self.kwargs)
        return Example(*pytree.tree_unflatten(leaves, spec))

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> "Example":
        remaining = iter(tensors)
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda _: next(remaining), (self.args, self.kwargs)
        )
        return self._replace(args=args, kwargs=kwargs)

    def run(self, model: Any) -> Any:
        """Calls the model on copies, since it may write to its arguments."""
        args, kwargs = cloned((self.args, self.kwargs))
        return model(*args, **kwargs)


def _ends_in_keywords(model: Any, args: tuple[Any, ...]) -> bool:
    """A last dict is an ordinary argument, unless `forward` takes it only as keywords."""
    if not (args and isinstance(args[-1], dict) and isinstance(model, torch.nn.Module)):
        return False
    signature = inspect.signature(model.forward)

    def binds(*positional: Any, **keywords: Any) -> bool:
        try:
            signature.bind(*positional, **keywords)
        except TypeError:
            return False
        return True

    if not all(isinstance(key, str) for key in args[-1]) or not binds(*args[:-1], **args[-1]):
        return False
    return args[-1].keys() <= signature.parameters.keys() or not binds(*args)


def describe(leaves: Sequence[Any]) -> list[str]:
    """Describes each argument. Non-tensors are described by value, since they became constants."""
    return [
        f"{leaf.dim()}-D {leaf.dtype}" if isinstance(leaf, torch.Tensor) else repr(leaf)
        for leaf in leaves
    ]


class CallForm(NamedTuple):
    """Puts the leaves of a call into the order of the example's, by name and by key."""

    names: Sequence[str]
    """The parameters that can be given by position."""
    defaults: Mapping[str, Any]
    paths: Sequence[Path]
    """Where each leaf of the example was."""
    takes_keyword_dict: bool = False

    @classmethod
    def of(cls, model: torch.nn.Module | ExportedProgram, example: Example) -> "CallForm":
        forward = getattr(model, "forward", lambda: None)  # A program's arguments have no names.
        parameters = inspect.signature(forward).parameters.values()
        form = cls(
            [each.name for each in parameters if each.kind in _POSITIONAL],
            {each.name: each.default for each in parameters if type(each.default) in _CONSTANTS},
            [],
        )
        paths = list(form._by_path(example.args, example.kwargs))
        return form._replace(paths=paths, takes_keyword_dict=example.had_keyword_dict)

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if self.takes_keyword_dict and not kwargs and self._ends_in_keywords(args):
            args, kwargs = args[:-1], args[-1]
        defaults = {(name,): value for name, value in self.defaults.items()}
        given = self._by_path(args, kwargs)
        if missing := [x for x in self.paths if x not in given and x not in defaults]:
            raise Error(f"the model was compiled with {_spelled(missing)}, which the call lacks")
        leaves = [given.pop(path) if path in given else defaults[path] for path in self.paths]
        if extra := [
            path
            for path, leaf in given.items()
            if path not in defaults or describe([leaf]) != describe([defaults[path]])
        ]:
            raise Error(f"the model was compiled without {_spelled(extra)}, which the call has")
        return leaves

    def of_tensors(self, args: Sequence[Any]) -> "CallForm":
        """Returns the form without the leaves of the example `args` that are not tensors."""
        leaves = self._by_path(args, {})
        return self._replace(paths=[x for x in self.paths if torch.is_tensor(leaves[x])])

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
        """Returns the tensors at the form's paths, or None if the call has them elsewhere."""
        given = {k: x for k, x in self._by_path(args, kwargs).items() if torch.is_tensor(x)}
        return [given[path] for path in self.paths] if given.keys() == set(self.paths) else None

    def _ends_in_keywords(self, args: Sequence[Any]) -> bool:
        """A last dict is an ordinary argument if the example had its leaves in that position."""
        if not (args and isinstance(args[-1], dict)):
            return False
        own = self._by_path(args, {}).keys() - self._by_path(args[:-1], {}).keys()
        return not own or not own <= set(self.paths)

    def _by_path(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Path, Any]:
        names = [*self.names, *range(len(self.names), len(args))]
        given = dict(zip(names, args, strict=False))
        if twice := given.keys() & kwargs.keys():
            raise Error(f"the call gives {twice.pop()} both by position and by name")
        return dict(_walk({**given, **kwargs}, ()))


def _walk(tree: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, torch.Tensor) or pytree.tree_is_leaf(tree):
        yield path, tree
    else:
        for key, child in children(tree):
            yield from _walk(child, (*path, key))


def children(tree: Any) -> list[tuple[Any, Any]]:
    """Returns the keys or indices of a container, each with its item."""
    if isinstance(tree, dict):
        return list(tree.items())
    if isinstance(tree, list | tuple):
        return list(enumerate(tree))
    return list(enumerate(pytree.tree_leaves(tree, is_leaf=lambda each: each is not tree)))


def _spelled(paths: Sequence[Path]) -> str:
    return ", ".join(
        (first if isinstance(first, str) else f"args[{first}]") + "".join(f"[{x!r}]" for x in keys)
        for first, *keys in paths
    )

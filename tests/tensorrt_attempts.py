"""Gives models to the real parser and builder, with none of opgraft's preparation.

Both crash on some of them, so they run in a child process.
"""

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from opgraft import Error
from opgraft.base.child_process import run_in_child
from opgraft.graph.model_inputs import random_inputs
from opgraft.runtimes.trt.engine import Engine
from opgraft.runtimes.trt.package import create_builder, load_package


def attempt_all(package, jobs, folder):
    """`jobs` maps names to a model and its last step: "parse", "build" or "compare".

    Returns for each name the step that failed, or None, and TensorRT's message.
    """
    pending, results = [], []
    for index, (proto, last_step) in enumerate(jobs.values()):
        onnx.save(proto, path := str(folder / f"{index}.onnx"))
        pending.append((path, last_step))
    while rest := pending[len(results) :]:
        run = run_in_child(attempt_each, package.module, rest, timeout=240)
        assert run.items or "crashed" in run.death, run.death
        results += [*run.items, *([["crash", run.death]] if run.death else [])]
    return dict(zip(jobs, results, strict=True))


def attempt_each(module, jobs):
    package = load_package(module)
    builder = create_builder(package)
    for path, last_step in jobs:
        package.take_errors()
        step, message = attempt(package, builder, path, last_step)
        yield step, " ".join(message.split())[:200]


def attempt(package, builder, path, last_step):
    network = package.api.create_network(builder)
    parser = package.trt.OnnxParser(network, package.logger)
    proto = onnx.load(path)
    if not parser.parse(proto.SerializeToString()):
        return "parse", " ".join(parser.get_error(i).desc() for i in range(parser.num_errors))
    if last_step == "parse":
        return None, ""
    if (plan := build(package, builder, network)) is None:
        return "build", package.take_errors()
    if last_step == "build":
        return None, ""
    feeds = random_inputs(ir.from_proto(proto), {})
    [expected] = ReferenceEvaluator(proto).run(None, feeds)
    [actual] = Engine(bytes(plan), trusted=True).run_arrays(feeds)
    is_equal = actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-4)
    return None if is_equal else "compare", ""


def build(package, builder, network):
    config = builder.create_builder_config()
    package.api.configure(config, network, [])
    if package.api.has_optimization_levels:
        config.builder_optimization_level = 0
    profile = builder.create_optimization_profile()
    for x in map(network.get_input, range(network.num_inputs)):
        shape = tuple(x.shape)
        if x.is_shape_tensor:
            profile.set_shape_input(x.name, *[[1] * int(np.prod(shape))] * 3)
        elif -1 in shape:
            profile.set_shape(x.name, *[[5 if n < 0 else n for n in shape]] * 3)
    config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config)


def run_all(package, jobs, folder):
    """`jobs` maps names to a model and its inputs. Returns the outputs, or else a message."""
    paths, messages = [str(folder / f"{index}.onnx") for index in range(len(jobs))], []
    for path, (model, inputs) in zip(paths, jobs.values(), strict=True):
        ir.save(model, path)
        np.savez(
            f"{path}.in", **{x.name: y for x, y in zip(model.graph.inputs, inputs, strict=True)}
        )
    while rest := paths[len(messages) :]:
        run = run_in_child(run_each, package.module, rest, timeout=240)
        messages += [*run.items, *filter(None, [run.death])]
    return {
        name: message or list(np.load(f"{path}.out.npz").values())
        for name, path, message in zip(jobs, paths, messages, strict=True)
    }


def run_each(module, paths):
    package = load_package(module)
    builder = create_builder(package)
    for path in paths:
        network = package.api.create_network(builder)
        parser = package.trt.OnnxParser(network, package.logger)
        if parser.parse_from_file(path) and (plan := build(package, builder, network)):
            engine = Engine(bytes(plan), trusted=True)
            try:
                arrays = engine.run_arrays(dict(np.load(f"{path}.in.npz")))
            except Error as error:
                yield str(error)
                continue
            by_name = dict(zip((port.name for port in engine.outputs), arrays, strict=True))
            np.savez(f"{path}.out", *(by_name[x.name] for x in onnx.load(path).graph.output))
            yield ""
        else:
            yield package.take_errors() or "it was refused"

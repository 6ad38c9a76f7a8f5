"""A user's op gets a standard form and mappings, by decorators or by a class of its own."""

import pytest
import torch
from support import (
    EXAMPLES,
    Lambda,
    node_model,
    op_types,
    plain_session,
    run_python,
    run_session,
    text_model,
)

import opgraft

POWERS = """g (float[5] x) => (float[5] y) {
    t = acme.Power<p = 0.5>(x)
    y = acme.Power<p = -1.0>(t) }"""


@pytest.fixture
def gamma(monkeypatch):
    """Without what other tests have attached, and they get that back."""
    op = opgraft.load(EXAMPLES / "gamma.cu").gamma
    for name in ("reference", "lowering"):
        monkeypatch.setattr(op, name, None)
    for name in ("attached_nodes", "attached_calls"):
        monkeypatch.setattr(op, name, {})
    return op


def test_a_lowering(cli, tmp_path, gamma):
    ports = ({"x": (1, [5])}, {"y": (1, [5])})
    path = node_model(tmp_path / "m.onnx", "gamma", "demo", *ports, exponent=0.5)
    assert "it has no body" in cli("lower", path, "-o", path)[2]

    @opgraft.lowering(gamma)
    def standard_form(graph, inputs, attributes):
        return graph.Pow(graph.Relu(inputs[0]), attributes["exponent"])

    status, _, error = cli("lower", path, "-o", path)
    assert status == 0, error
    assert set(op_types(path)) - {"Constant"} == {"Relu", "Pow"}
    x = torch.linspace(-1, 3, 5)
    torch.testing.assert_close(run_session(plain_session(path), x), gamma(x, exponent=0.5))


def test_a_node_is_replaced_unless_the_mapping_declines(cli, tmp_path, gamma):
    @opgraft.replaces_node(gamma, "Power", "acme")
    def power(node, graph):
        if (exponent := node.attributes["p"].value) < 0:
            raise opgraft.Inexact("its exponent is negative")
        return graph.call(gamma, node.inputs, exponent=exponent)

    path = text_model(tmp_path / "m.onnx", POWERS, domains=["acme"])
    first, second = cli("graft", path, "-o", path)[1]["nodes"]
    assert (first["grafted"], second["grafted"]) == (True, False)
    assert "its exponent is negative" in second["why"]
    assert op_types(path) == ["gamma", "Power"]

    text_model(path, POWERS.replace("-1.0", "4.0"), domains=["acme"])
    cli("graft", path, "-o", path)
    x = torch.rand(5)
    torch.testing.assert_close(run_session(opgraft.session(path), x), x**2)


def test_a_mapping_that_returns_nothing_is_reported(cli, tmp_path, gamma):
    opgraft.replaces_node(gamma, "Power", "acme")(lambda node, graph: None)
    path = text_model(tmp_path / "m.onnx", POWERS, domains=["acme"])
    assert "its mapping must return 1 outputs" in str(cli("graft", path, "-o", path))
    assert op_types(path) == ["Power", "Power"]


def test_a_call_is_replaced_unless_the_mapping_declines(tmp_path, gamma):
    @opgraft.replaces_call(gamma, torch.pow)
    def power(x, exponent):
        if exponent < 0:
            raise opgraft.Inexact("its exponent is negative")
        return lambda: gamma(x, exponent=exponent)

    model, x = Lambda(lambda x: torch.pow(torch.pow(x, 0.5), -3.0)), torch.rand(5) + 1
    grafted = opgraft.graft(model, x)
    assert [each.grafted for each in grafted.graft_report] == [True, False]
    assert grafted.graft_report[1].why == "its exponent is negative"
    torch.testing.assert_close(grafted(x), model(x))
    torch.onnx.export(grafted, (x,), path := tmp_path / "m.onnx", dynamo=False)
    assert [each for each in op_types(path) if each != "Constant"] == ["gamma", "Pow"]


def test_the_decorators_take_only_an_op():
    for name, more in {"lowering": [], "replaces_node": ["A"], "replaces_call": [abs]}.items():
        with pytest.raises(opgraft.Error, match=f"{name} takes an op"):
            getattr(opgraft, name)("demo::gamma", *more)


def test_a_subclass_with_node_mappings(tmp_path):
    """In a new process, since a name gets its class before a library defines it."""
    code = """
        import sys, opgraft
        from opgraft.base.mappings import FOREIGN, NodeMapping, NodeMatch
        from opgraft.base.op import OpName, declare
        from opgraft.cli import main

        class Gamma(opgraft.Op):
            def node_mappings(self):
                def convert(node, graph, inference):
                    exponent = node.attributes["p"].value
                    return NodeMatch(graph.call(self, node.inputs, exponent=exponent), FOREIGN)

                return [NodeMapping(["acme"], "Power", convert)]

        op = declare(Gamma, OpName("demo", "gamma"))
        assert opgraft.load(sys.argv[1]).gamma is op
        sys.exit(main(["graft", sys.argv[2], "-o", sys.argv[2]]))
    """
    path = text_model(tmp_path / "m.onnx", POWERS, domains=["acme"])
    run_python(code, EXAMPLES / "gamma.cu", path)
    assert op_types(path) == ["gamma", "gamma"]
    opgraft.load(EXAMPLES / "gamma.cu")
    x = torch.rand(5) + 1
    torch.testing.assert_close(run_session(opgraft.session(path), x), x**-0.5)

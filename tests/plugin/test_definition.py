"""What a Plugin accepts and refuses before anything is compiled."""

import pytest
import torch

import opgraft
from opgraft.plugin import Plugin
from opgraft.plugin.field import Field
from opgraft.plugin.form import Form, form_of
from opgraft.plugin.proto import parse_proto

X = torch.zeros(2)
CLEAN = 'repeated int64 size = 100;\nstring mode = 101 [default = "é;\\n"];\n'


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace(" = ", "=").replace(";\n", ";"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace("100;", "100 [packed = true];;").replace('"', "'"),
        CLEAN.replace("é", "\\303\\251"),
        f"// message A {{ int32 a = 1; }}\n{CLEAN}/* map<int32,\nint32> */",
        f"// a comment\r{CLEAN}",
    ],
)
def test_every_spelling_of_a_proto_reads_alike(text):
    assert parse_proto(text) == [
        Field("size", "int64", 100, "repeated"),
        Field("mode", "string", 101, default="é;\n"),
    ]


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        ("message Inner { int32 a = 1; }", "line 1: expected a scalar type.* got 'message'"),
        ("int32 a = 1;\nenum Mode { A = 0; }", "line 2: expected a scalar type.* got 'enum'"),
        ("map<string, int32> counts = 1;", "got 'map'"),
        ("oneof choice { int32 a = 1; }", "got 'oneof'"),
        ("repeated google.protobuf.Any items = 1;", "got 'google.protobuf.Any'"),
        ("int32 a = 1", "expected ';', got the end"),
        ("int32 a = 0;", "expected a field's number, got '0'"),
        ("int32 a = 1; float b = 1;", "b clashes with a"),
        ("repeated int32 a = 1; int32 a_size = 2;", "a_size clashes with a"),
        ("int32 a = 1 [default = 1.5];", "the default of a must be int32, got 1.5"),
        ("int32 inputs = 1;", "cannot be given a field that is called inputs"),
        ("".join(f"bool f{n} = {n};" for n in range(1, 102)), "at most 100 fields"),
    ],
)
def test_other_protos_are_refused_by_name(proto, message):
    with pytest.raises(opgraft.Error, match=f"p: proto, .*{message}"):
        Plugin("p", "{}", proto=proto)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"colour": 1}, r"the proto has the fields \(a, b, c\), got 'colour'"),
        ({}, "the field c is required"),
        ({"c": "", "a": 2**31}, "the field a must be int32, got 2147483648"),
        ({"c": "", "a": 1.5}, "the field a must be int32, got 1.5"),
        ({"c": "", "b": 3}, "the field b must be a list of uint32, got 3"),
        ({"c": "", "b": [-1]}, "the field b must be uint32, got -1"),
        ({"c": "a\0"}, "the field c must be text without NUL"),
    ],
)
def test_wrong_field_values(fields, message):
    plugin = Plugin("p", "{}", proto="int32 a = 1; repeated uint32 b = 2; required string c = 3;")
    with pytest.raises(opgraft.Error, match=f"torch2trt::p: {message}"):
        plugin.bind([X], [X], **fields)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": 'a"); abort(); //'}, "name must be an identifier"),
        ({"namespace": "../up"}, "namespace must be an identifier"),
        ({"forward": ""}, "forward must hold code"),
        ({"setup": 3}, "setup must be a string"),
        ({"extra_libraries": "m"}, "extra_libraries must be a list"),
        ({"dtypes": [torch.complex64]}, "dtypes must be among"),
        ({"cflags": "-DNAME='open"}, "cflags must be words as a shell reads them"),
    ],
)
def test_wrong_definitions(options, message):
    with pytest.raises(opgraft.Error, match=message):
        Plugin(**{"name": "p", "forward": "{}", **options})


def test_wrong_tensors():
    plugin = Plugin("p", "{}")
    with pytest.raises(opgraft.Error, match="inputs must be a list of tensors"):
        plugin.bind(X, [X])
    with pytest.raises(opgraft.Error, match=r"must be torch.float32 or torch.float16, got .*int64"):
        plugin.bind([X.long()], [X])


def test_a_form_survives_its_name():
    assert form_of([X, X], [X], [torch.float32]) == Form() == Form.from_suffix("")
    mixed = form_of([X, X.long()], [X, X.half()], [torch.float32])
    assert mixed.suffix == "_t_i64_to_t_f16"
    assert Form.from_suffix(mixed.suffix) == mixed
    assert Form.from_suffix("_other") is None

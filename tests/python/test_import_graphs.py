"""The structure of files: names, constants, functions, half precision and external data, good and bad."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from import_support import MICROSOFT, assert_same, check_import, one_node, written_back
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx.helper import make_node
from support import make_graph, make_model, normal, run_ort, run_ours, save

import bitwright

F32 = np.float32
X = normal(2, 3)
FEED = {"x": X}


def model_of(*nodes, weights=None, **options):
    return make_model(nodes, FEED, {"y": X}, weights, **options)


def refused(model, message):
    with pytest.raises(bitwright.Error, match=message):
        run_ours(model, FEED)


def test_nodes_may_come_in_any_order():
    model = model_of(make_node("Neg", ["a"], ["y"]), make_node("Relu", ["x"], ["a"]))
    check_import(model, FEED, [-np.maximum(X, 0)])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            [("Add", ["x", "a"], ["y"], "one"), ("Neg", ["y"], ["a"], "two")],
            r'"one" \(Add\) is part of a cycle',
        ),
        ([("Add", ["x", "y"], ["y"], "one")], r'"one" \(Add\) is part of a cycle'),
        ([("Add", ["x", "ghost"], ["y"], "one")], r'"one" \(Add\): it reads "ghost"'),
        (
            [("Neg", ["x"], ["y"], "one"), ("Abs", ["x"], ["y"], "two")],
            r'"two" \(Abs\): "y" is defined twice',
        ),
        ([("Neg", ["x"], ["x"], "one")], r'"one" \(Neg\): "x" is defined twice'),
        ([("Neg", ["x"], ["z"], "one")], 'defines the output "y"'),
    ],
)
def test_a_broken_graph_names_its_fault(nodes, message):
    refused(model_of(*(make_node(*node) for node in nodes)), message)


def test_an_index_out_of_range_names_the_node():
    with pytest.raises(bitwright.Error, match=r'"subject" \(Gather\).*7'):
        run_ours(*one_node("Gather", [X, np.array([1, 7])], [(F32, 2)]))


@pytest.mark.parametrize(
    ("attribute", "value"),
    [
        ({"value": numpy_helper.from_array(X)}, X),
        ({"value_float": 1.5}, F32(1.5)),
        ({"value_floats": [1.0, 2.0, 3.0]}, F32([1, 2, 3])),
        ({"value_int": 7}, np.int64(7)),
        ({"value_ints": [1, 2, 3]}, np.int64([1, 2, 3])),
    ],
)
def test_constant_nodes(attribute, value):
    value = np.asarray(value)
    check_import(make_model([make_node("Constant", [], ["y"], **attribute)], {}, {"y": value}), {}, [value])


def test_everything_unsupported_is_listed_at_once(cli, tmp_path):
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(F32([1])), numpy_helper.from_array(np.int64([0])), [3]
    )
    model = model_of(
        make_node("Constant", [], ["a"], "sparse", sparse_value=sparse),
        make_node("Mystery", ["x", "a"], ["b"], "unknown", domain="org.example"),
        make_node("FastGelu", ["b"], ["c"], "fused", domain=MICROSOFT, flavour=2),
        make_node("MultiHeadAttention", [], ["d"], "bare", domain=MICROSOFT, num_heads=1),
        make_node("Add", ["c", "d"], ["y"], "plain", flavour=3),
        domains=[MICROSOFT, "org.example"],
    )
    listed = json.loads(cli("inspect", save(model, tmp_path / "m.onnx"), "--json").stdout)["unsupported"]
    assert sorted(listed) == [
        'node "bare" (MultiHeadAttention): input 0 is missing',
        'node "fused" (FastGelu): attribute "flavour" is not supported',
        'node "plain" (Add): attribute "flavour" is not supported',
        'node "sparse" (Constant): attribute "sparse_value" is not supported',
        'node "unknown" (Mystery): operator org.example.Mystery is not supported',
    ]
    with pytest.raises(bitwright.Error) as raised:
        run_ours(model, FEED)
    assert all(message in str(raised.value) for message in listed)


def test_a_newer_format_of_ours_is_refused():
    model = model_of(make_node("Neg", ["x"], ["y"]))
    helper.set_model_props(model, {"bitwright.format_version": "2"})
    refused(model, r"bitwright\.format_version is 2")


def test_a_newer_format_is_refused_even_without_its_metadata():
    model = model_of(make_node("Neg", ["x"], ["y"]))
    model.opset_import.append(helper.make_opsetid("bitwright", 2))
    refused(model, 'opset for the domain "bitwright" is 2')


def test_stack_traces_go_and_other_metadata_stays():
    node = make_node("Neg", ["x"], ["y"], "block/neg")
    helper.set_metadata_props(node, {"owner": "block", "pkg.torch.onnx.stack_trace": "File ..."})
    (written,) = written_back(model_of(node)).graph.node
    assert (written.name, [entry.key for entry in written.metadata_props]) == ("block/neg", ["owner"])


def function(name, nodes, inputs=("x",), opset=21, **options):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, ["y"], nodes, opsets, **options)


def call(op, inputs, output, **options):
    return make_node(op, inputs, [output], domain="local", **options)


def referring(node, key, to, kind=AttributeProto.FLOAT):
    node.attribute.append(AttributeProto(name=key, ref_attr_name=to, type=kind))
    return node


def with_functions(nodes, *functions):
    model = model_of(*nodes, domains=["local"], functions=functions)
    model.ir_version = 10
    return model


def leaky(x, slope):
    return np.where(x > 0, x, F32(slope) * x)


def test_function_attributes_come_from_the_call_the_default_or_the_operator():
    inner = function(
        "Inner", [referring(make_node("LeakyRelu", ["x"], ["y"]), "alpha", "slope")], attributes=["slope"]
    )
    outer = function(
        "Outer",
        [referring(call("Inner", ["x"], "a"), "slope", "leak"), make_node("Neg", ["a"], ["y"])],
        attribute_protos=[helper.make_attribute("leak", 0.5)],
    )
    nodes = [call("Outer", ["x"], "a", leak=0.25), call("Outer", ["a"], "b"), call("Inner", ["b"], "y")]
    written = check_import(
        with_functions(nodes, inner, outer), FEED, [leaky(-leaky(-leaky(X, 0.25), 0.5), 0.01)]
    )
    assert not written.functions
    assert [entry.domain for entry in written.opset_import] == [""]


def test_overloads_omitted_inputs_and_a_functions_own_opset():
    old = function("F", [make_node("Clip", ["x"], ["y"], min=-0.25)], opset=7, overload="old")
    new = function(
        "F", [make_node("Clip", ["x", "low", "high"], ["y"])], ["x", "low", "high"], overload="new"
    )
    nodes = [
        make_node("Constant", [], ["top"], value_float=0.25),
        call("F", ["x"], "a", overload="old"),
        call("F", ["a", "", "top"], "b", overload="new"),
        call("F", ["b"], "y", overload="new"),
    ]
    check_import(with_functions(nodes, old, new), FEED, [np.clip(X, F32(-0.25), F32(0.25))])


def test_a_function_with_a_subgraph_is_called_twice():
    def branch(node):
        return make_graph([node], {}, {"t": X})

    body = [
        make_node("ReduceMax", ["x"], ["top"], keepdims=0),
        make_node("Constant", [], ["zero"], value_float=0.0),
        make_node("Greater", ["top", "zero"], ["positive"]),
        make_node(
            "If",
            ["positive"],
            ["y"],
            then_branch=branch(make_node("Sub", ["x", "top"], ["t"])),
            else_branch=branch(referring(make_node("LeakyRelu", ["x"], ["t"]), "alpha", "slope")),
        ),
    ]
    nodes = [call("F", ["x"], "top", slope=2.0), call("F", ["top"], "y", slope=3.0)]
    check_import(with_functions(nodes, function("F", body, attributes=["slope"])), FEED, [3 * (X - X.max())])


def test_bad_calls_name_the_node():
    ping, pong = function("Ping", [call("Pong", ["x"], "y")]), function("Pong", [call("Ping", ["x"], "y")])
    refused(with_functions([call("Ping", ["x"], "y", name="start")], ping, pong), '"start".*calls itself')
    plain = function("F", [make_node("Neg", ["x"], ["y"])])
    refused(with_functions([call("F", ["x", "x"], "y", name="start")], plain), '"start".*2 inputs')
    refused(
        with_functions([call("F", ["x"], "y", name="start", size=1)], plain), '"start".*no attribute "size"'
    )
    leaking = function("F", [make_node("Neg", ["x"], ["y"])], ["other"])
    refused(with_functions([call("F", ["x"], "y", name="start")], leaking), '"start".*it reads "x"')


HALVES = [np.float16, ml_dtypes.bfloat16]


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@pytest.mark.parametrize("half", HALVES)
def test_half_precision_is_computed_in_float32(half):
    # In half precision the sum would lose x altogether.
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node(
            "ConstantOfShape", ["shape"], ["big"], value=numpy_helper.from_array(np.array([4096], half))
        ),
        make_node("Add", ["x", "big"], ["sum"]),
        make_node("Sub", ["sum", "offset"], ["y"]),
        make_node("Neg", ["y"], ["z"]),
    ]
    x = np.array([0.25, 0.5, -0.75], half)
    model = make_model(nodes, {"x": x}, {"y": x, "z": x, "sum": x}, {"offset": np.array(4096, half)})
    y, z, total = run_ours(model, {"x": x})
    assert_same([x, -x, np.full(3, 4096, half)], [y, z, total], 0)


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("like", [False, True])
def test_an_explicit_cast_still_rounds(half, like):
    narrow = (
        make_node("CastLike", ["x", "w"], ["h"])
        if like
        else make_node("Cast", ["x"], ["h"], to=code_of(half))
    )
    nodes = [
        narrow,
        make_node("Mul", ["h", "w"], ["p"]),
        make_node("Cast", ["p"], ["y"], to=TensorProto.FLOAT),
    ]
    check_import(
        model_of(*nodes, weights={"w": np.array(2, half)}), FEED, [2 * X.astype(half).astype(F32)], 0
    )


def test_half_precision_inside_a_loop():
    x, weight = normal(2, 3).astype(np.float16), normal(3, 3, seed=1).astype(np.float16)
    flag = (bool, [])
    body = make_graph(
        [
            make_node("MatMul", ["state", "w"], ["p"]),
            make_node("Add", ["p", "x"], ["next"]),
            make_node("Identity", ["go"], ["on"]),
        ],
        {"i": (np.int64, []), "go": flag, "state": x},
        {"on": flag, "next": x},
    )
    loop = make_node("Loop", ["count", "", "x"], ["y"], body=body)
    model = make_model([loop], {"x": x}, {"y": x}, {"w": weight, "count": np.int64(2)})
    expected = (F32(x) @ F32(weight) + x) @ F32(weight) + x
    check_import(model, {"x": x}, [expected.astype(np.float16)], 1e-3)


@pytest.mark.parametrize("half", HALVES)
def test_half_precision_weights_keep_their_size(half):
    weight = normal(3, 4096).astype(half)
    nodes = [
        make_node("Cast", ["x"], ["h"], to=code_of(half)),
        make_node("MatMul", ["h", "w"], ["p"]),
        make_node("Cast", ["p"], ["y"], to=TensorProto.FLOAT),
    ]
    model = make_model(nodes, FEED, {"y": (F32, [2, 4096])}, {"w": weight})
    written = check_import(model, FEED, [F32(X.astype(half)) @ F32(weight)])
    assert written.ByteSize() < 1.1 * model.ByteSize()


WEIGHT = normal(2, 3, seed=1)


def weighted(edit):
    model = model_of(make_node("Add", ["x", "w"], ["y"], "reader"), weights={"w": WEIGHT})
    edit(model.graph.initializer[0])
    return model


def external(folder, **keys):
    def edit(tensor):
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in keys.items():
            tensor.external_data.add(key=key, value=str(value))

    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(weighted(edit).SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensor: setattr(tensor, "raw_data", tensor.raw_data[:-1]),
        lambda tensor: setattr(tensor, "raw_data", tensor.raw_data * 2),
        lambda tensor: tensor.ClearField("raw_data"),
        lambda tensor: (tensor.ClearField("raw_data"), tensor.float_data.extend([1, 2])),
        lambda tensor: tensor.dims.append(-1),
        lambda tensor: tensor.dims.extend([2**40, 2**40]),
        lambda tensor: setattr(tensor, "data_type", 99),
    ],
)
def test_a_weight_whose_bytes_do_not_fit_names_its_reader(edit):
    refused(weighted(edit), r'"reader" \(Add\): tensor "w"')


@pytest.mark.parametrize(("location", "offset"), [("w.bin", 0), ("w.bin", 3), ("sub/w.bin", 4096)])
def test_external_data_is_read(tmp_path, location, offset):
    (tmp_path / "sub").mkdir()
    (tmp_path / location).write_bytes(bytes(offset) + WEIGHT.tobytes() + b"more")
    assert_same([X + WEIGHT], run_ours(external(tmp_path, location=location, offset=offset), FEED), 0)


def test_external_data_as_onnx_saves_it(tmp_path):
    model = model_of(
        make_node("Constant", [], ["c"], value=numpy_helper.from_array(X)),
        make_node("Sum", ["x", "c", "w"], ["y"]),
        weights={"w": WEIGHT},
    )
    expected = run_ort(model, FEED)
    options = {"all_tensors_to_one_file": False, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **options)
    assert_same(expected, run_ours(tmp_path / "m.onnx", FEED))


def test_external_data_in_a_hub_cache_is_a_link_beside_the_models_own(tmp_path):
    stored = external(tmp_path / "blobs", location="w.bin")
    (tmp_path / "blobs" / "1f2e").write_bytes(WEIGHT.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "m.onnx").symlink_to(stored)
    (tmp_path / "snapshot" / "w.bin").symlink_to("../blobs/1f2e")
    assert_same([X + WEIGHT], run_ours(tmp_path / "snapshot" / "m.onnx", FEED), 0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"location": "absent.bin"}, r"absent\.bin.*No such file"),
        ({}, "no location"),
        ({"location": "w.bin", "offset": 4}, "too short"),
        ({"location": "w.bin", "offset": 2**64 - 1}, "too short"),
        ({"location": "w.bin", "offset": -4}, "not an offset"),
        ({"location": "w.bin", "length": 20}, "takes 24 bytes"),
        ({"location": "empty.bin"}, "too short"),
        ({"location": "pointer.bin"}, "LFS"),
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "{outside}"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
    ],
)
def test_bad_external_data_names_its_reader(tmp_path, keys, message):
    folder, outside = tmp_path / "model", tmp_path / "outside.bin"
    path = external(folder, **{key: str(value).format(outside=outside) for key, value in keys.items()})
    outside.write_bytes(WEIGHT.tobytes())
    (folder / "w.bin").write_bytes(WEIGHT.tobytes())
    (folder / "empty.bin").touch()
    (folder / "pointer.bin").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 24\n")
    (folder / "link.bin").symlink_to(outside)
    refused(path, rf'm\.onnx: node "reader" \(Add\): tensor "w".*{message}')

#include <algorithm>

#include "base/dtype.h"
#include "base/input_limits.h"
#include "io/onnx.h"
#include "io/onnx_message.h"
#include "io/onnx_tensor.h"

namespace bitwright {
namespace onnx {
namespace {

std::string read_domain(Message& fields) {
  const std::string domain = fields.string();
  return domain == "ai.onnx" ? "" : domain;
}

std::pair<std::string, Index> read_opset(Message fields) {
  std::pair<std::string, Index> result;
  while (fields.next()) {
    if (fields.is(opset::domain)) result.first = read_domain(fields);
    if (fields.is(opset::version)) result.second = fields.integer();
  }
  return result;
}

Dimension read_dimension(Message fields) {
  Dimension dimension;
  while (fields.next()) {
    if (fields.is(type::dim_param)) dimension.name = fields.string();
    if (fields.is(type::dim_value)) dimension.size = fields.integer();
  }
  if (dimension.size < 0) dimension.size.reset();  // some exporters write -1 for a free axis
  return dimension;
}

void read_tensor_type(Message fields, ValueInfo& info) {
  while (fields.next()) {
    if (fields.is(type::elem_type)) info.dtype = dtype_from_code(fields.integer());
    if (!fields.is(type::shape)) continue;
    info.shape.emplace();
    for (Message shape = fields.message(); shape.next();) {
      if (shape.is(type::dim)) info.shape->push_back(read_dimension(shape.message()));
      require_rank_within_limit(info.shape->size());
    }
    Shape sizes;
    for (const Dimension& axis : *info.shape) sizes.push_back(axis.size.value_or(1));
    require_possible_shape(sizes);
  }
}

// A sequence, map or optional is left with an undefined element type.
ValueInfo read_value_info(Message fields) {
  ValueInfo info;
  while (fields.next()) {
    if (fields.is(value_info::name)) info.name = fields.string();
    if (!fields.is(value_info::type)) continue;
    for (Message kinds = fields.message(); kinds.next();) {
      if (!kinds.is(type::tensor_type)) continue;
      with_context(text("value \"{}\"", info.name), [&] { read_tensor_type(kinds.message(), info); });
    }
  }
  return info;
}

// An AttributeProto has a field for each kind of value, and `type` says which one counts.
struct AttributeFields {
  std::string name;
  std::string reference;
  int type = 0;
  float real = 0;
  Index integer = 0;
  std::string_view bytes;  // of a string, tensor or graph
  std::vector<float> reals;
  Shape integers;
  std::vector<std::string> strings;
};

AttributeFields read_attribute_fields(Message fields) {
  AttributeFields result;
  while (fields.next()) {
    if (fields.is(attribute::name)) result.name = fields.string();
    if (fields.is(attribute::ref_attr_name)) result.reference = fields.string();
    if (fields.is(attribute::type)) result.type = static_cast<int>(fields.integer());
    if (fields.is(attribute::f)) result.real = fields.real();
    if (fields.is(attribute::i)) result.integer = fields.integer();
    if (fields.is(attribute::s) || fields.is(attribute::t) || fields.is(attribute::g)) {
      result.bytes = fields.bytes();
    }
    if (fields.is(attribute::floats)) fields.append(result.reals);
    if (fields.is(attribute::ints)) fields.append(result.integers);
    if (fields.is(attribute::strings)) result.strings.push_back(fields.string());
  }
  return result;
}

class ModelReader {
 public:
  explicit ModelReader(const std::filesystem::path& path) : tensors_(path) {}

  Model read() {
    if (tensors_.file_contents().empty()) fail("the file is empty");
    refuse_lfs_pointer(tensors_.file_contents());
    Model result;
    bool has_graph = false;
    for (Message fields(tensors_.file_contents()); fields.next();) {
      has_graph |= fields.is(model::graph);
      if (fields.is(model::graph)) result.graph = read_graph(fields.message(), 0);
      if (fields.is(model::ir_version)) result.ir_version = fields.integer();
      if (fields.is(model::producer_name)) result.producer = fields.string();
      if (fields.is(model::doc_string)) result.description = fields.string();
      if (fields.is(model::opset_import)) result.opsets.insert(read_opset(fields.message()));
      if (fields.is(model::metadata_props)) result.metadata.insert(fields.key_and_value());
      if (fields.is(model::functions)) result.functions.push_back(read_function(fields.message()));
    }
    if (!has_graph) fail("the file is truncated or is not an ONNX model: it has no graph");
    if (result.opsets.empty()) fail("the file is truncated or is not an ONNX model: it names no opset");
    result.file_bytes = tensors_.bytes_mapped();
    return result;
  }

  const TensorReader& tensors() const { return tensors_; }

 private:
  Attribute attribute_value(AttributeFields fields, int depth) {
    if (!fields.reference.empty()) return AttributeReference{fields.reference, fields.type};
    switch (fields.type) {
      case attribute_type::f:
        return fields.real;
      case attribute_type::i:
        return fields.integer;
      case attribute_type::s:
        return std::string(fields.bytes);
      case attribute_type::t:
        return tensors_.read(fields.bytes).value;
      case attribute_type::g:
        return std::make_shared<const Graph>(read_graph(Message(fields.bytes), depth + 1));
      case attribute_type::floats:
        return std::move(fields.reals);
      case attribute_type::ints:
        return std::move(fields.integers);
      case attribute_type::strings:
        return std::move(fields.strings);
      case attribute_type::sparse_tensor:
        return UnsupportedAttribute{"a sparse tensor"};
      default:
        return UnsupportedAttribute{text("of ONNX's attribute type {}", fields.type)};
    }
  }

  std::pair<std::string, Attribute> read_attribute(Message message, int depth) {
    AttributeFields fields = read_attribute_fields(message);
    std::string name = fields.name;
    return {std::move(name), attribute_value(std::move(fields), depth)};
  }

  Node read_node(Message fields, int depth) {
    require_within_limit(++nodes_, kMostNodes, "the number of nodes");
    Node result;
    std::vector<Message> attributes;
    while (fields.next()) {
      if (fields.is(node::input)) result.inputs.push_back(fields.string());
      if (fields.is(node::output)) result.outputs.push_back(fields.string());
      if (fields.is(node::name)) result.name = fields.string();
      if (fields.is(node::op_type)) result.op = fields.string();
      if (fields.is(node::domain)) result.domain = read_domain(fields);
      if (fields.is(node::overload)) result.overload = fields.string();
      if (fields.is(node::metadata_props)) result.metadata.insert(fields.key_and_value());
      if (fields.is(node::attribute)) attributes.push_back(fields.message());
    }
    with_context(describe(result), [&] {
      for (const Message& attribute : attributes) result.attributes.insert(read_attribute(attribute, depth));
    });
    return result;
  }

  // A fault in a weight is reported under the first node that reads it.
  void read_initializer(std::string_view proto, Graph& graph) {
    try {
      NamedConstant constant = tensors_.read(proto);
      if (!graph.constants.emplace(constant.name, constant.value).second) {
        fail("tensor \"{}\" is defined twice", constant.name);
      }
    } catch (const Error& error) {
      std::string name;
      for (Message fields(proto); fields.next();) {
        if (fields.is(tensor::name)) name = fields.string();
      }
      for_each_node(graph, [&](const Node& node) {
        if (std::ranges::count(node.inputs, name) > 0) fail("{}: {}", describe(node), error.what());
      });
      throw;
    }
  }

  Graph read_graph(Message fields, int depth) {
    require_within_limit(depth, kMostGraphDepth, "the depth of nested subgraphs");
    Graph result;
    std::vector<std::string_view> initializers;
    while (fields.next()) {
      if (fields.is(graph::node)) result.nodes.push_back(read_node(fields.message(), depth));
      if (fields.is(graph::name)) result.name = fields.string();
      if (fields.is(graph::input)) result.inputs.push_back(read_value_info(fields.message()));
      if (fields.is(graph::output)) result.outputs.push_back(read_value_info(fields.message()));
      if (fields.is(graph::initializer)) tensors_.pass(initializers.emplace_back(fields.bytes()));
      if (fields.is(graph::sparse_initializer)) fail("sparse initializers are not supported");
    }
    for (const std::string_view proto : initializers) read_initializer(proto, result);
    // Older exporters list every weight among the inputs too.
    std::erase_if(result.inputs,
                  [&](const ValueInfo& input) { return result.constants.contains(input.name); });
    return result;
  }

  Function read_function(Message fields) {
    require_within_limit(++functions_, kMostNodes, "the number of functions");
    Function result;
    while (fields.next()) {
      if (fields.is(function::name)) result.name = fields.string();
      if (fields.is(function::domain)) result.domain = read_domain(fields);
      if (fields.is(function::overload)) result.overload = fields.string();
      if (fields.is(function::input)) result.body.inputs.push_back({fields.string()});
      if (fields.is(function::output)) result.body.outputs.push_back({fields.string()});
      if (fields.is(function::attribute)) result.attributes.emplace(fields.string(), std::nullopt);
      if (fields.is(function::attribute_proto)) result.attributes.insert(read_attribute(fields.message(), 0));
      if (fields.is(function::node)) result.body.nodes.push_back(read_node(fields.message(), 0));
      if (fields.is(function::opset_import)) result.opsets.insert(read_opset(fields.message()));
    }
    return result;
  }

  TensorReader tensors_;
  Index nodes_ = 0;
  Index functions_ = 0;
};

template <class Read>
auto translating_protobuf_errors(std::string_view expected, const Read& read) {
  try {
    return read();
  } catch (const protozero::end_of_buffer_exception&) {
    fail("the file is truncated or is not {}: a field runs past its end", expected);
  } catch (const protozero::exception&) {
    fail("the file is damaged or is not {}", expected);
  }
}

}  // namespace
}  // namespace onnx

Model read_onnx(const std::filesystem::path& path) {
  return onnx::translating_protobuf_errors("an ONNX model", [&] { return onnx::ModelReader(path).read(); });
}

std::vector<std::filesystem::path> external_data_files(const std::filesystem::path& path) {
  return onnx::translating_protobuf_errors("an ONNX model", [&] {
    onnx::ModelReader reader(path);
    reader.read();
    return reader.tensors().external_paths();
  });
}

std::pair<std::string, Tensor> read_onnx_tensor(const std::filesystem::path& path) {
  return onnx::translating_protobuf_errors("an ONNX tensor", [&] {
    onnx::TensorReader reader(path);
    const onnx::NamedConstant constant = reader.read(reader.file_contents());
    return std::pair(constant.name, constant.value.load());
  });
}

}  // namespace bitwright

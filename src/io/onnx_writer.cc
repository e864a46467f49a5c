#include "io/onnx_fields.h"

#include <limits>
#include <optional>
#include <protozero/pbf_writer.hpp>
#include <set>

#include "base/staging.h"
#include "graph/editor.h"
#include "io/onnx.h"
#include "io/staged_model.h"

namespace bitwright {
namespace onnx {
namespace {

constexpr std::size_t kLeastExternalBytes =
    1024;  // shapes and axes must stay where shape inference sees them
constexpr Index kExternalAlignment = 4096;

// One message, built in memory. Unlike protozero's nested writer, this keeps empty submessages: an empty
// shape is a scalar's, while an absent one has a free rank.
class Proto {
 public:
  Proto& integer(Field field, std::int64_t value) {
    protozero::pbf_writer(bytes_).add_int64(field, value);
    return *this;
  }
  Proto& real(Field field, float value) {
    protozero::pbf_writer(bytes_).add_float(field, value);
    return *this;
  }
  Proto& string(Field field, std::string_view value) { return begin(field, value.size()).append(value); }
  Proto& string_if_any(Field field, std::string_view value) {
    return value.empty() ? *this : string(field, value);
  }
  Proto& message(Field field, const Proto& value) { return string(field, value.bytes_); }

  /// Opens a field whose `length` bytes the caller supplies later.
  Proto& begin(Field field, std::uint64_t length) {
    constexpr std::uint32_t kLengthDelimited = 2;
    protozero::write_varint(std::back_inserter(bytes_), field << 3 | kLengthDelimited);
    protozero::write_varint(std::back_inserter(bytes_), length);
    return *this;
  }
  Proto& append(std::string_view bytes) {
    bytes_ += bytes;
    return *this;
  }

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

std::size_t bytes_of(const Constant& constant) { return byte_size(constant.dtype(), constant.size()); }

std::string_view characters(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.bytes()), tensor.byte_size()};
}

void add_entries(Proto& proto, Field field, const std::map<std::string, std::string>& entries) {
  for (const auto& [key, value] : entries) {
    proto.message(field, Proto().string(entry::key, key).string(entry::value, value));
  }
}

void add_opsets(Proto& proto, Field field, const std::map<std::string, Index>& opsets) {
  for (const auto& [domain, version] : opsets) {
    proto.message(field, Proto().string(opset::domain, domain).integer(opset::version, version));
  }
}

Proto tensor_header(const std::string& name, const Constant& constant) {
  Proto proto;
  for (const Index size : constant.shape()) proto.integer(tensor::dims, size);
  return proto.integer(tensor::data_type, static_cast<int>(constant.dtype()))
      .string_if_any(tensor::name, name);
}

Proto value_info_proto(const ValueInfo& info) {
  Proto proto = Proto().string(value_info::name, info.name);
  if (info.dtype == DType::undefined) return proto;
  Proto tensor_type = Proto().integer(type::elem_type, static_cast<int>(info.dtype));
  if (info.shape) {
    Proto shape;
    for (const Dimension& axis : *info.shape) {
      shape.message(type::dim, axis.size ? Proto().integer(type::dim_value, *axis.size)
                                         : Proto().string_if_any(type::dim_param, axis.name));
    }
    tensor_type.message(type::shape, shape);
  }
  return proto.message(value_info::type, Proto().message(type::tensor_type, tensor_type));
}

Proto graph_proto(const Graph& source);

// Each overload writes a value and returns its attribute type.
struct AttributeWriter {
  Proto& proto;

  int operator()(Index value) const { return proto.integer(attribute::i, value), attribute_type::i; }
  int operator()(float value) const { return proto.real(attribute::f, value), attribute_type::f; }
  int operator()(const std::string& value) const {
    return proto.string(attribute::s, value), attribute_type::s;
  }
  int operator()(const Shape& values) const {
    for (const Index value : values) proto.integer(attribute::ints, value);
    return attribute_type::ints;
  }
  int operator()(const std::vector<float>& values) const {
    for (const float value : values) proto.real(attribute::floats, value);
    return attribute_type::floats;
  }
  int operator()(const std::vector<std::string>& values) const {
    for (const std::string& value : values) proto.string(attribute::strings, value);
    return attribute_type::strings;
  }
  int operator()(const Constant& value) const {
    proto.message(attribute::t, tensor_header("", value).string(tensor::raw_data, characters(value.load())));
    return attribute_type::t;
  }
  int operator()(const Subgraph& value) const {
    proto.message(attribute::g, graph_proto(*value));
    return attribute_type::g;
  }
  int operator()(const AttributeReference& value) const {
    proto.string(attribute::ref_attr_name, value.name);
    return value.onnx_type;
  }
  int operator()(const Payload& /*value*/) const { fail("cannot write a lowered graph"); }
  int operator()(const UnsupportedAttribute& value) const {
    fail("cannot write an attribute {}", value.kind);
  }
};

Proto attribute_proto(const std::string& name, const Attribute& value) {
  Proto proto = Proto().string(attribute::name, name);
  const int type = std::visit(AttributeWriter{proto}, value);
  return proto.integer(attribute::type, type);
}

Proto node_proto(const Node& source, const std::string& name) {
  Proto proto;
  for (const std::string& input : source.inputs) proto.string(node::input, input);
  for (const std::string& output : source.outputs) proto.string(node::output, output);
  proto.string_if_any(node::name, name).string(node::op_type, source.op);
  for (const auto& [key, value] : source.attributes)
    proto.message(node::attribute, attribute_proto(key, value));
  proto.string_if_any(node::domain, source.domain).string_if_any(node::overload, source.overload);
  add_entries(proto, node::metadata_props, source.metadata);
  return proto;
}

// ONNX Runtime refuses two nodes of one name in a graph.
void add_nodes(Proto& proto, Field field, const std::vector<Node>& nodes) {
  std::map<std::string, int> repeats;
  for (const Node& node : nodes) {
    std::string name = node.name;
    while (!name.empty() && !repeats.emplace(name, 0).second)
      name = text("{}_{}", node.name, ++repeats[node.name]);
    proto.message(field, node_proto(node, name));
  }
}

// Without initializers: names are unique, so those of every subgraph are written once, in the main graph.
Proto graph_proto(const Graph& source) {
  Proto proto;
  add_nodes(proto, graph::node, source.nodes);
  proto.string(graph::name, source.name.empty() ? "graph" : source.name);
  for (const ValueInfo& input : source.inputs) proto.message(graph::input, value_info_proto(input));
  for (const ValueInfo& output : source.outputs) proto.message(graph::output, value_info_proto(output));
  return proto;
}

// ONNX wants each output of a subgraph to be defined in it, which one that returns a constant would not be.
void define_subgraph_outputs(Graph& graph, NameSource& names) {
  for (Node& node : graph.nodes) {
    edit_subgraphs(node, [&](Graph& subgraph) {
      define_subgraph_outputs(subgraph, names);
      std::set<std::string> defined;
      for (const Node& inner : subgraph.nodes) defined.insert(inner.outputs.begin(), inner.outputs.end());
      for (ValueInfo& output : subgraph.outputs) {
        if (defined.erase(output.name) > 0) continue;
        subgraph.nodes.push_back({"Identity", {output.name}, {names.fresh(output.name)}});
        output.name = subgraph.nodes.back().outputs[0];
      }
    });
  }
}

Proto function_proto(const Function& source) {
  Proto proto = Proto().string(function::name, source.name);
  for (const ValueInfo& input : source.body.inputs) proto.string(function::input, input.name);
  for (const ValueInfo& output : source.body.outputs) proto.string(function::output, output.name);
  for (const auto& [name, fallback] : source.attributes) {
    if (!fallback) proto.string(function::attribute, name);
    if (fallback) proto.message(function::attribute_proto, attribute_proto(name, *fallback));
  }
  for (const auto& [name, constant] : source.body.constants) {  // a function has no initializers
    proto.message(function::node, node_proto({"Constant", {}, {name}, {{"value", constant}}}, ""));
  }
  add_nodes(proto, function::node, source.body.nodes);
  add_opsets(proto, function::opset_import, source.opsets);
  return proto.string(function::domain, source.domain).string_if_any(function::overload, source.overload);
}

// An initializer field up to its elements, which follow it in the file unless they are external.
struct Initializer {
  Proto prefix;
  std::optional<Constant> elements;

  std::uint64_t size() const { return prefix.bytes().size() + (elements ? bytes_of(*elements) : 0); }
};

Initializer embedded_initializer(const std::string& name, const Constant& constant) {
  const Proto header = tensor_header(name, constant).begin(tensor::raw_data, bytes_of(constant));
  return {
      Proto().begin(graph::initializer, header.bytes().size() + bytes_of(constant)).append(header.bytes()),
      constant};
}

Initializer external_initializer(const std::string& name, const Constant& constant, OutputFile& data,
                                 const std::string& location) {
  const auto end = static_cast<Index>(data.size());
  data.write(std::string(round_up(end, kExternalAlignment) - end, '\0'));
  Proto header = tensor_header(name, constant);
  add_entries(header, tensor::external_data,
              {{"location", location},
               {"offset", std::to_string(data.size())},
               {"length", std::to_string(bytes_of(constant))}});
  data.write(characters(constant.load()));
  return {Proto().message(graph::initializer, header.integer(tensor::data_location, tensor::kExternal)), {}};
}

// Returns the size of the external data, which is written here.
std::uint64_t place_initializers(const Graph& graph, const std::filesystem::path& path,
                                 std::uint64_t most_embedded_bytes, std::vector<Initializer>& initializers) {
  std::map<std::string, Constant> constants;
  for_each_graph(graph,
                 [&](const Graph& each) { constants.insert(each.constants.begin(), each.constants.end()); });
  std::uint64_t total = 0;
  for (const auto& [name, constant] : constants) total += bytes_of(constant);

  const std::string location = external_data_path(path.filename()).string();
  std::optional<OutputFile> data;
  if (total > most_embedded_bytes) data.emplace(path.parent_path() / location);
  for (const auto& [name, constant] : constants) {
    initializers.push_back(data && bytes_of(constant) >= kLeastExternalBytes
                               ? external_initializer(name, constant, *data, location)
                               : embedded_initializer(name, constant));
  }
  return data ? data->size() : 0;
}

// All but the graph. It comes first in the file, so that a file cut anywhere is seen to be truncated.
Proto model_header(const Model& source) {
  Proto proto = Proto().integer(model::ir_version, source.ir_version);
  proto.string(model::producer_name, "bitwright").string(model::producer_version, BITWRIGHT_VERSION);
  proto.string_if_any(model::doc_string, source.description);
  add_opsets(proto, model::opset_import, source.opsets);
  add_entries(proto, model::metadata_props, source.metadata);
  for (const Function& function : source.functions) proto.message(model::functions, function_proto(function));
  return proto;
}

}  // namespace
}  // namespace onnx

std::uint64_t write_onnx(const Model& model, const std::filesystem::path& path,
                         std::uint64_t most_embedded_bytes) {
  Graph graph = model.graph;
  NameSource names(graph);
  onnx::define_subgraph_outputs(graph, names);
  const onnx::Proto structure = onnx::graph_proto(graph);

  std::vector<onnx::Initializer> initializers;
  const std::uint64_t external_bytes =
      onnx::place_initializers(graph, path, most_embedded_bytes, initializers);
  std::uint64_t graph_bytes = structure.bytes().size();
  for (const onnx::Initializer& initializer : initializers) graph_bytes += initializer.size();

  OutputFile file(path);
  file.write(onnx::model_header(model).begin(onnx::model::graph, graph_bytes).bytes());
  file.write(structure.bytes());
  for (const onnx::Initializer& initializer : initializers) {
    file.write(initializer.prefix.bytes());
    if (initializer.elements) file.write(onnx::characters(initializer.elements->load()));
  }
  return file.size() + external_bytes;
}

std::uint64_t onnx_bytes(const Model& model) {
  Graph graph = model.graph;
  NameSource names(graph);
  onnx::define_subgraph_outputs(graph, names);
  std::vector<onnx::Initializer> initializers;
  onnx::place_initializers(graph, {}, std::numeric_limits<std::uint64_t>::max(), initializers);
  std::uint64_t graph_bytes = onnx::graph_proto(graph).bytes().size();
  for (const onnx::Initializer& initializer : initializers) graph_bytes += initializer.size();
  return onnx::model_header(model).begin(onnx::model::graph, graph_bytes).bytes().size() + graph_bytes;
}

}  // namespace bitwright

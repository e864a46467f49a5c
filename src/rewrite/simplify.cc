#include "rewrite/simplify.h"

#include <algorithm>

#include "graph/pattern.h"
#include "ops/registry.h"
#include "rewrite/channels.h"
#include "rewrite/fold_constants.h"
#include "rewrite/simplify_passes.h"

namespace bitwright {
namespace {

// Constants up to this size are compared by their elements, since exporters write a copy for each reader.
constexpr Index kComparedElements = 8;

bool is_identity_order(const Shape& order) {
  for (Index i = 0; i < rank_of(order); ++i) {
    if (order[i] != i) return false;
  }
  return true;
}

bool has_fixed_size(const KnownType& type, Index axis) {
  return type.shape[normalize_axis(axis, type.rank())].has_value();
}

bool does_nothing(const Editor& editor, const Node& node, const KnownTypes& types) {
  if (!node.domain.empty() || !node.has_input(0) || node.outputs.size() != 1) return false;
  if (node.is("Identity")) return true;
  if (node.is("Pad")) {
    const std::optional<Shape> pads = node.has_input(1) ? ints_in(editor, node.inputs[1]) : std::nullopt;
    return pads && std::ranges::count(*pads, 0) == rank_of(*pads);
  }
  const KnownType* const input = find_type(types, node.inputs[0]);
  const KnownType* const output = find_type(types, node.outputs[0]);
  if (input == nullptr || output == nullptr || *input != *output) return false;
  if (node.is("Cast") || node.is("CastLike")) return true;
  if (node.is("Sum")) return node.inputs.size() == 1;
  if (node.is("Concat")) return node.inputs.size() == 1 || has_fixed_size(*input, node.get<Index>("axis", 0));
  if (node.is("Slice")) {
    const std::optional<ChannelRange> range = Channels(editor, types).range(node.outputs[0]);
    return range && range->count == input->shape.back();
  }
  if (node.is("Dropout")) return !node.has_input(2);
  if (node.is("Transpose"))
    return node.attributes.contains("perm") && is_identity_order(node.get<Shape>("perm", {}));
  if (node.is("Mul") || node.is("Div")) return number_in(editor, node.inputs[1]) == 1.0;
  const bool keeps_order = node.is("Reshape") || node.is("Expand") || node.is("Flatten") || node.is("Tile");
  return keeps_order && input->fixed_shape();
}

bool merge_transposes(Editor& editor, const Node& node) {
  const Node* const before = node.is("Transpose") ? editor.producer(node.inputs[0], "Transpose") : nullptr;
  if (before == nullptr) return false;
  const std::optional<Shape> order =
      combined_order(before->get<Shape>("perm", {}), node.get<Shape>("perm", {}));
  if (!order) return false;
  if (is_identity_order(*order)) {
    editor.bypass(node, before->inputs[0]);
  } else if (editor.sole_reader(node.inputs[0]) != nullptr) {
    editor.replace(node, {"Transpose", before->inputs, node.outputs, {{"perm", *order}}});
  } else {
    return false;
  }
  return true;
}

// Text that is equal for two nodes only if they compute the same.
class Signature {
 public:
  /// Empty if the node has an attribute that cannot be compared.
  static std::string of(const Editor& editor, const Node& node) {
    Signature signature;
    signature.add(node.op);
    for (const std::string& input : node.inputs) {
      const Constant* const constant = editor.constant(input);
      constant != nullptr ? signature.add(*constant) : signature.add(input);
    }
    for (const auto& [key, attribute] : node.attributes) {
      signature.add(key);
      std::visit([&](const auto& value) { signature.add(value); }, attribute);
    }
    return signature.comparable_ ? signature.text_ : "";
  }

 private:
  void add_bytes(char kind, const void* data, std::size_t size) {
    text_ += kind + std::to_string(size) + ':';
    if (size > 0) text_.append(static_cast<const char*>(data), size);
  }
  void add(const std::string& word) { add_bytes('s', word.data(), word.size()); }
  void add(Index number) { add_bytes('i', &number, sizeof number); }
  void add(float number) { add_bytes('f', &number, sizeof number); }
  void add(const Shape& numbers) { add_bytes('I', numbers.data(), numbers.size() * sizeof(Index)); }
  void add(const Constant& constant) {
    if (constant.size() > kComparedElements) {
      add_bytes('C', nullptr, 0);
      add(reinterpret_cast<Index>(constant.identity()));
      return;
    }
    const Tensor tensor = constant.load();
    add_bytes('c', tensor.bytes(), tensor.byte_size());
    add(static_cast<Index>(tensor.dtype()));
    add(tensor.shape());
  }
  template <class Other>
  void add(const Other& /*attribute*/) {
    comparable_ = false;
  }

  std::string text_;
  bool comparable_ = true;
};

void remove_redundant_nodes(Editor& editor, const KnownTypes& types) {
  std::unordered_map<std::string, std::string> first_results;
  editor.for_each_node([&](const Node& node) {
    if (does_nothing(editor, node, types)) {
      editor.bypass(node, node.inputs[0]);
      return;
    }
    if (merge_transposes(editor, node) || !is_pure(node) || node.outputs.size() != 1) return;
    const std::string signature = Signature::of(editor, node);
    if (signature.empty()) return;
    std::string& earlier = first_results[signature];
    if (editor.producer(earlier) != nullptr) {
      editor.bypass(node, earlier);
    } else {
      earlier = node.outputs[0];
    }
  });
}

bool rewrite(Editor& editor, const Node& node, const KnownTypes& types) {
  return make_gemm_plain(editor, node) || absorb_padding(editor, node) ||
         recover_normalization(editor, node, types) || recover_gelu(editor, node, types) ||
         recover_softmax(editor, node) || fix_reshape_target(editor, node, types) ||
         recover_matmul(editor, node, types) || fold_into_layer(editor, node, types);
}

}  // namespace

void simplify(Graph& graph) {
  fold_constants(graph);
  // The rewrites below keep the name of every value that survives them, so its type stays valid.
  const KnownTypes types = infer_types(graph);
  edit_graphs(graph, [&](Editor& editor) {
    remove_redundant_nodes(editor, types);
    editor.for_each_node(
        [&](const Node& node) { with_context(describe(node), [&] { rewrite(editor, node, types); }); });
  });
}

}  // namespace bitwright

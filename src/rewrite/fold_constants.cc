#include "rewrite/fold_constants.h"

#include <algorithm>
#include <set>

#include "graph/editor.h"
#include "ops/constant_parts.h"
#include "ops/registry.h"
#include "rewrite/infer_types.h"
#include "rewrite/simplify.h"

namespace bitwright {
namespace {

constexpr Index kAllowedGrowth = 1024;  // elements
// Loading a folded weight evaluates its sources recursively, and a shared one perhaps once for each reader.
constexpr Index kMostEvaluations = 256;

// Result `index` of `node`, computed whenever it is loaded.
Constant lazy_result(const Node& node, std::vector<std::optional<Constant>> sources, std::size_t index,
                     TensorType type) {
  // Exporters often leave a weight's Transpose in the graph, and this form can be read in parts.
  if (node.is("Transpose") && node.get<Shape>("perm", {}) == Shape{1, 0}) {
    if (const std::optional<Constant>& matrix = sources.at(0)) return transposed_matrix(*matrix);
  }
  return {std::move(type), [node, sources = std::move(sources), index] {
            std::vector<Tensor> tensors(sources.size());
            std::vector<const Tensor*> pointers(sources.size(), nullptr);
            for (std::size_t i = 0; i < sources.size(); ++i) {
              if (const std::optional<Constant>& source = sources[i])
                pointers[i] = &(tensors[i] = source->load());
            }
            return with_context(describe(node), [&] {
              return evaluate(*make_op(*find_standard_op(node), node), pointers).at(index);
            });
          }};
}

class Folder {
 public:
  Folder(const Graph& root, bool dequantize) : inference_(root), names_(root), dequantize_(dequantize) {}

  // Outer graphs go first, since their new constants let more of a subgraph fold.
  void fold(Graph& graph) {
    for (Node& node : std::exchange(graph.nodes, {})) add(graph, std::move(node));
    Editor(graph, names_).finish();
    bool has_subgraphs = false;
    for (Node& node : graph.nodes) {
      edit_subgraphs(node, [&](Graph& subgraph) {
        has_subgraphs = true;
        declare_constants(subgraph);
        fold(subgraph);
      });
    }
    if (has_subgraphs) Editor(graph, names_).finish();  // drops what they no longer read
  }

 private:
  void declare_constants(const Graph& graph) {
    for (const auto& [name, constant] : graph.constants) inference_.add_constant(name, constant);
  }

  void add(Graph& graph, Node node) {
    if (inline_branch(graph, node)) return;
    inference_.visit(node);
    const std::vector<Constant> results = fold_node(graph, node);
    for (std::size_t i = 0; i < results.size(); ++i) {
      const bool is_evaluated = inference_.elements(node.outputs[i]).has_value();
      graph.constants.insert_or_assign(node.outputs[i], results[i]);
      inference_.add_constant(node.outputs[i], results[i]);
      if (!is_evaluated) evaluations_[node.outputs[i]] = evaluations_for(node);
    }
    if (results.empty()) {
      const auto origin = node.has_input(1) ? origins_.find(node.inputs[1]) : origins_.end();
      if (origin != origins_.end()) node.metadata.emplace(kSourceWeightKey, origin->second);
      graph.nodes.push_back(std::move(node));
    } else if (results[0].shape().size() > 1 && graph.constants.contains(node.inputs[0])) {
      const auto origin = origins_.find(node.inputs[0]);
      origins_.emplace(node.outputs[0], origin != origins_.end() ? origin->second : node.inputs[0]);
    }
  }

  bool inline_branch(Graph& graph, const Node& node) {
    if (!node.is("If") || !node.has_input(0)) return false;
    const std::optional<Tensor> condition = inference_.elements(node.inputs[0]);
    if (!condition || condition->dtype() != DType::boolean || condition->size() != 1) return false;
    const auto* const branch =
        node.find<Subgraph>(condition->values<bool>()[0] ? "then_branch" : "else_branch");
    if (branch == nullptr || (*branch)->outputs.size() != node.outputs.size()) return false;
    graph.constants.insert((*branch)->constants.begin(), (*branch)->constants.end());
    declare_constants(**branch);
    for (const Node& inner : (*branch)->nodes) add(graph, inner);
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.has_output(i)) add(graph, {"Identity", {(*branch)->outputs[i].name}, {node.outputs[i]}});
    }
    return true;
  }

  // Empty if the node stays.
  std::vector<Constant> fold_node(const Graph& graph, const Node& node) const {
    if (!is_pure(node) || (node.is("DequantizeLinear") && !dequantize_)) return {};
    if (node.is("Identity") && graph.constants.contains(node.inputs.at(0))) {
      return {graph.constants.at(node.inputs[0])};
    }
    std::vector<Constant> results;
    for (const std::string& output : node.outputs) {
      if (std::optional<Tensor> elements = inference_.elements(output))
        results.emplace_back(*std::move(elements));
    }
    return results.size() == node.outputs.size() ? results : fold_lazily(graph, node);
  }

  Index evaluations_for(const Node& node) const {
    Index count = node.is("Identity") ? 0 : 1;
    for (const std::string& input : node.inputs) {
      if (const auto found = evaluations_.find(input); found != evaluations_.end()) count += found->second;
    }
    return count;
  }

  std::vector<Constant> fold_lazily(const Graph& graph, const Node& node) const {
    if (evaluations_for(node) > kMostEvaluations) return {};
    std::vector<std::optional<Constant>> sources;
    std::set<const void*> counted;
    Index budget = kAllowedGrowth;
    for (const std::string& input : node.inputs) {
      sources.emplace_back();
      if (input.empty()) continue;
      const auto found = graph.constants.find(input);
      if (found == graph.constants.end()) return {};
      const Constant& source = found->second;
      const bool holds_codes = dtype_bits(source.dtype()) <= 8 && source.size() > kAllowedGrowth;
      if (holds_codes && !dequantize_ && (node.is("Cast") || node.is("CastLike"))) return {};
      if (counted.insert(source.identity()).second) budget += source.size();
      sources.back() = source;
    }
    std::vector<Constant> results;
    for (const std::string& output : node.outputs) {
      const KnownType* const type = inference_.type(output);
      const std::optional<Shape> shape = type != nullptr ? type->fixed_shape() : std::nullopt;
      if (!shape) return {};
      budget -= element_count(*shape);
      if (budget < 0) return {};
      results.push_back(lazy_result(node, sources, results.size(), {type->dtype, *shape}));
    }
    return results;
  }

  TypeInference inference_;
  NameSource names_;
  bool dequantize_;
  std::unordered_map<std::string, Index> evaluations_;    // that loading each lazily folded weight takes
  std::unordered_map<std::string, std::string> origins_;  // the weight that each folded one was made from
};

}  // namespace

void fold_constants(Graph& graph, bool dequantize) { Folder(graph, dequantize).fold(graph); }

}  // namespace bitwright

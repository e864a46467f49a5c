// Each role is found by a short walk from an attention or a linear layer; docs/transformers.md has the rules.
#include "rewrite/roles.h"

#include <algorithm>
#include <set>

#include "rewrite/flow.h"

namespace bitwright {
namespace {

// What may lie between a projection and the attention that reads it: heads, norms, RoPE and caches.
constexpr unsigned kAroundHeads = kMoves | kSums | kScales | kNorms;
// What may lie between the residual stream and a block: norms, and modulation.
constexpr unsigned kAroundBlocks = kMoves | kSums | kScales | kNorms;
// A walk along the residual stream would go on to the end of the model, and only its start matters.
constexpr std::size_t kNearStream = 40;

// Looser than an AttentionMatch: whatever happens to the scores, the operands are known.
struct AttentionParts {
  std::vector<const Node*> nodes;  // the last gives the result
  std::string q;
  std::string k;
  std::string v;
};

bool share_any(const std::set<std::string>& a, const std::set<std::string>& b) {
  return std::ranges::any_of(a, [&](const std::string& value) { return b.contains(value); });
}

class RoleFinder {
 public:
  RoleFinder(Editor& editor, const KnownTypes& types)
      : editor_(editor), types_(types), flow_(editor, types) {}

  // The layers that write to the residual stream go first. A walk from an attention that meets one of them
  // has run past the place where a projection would be.
  Roles find() && {
    std::vector<AttentionParts> attentions;
    editor_.for_each_node([&](const Node& node) {
      if (std::optional<AttentionParts> parts = attention_at(node)) attentions.push_back(*std::move(parts));
    });
    for (const AttentionParts& parts : attentions) {
      for (const Node* layer : output_projections(parts)) writers_.insert(layer);
    }
    Roles feed_forwards;
    editor_.for_each_node([&](const Node& node) {
      if (flow_.is_linear(node)) label_feed_forward(node, feed_forwards);
    });
    for (const AttentionParts& parts : attentions) label_attention(parts);
    roles_.merge(feed_forwards);  // a layer that serves both keeps its attention's role
    label_vocabulary();
    return std::move(roles_);
  }

 private:
  bool multiplies_activations(const Node& node) const {
    return (node.op == "MatMul" || node.is("Einsum")) && node.inputs.size() >= 2 && node.has_output(0) &&
           !flow_.is_linear(node);
  }

  std::optional<AttentionParts> attention_at(const Node& node) const {
    if (!node.has_output(0)) return std::nullopt;
    if (node.domain == kFileDomain && node.op == "Attention" && node.inputs.size() >= 3)
      return AttentionParts{{&node}, node.inputs[0], node.inputs[1], node.inputs[2]};
    if (node.op != "Softmax") return std::nullopt;
    const Reach probabilities = flow_.downstream(node.outputs[0], kMoves | kScales);
    const auto result = std::ranges::find_if(probabilities.ends,
                                             [&](const Node* end) { return multiplies_activations(*end); });
    if (result == probabilities.ends.end()) return std::nullopt;
    const std::string& v = (*result)->inputs[probabilities.values.contains((*result)->inputs[0]) ? 1 : 0];
    const Node* const scores = scores_before(node, v);
    if (scores == nullptr) return std::nullopt;
    return AttentionParts{{scores, &node, *result}, scores->inputs[0], scores->inputs[1], v};
  }

  // Relative positions add further products to the scores. The true keys come from where the values do.
  const Node* scores_before(const Node& softmax, const std::string& v) const {
    std::vector<const Node*> products = flow_.upstream(softmax.inputs[0], kAroundHeads | kCurves).ends;
    std::erase_if(products, [&](const Node* end) { return !multiplies_activations(*end); });
    if (products.size() < 2) return products.empty() ? nullptr : products[0];
    const auto found = std::ranges::find_if(
        products, [&](const Node* product) { return share_any(origins(product->inputs[1]), origins(v)); });
    return found != products.end() ? *found : products[0];
  }

  std::vector<const Node*> linear_ends(const Reach& reach) const {
    std::vector<const Node*> layers = reach.ends;
    std::erase_if(layers, [&](const Node* end) { return !flow_.is_linear(*end); });
    return layers;
  }

  std::vector<const Node*> projections(const std::string& operand) const {
    const Reach reach = flow_.upstream(operand, kAroundHeads);
    const auto is_writer = [&](const Node* end) { return writers_.contains(end); };
    if (reach.is_cut_short || std::ranges::any_of(reach.ends, is_writer)) return {};
    return linear_ends(reach);
  }

  std::vector<const Node*> output_projections(const AttentionParts& parts) const {
    return linear_ends(flow_.downstream(parts.nodes.back()->outputs[0], kMoves | kScales | kNorms));
  }

  // The sequences that an operand is made from.
  std::set<std::string> origins(const std::string& operand) const {
    constexpr unsigned kSteps = kAroundHeads | kMixes;
    std::set<std::string> values;
    for (const Node* layer : projections(operand)) values.insert(flow_.origin(layer->inputs[0], kSteps));
    if (values.empty()) values.insert(flow_.origin(operand, kSteps));
    return values;
  }

  void label(const std::vector<const Node*>& nodes, const char* role) {
    for (const Node* node : nodes) roles_.emplace(node->outputs[0], role);
  }

  void label_attention(const AttentionParts& parts) {
    const std::vector<const Node*> q = projections(parts.q);
    const std::vector<const Node*> k = projections(parts.k);
    const std::vector<const Node*> v = projections(parts.v);
    const std::set<std::string> asking = origins(parts.q);
    const bool is_bare = q.empty() && k.empty() && v.empty();
    const bool is_self =
        is_bare || share_any(asking, origins(parts.k)) || share_any(asking, origins(parts.v));
    label(parts.nodes, is_self ? "self_attention" : "cross_attention");
    label(q, is_self ? "self_attn_qkv" : "cross_attn_q");
    label(k, is_self ? "self_attn_qkv" : "cross_attn_kv");
    label(v, is_self ? "self_attn_qkv" : "cross_attn_kv");
    label(output_projections(parts), is_self ? "self_attn_out" : "cross_attn_out");
  }

  // Whether what `last` gives is added to something that `first` was made from.
  bool joins_own_stream(const Node& first, const Node& last) const {
    const std::unordered_set<std::string> before =
        flow_.upstream(first.inputs[0], kAroundBlocks, kNearStream).values;
    const Reach after = flow_.downstream(last.outputs[0], kAroundBlocks, kNearStream);
    const auto is_stream = [&](const std::string& term) {
      if (after.values.contains(term)) return false;
      return std::ranges::any_of(flow_.upstream(term, kMoves | kSums | kScales, kNearStream).values,
                                 [&](const std::string& value) { return before.contains(value); });
    };
    // The sum of parallel branches, or of experts, may come before the stream's own.
    constexpr int kMostSums = 4;
    int sums = 0;
    for (const Node* node : after.passed) {
      const std::vector<std::string> terms = flow_.sources(*node);
      if (!flow_.is_step(*node, kSums) || terms.size() < 2) continue;
      if (std::ranges::any_of(terms, is_stream)) return true;
      if (++sums == kMostSums) break;
    }
    return false;
  }

  // A feed-forward block is linear layers, an activation and one more linear layer, on a residual stream.
  void label_feed_forward(const Node& last, Roles& roles) {
    const Reach hidden = flow_.upstream(last.inputs[0], kAroundBlocks | kCurves | kMixes, kNearStream);
    const auto is_curve = [&](const Node* node) { return flow_.is_step(*node, kCurves); };
    const auto is_writer = [&](const Node* node) { return writers_.contains(node); };
    const std::vector<const Node*> firsts = linear_ends(hidden);
    if (hidden.is_cut_short || firsts.empty() || std::ranges::none_of(hidden.passed, is_curve)) return;
    // Only a projection that serves an attention too may read anything but the first layers.
    if (std::ranges::any_of(firsts, is_writer) || (firsts.size() < hidden.ends.size() && !is_writer(&last)))
      return;
    if (!std::ranges::all_of(firsts, [&](const Node* first) { return joins_own_stream(*first, last); }))
      return;
    for (const Node* first : firsts) roles.emplace(first->outputs[0], "ffn_ff1");
    roles.emplace(last.outputs[0], "ffn_ff2");
    writers_.insert(&last);
  }

  // The fixed shape of a weight with two axes. Empty for any other value.
  Shape matrix_shape(const std::string& value) const {
    const auto type = types_.find(value);
    if (!flow_.is_weight(value) || type == types_.end() || type->second.rank() != 2) return {};
    return type->second.fixed_shape().value_or(Shape());
  }

  // [outputs, inputs]
  Shape weight_shape(const Node& linear) const {
    Shape shape = matrix_shape(linear.inputs[1]);
    if (linear.domain == kFileDomain) return linear.get<Shape>("weight_shape", shape);
    if (linear.get<Index>("transB", 0) == 0) std::ranges::reverse(shape);
    return shape;
  }

  // The longest table that is looked up, and the layers that give an output one score for each of its
  // entries.
  void label_vocabulary() {
    const Node* lookup = nullptr;
    Shape table;
    editor_.for_each_node([&](const Node& node) {
      if (!node.is("Gather") || node.get<Index>("axis", 0) != 0 || flow_.is_weight(node.inputs[1])) return;
      const Shape shape = matrix_shape(node.inputs[0]);
      if (shape <= table || shape[0] <= shape[1]) return;
      lookup = &node;
      table = shape;
    });
    const auto is_output = [&](const std::string& value) { return editor_.is_output(value); };
    editor_.for_each_node([&](const Node& node) {
      if (lookup == nullptr || !flow_.is_linear(node) || weight_shape(node) != table) return;
      const Reach scores = flow_.downstream(node.outputs[0], kMoves | kSums | kScales | kCurves, kNearStream);
      if (std::ranges::any_of(scores.values, is_output)) label({lookup, &node}, "vocabulary");
    });
  }

  Editor& editor_;
  const KnownTypes& types_;
  Flow flow_;
  std::unordered_set<const Node*> writers_;  // the linear layers whose results join a residual stream
  Roles roles_;
};

}  // namespace

Roles find_roles(Editor& editor, const KnownTypes& types) { return RoleFinder(editor, types).find(); }

}  // namespace bitwright

#include "rewrite/attention_match.h"

#include <algorithm>

#include "graph/pattern.h"

namespace bitwright {
namespace {

// How many steps may lie between an attention's Softmax and its first product.
constexpr int kFarthestProduct = 8;

class AttentionMatcher {
 public:
  AttentionMatcher(const Editor& editor, const KnownTypes& types) : editor_(editor), types_(types) {}

  AttentionSearch search(const Node& softmax) && {
    found_.softmax = &softmax;
    found_.nodes = {&softmax};
    std::string refusal = check_softmax(softmax);
    if (refusal.empty()) refusal = match_scores(softmax.inputs[0]);
    if (refusal.empty()) refusal = match_result(after_nan_guard(softmax.outputs[0]));
    if (refusal.empty()) return {std::move(found_)};
    return {std::nullopt, refusal};
  }

 private:
  Index rank(const std::string& value) const { return known_rank(types_, value); }

  // Of a rank that cannot change that of a stack of matrices.
  bool is_one_number(const std::string& value) const {
    const KnownType* const known = find_type(types_, value);
    return known != nullptr && known->rank() <= 2 && known->fixed_shape() == Shape(known->rank(), 1);
  }

  bool is_product_of_activations(const Node& node) const {
    const auto is_constant = [&](const std::string& input) { return editor_.constant(input) != nullptr; };
    return std::ranges::none_of(node.inputs, is_constant);
  }

  std::string check_softmax(const Node& softmax) const {
    const KnownType* const scores = find_type(types_, softmax.inputs[0]);
    if (scores == nullptr) return "the rank of its scores is not known";
    if (scores->dtype != DType::f32) return text("its scores are {}", dtype_name(scores->dtype));
    const Index axis = softmax.get<Index>("axis", -1);
    const bool fits = scores->rank() >= 2 && (axis == -1 || axis == scores->rank() - 1);
    return fits ? "" : "its Softmax is not along the last axis";
  }

  // The producer of a value that nothing else needs.
  const Node* inner(const std::string& value, std::string_view op) const {
    return editor_.sole_reader(value) != nullptr ? editor_.producer(value, op) : nullptr;
  }

  // What is left of `value` without the products by one number that end it, which join the scale.
  std::string without_factors(std::string value) {
    while (true) {
      const Node* const division = inner(value, "Div");
      const Node* const product = inner(value, "Mul");
      if (division != nullptr && is_one_number(division->inputs[1]) &&
          number_in(editor_, division->inputs[1])) {
        found_.scale /= static_cast<float>(number_in(editor_, division->inputs[1]).value_or(1));
        found_.nodes.push_back(division);
        value = division->inputs[0];
      } else if (product != nullptr &&
                 (is_one_number(product->inputs[0]) || is_one_number(product->inputs[1]))) {
        const int factor = is_one_number(product->inputs[1]) ? 1 : 0;
        found_.factors.push_back(product->inputs[factor]);
        found_.nodes.push_back(product);
        value = product->inputs[1 - factor];
      } else {
        return value;
      }
    }
  }

  // Tells the scores from a mask: they come from a product, by steps that serve nothing else.
  bool holds_scores(const std::string& value, int steps) const {
    const Node* const node = editor_.sole_reader(value) != nullptr ? editor_.producer(value) : nullptr;
    if (node == nullptr || node->is("MatMul")) return node != nullptr;
    return steps > 0 && std::ranges::any_of(node->inputs, [&](const std::string& input) {
             return holds_scores(input, steps - 1);
           });
  }

  // Which operand of an Add holds the scores. A mask may come from a product too, as a learned bias does, so
  // the nearer one decides.
  int side_of_scores(const Node& add) const {
    for (int steps = 0; steps <= kFarthestProduct; ++steps) {
      for (const int side : {0, 1}) {
        if (holds_scores(add.inputs[side], steps)) return side;
      }
    }
    return 0;
  }

  std::string without_masks(std::string scores) {
    while (const Node* const add = inner(scores, "Add")) {
      const int side = side_of_scores(*add);
      found_.masks.insert(found_.masks.begin(), add->inputs[1 - side]);
      found_.nodes.push_back(add);
      scores = add->inputs[side];
    }
    return scores;
  }

  std::string without_selection(const std::string& scores) {
    const Node* const where = inner(scores, "Where");
    if (where == nullptr) return scores;
    const int side = is_one_number(where->inputs[2]) ? 1 : 2;
    if (!is_one_number(where->inputs[3 - side])) return scores;
    found_.selection = {where->inputs[0], where->inputs[3 - side], side == 1};
    found_.nodes.push_back(where);
    return where->inputs[side];
  }

  // Returns why it does not match, or "".
  std::string match_scores(std::string scores) {
    scores = without_selection(without_masks(scores));
    found_.selects_first = found_.selection && !found_.masks.empty();
    if (!found_.selects_first) scores = without_masks(scores);
    scores = without_factors(scores);
    const Node* const product = editor_.producer(scores);
    if (product == nullptr || editor_.sole_reader(scores) == nullptr) return "its scores are used elsewhere";
    if (!product->is("MatMul")) return text("its scores go through {}", describe(*product));
    // One matrix for all the queries is most likely a layer's weights, and is better packed once.
    if (rank(product->inputs[0]) < 2 || rank(product->inputs[1]) < 2 ||
        (rank(product->inputs[1]) == 2 && !is_product_of_activations(*product))) {
      return "its queries and keys are not stacks of matrices";
    }
    found_.scores = product;
    found_.nodes.push_back(product);
    found_.q = without_factors(product->inputs[0]);
    found_.k = without_factors(product->inputs[1]);
    return "";
  }

  // PyTorch's scaled_dot_product_attention exports with Where(IsNaN(p), 0, p) after the Softmax.
  std::string after_nan_guard(const std::string& probabilities) {
    using namespace pattern;
    static const Pattern guard = op("Where", {op("IsNaN", {value("p")}), number(0), value("p")});
    const std::vector<const Node*>& readers = editor_.readers(probabilities);
    if (readers.size() != 2 || editor_.is_output(probabilities)) return probabilities;
    const Node& where = *readers[readers[0]->is("Where") ? 0 : 1];
    const std::optional<Match> found = match(editor_, where, guard);
    if (!found || (*found)["p"] != probabilities || found->number_rank > 2 || !is_enclosed(editor_, *found))
      return probabilities;
    found_.zero_nan_rows = true;
    found_.nodes.insert(found_.nodes.end(), readers.begin(), readers.end());
    return where.outputs[0];
  }

  std::string match_result(const std::string& probabilities) {
    const Node* const product = editor_.sole_reader(probabilities);
    if (product == nullptr) return "its probabilities are used elsewhere";
    if (!product->is("MatMul") || product->inputs[0] != probabilities)
      return text("its probabilities go through {}", describe(*product));
    if (rank(product->inputs[1]) < 2 ||
        (rank(product->inputs[1]) == 2 && !is_product_of_activations(*product)))
      return "its values are not a stack of matrices";
    found_.v = product->inputs[1];
    found_.result = product;
    found_.nodes.push_back(product);
    return "";
  }

  const Editor& editor_;
  const KnownTypes& types_;
  AttentionMatch found_;
};

}  // namespace

AttentionSearch match_attention(const Editor& editor, const KnownTypes& types, const Node& node) {
  if (!node.is("Softmax") || !node.has_output(0)) return {};
  return AttentionMatcher(editor, types).search(node);
}

}  // namespace bitwright

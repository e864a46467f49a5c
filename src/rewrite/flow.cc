#include "rewrite/flow.h"

#include <algorithm>
#include <ranges>

namespace bitwright {
namespace {

// Which inputs give the elements of an operator's result, as bits.
constexpr unsigned kFirstInput = 0b001;
constexpr unsigned kEveryInput = ~0U;
constexpr unsigned kDataAndUpdates = 0b101;
constexpr unsigned kBothChoices = 0b110;

struct FlowStep {
  unsigned kind = 0;
  unsigned inputs = kFirstInput;
};

FlowStep flow_step(const Node& node) {
  static const std::unordered_map<std::string_view, FlowStep> table = [] {
    std::unordered_map<std::string_view, FlowStep> steps;
    const auto list = [&](FlowStep step, std::initializer_list<std::string_view> ops) {
      for (const std::string_view op : ops) steps.emplace(op, step);
    };
    list({kMoves}, {"Cast",
                    "CastLike",
                    "DequantizeLinear",
                    "Dropout",
                    "DynamicQuantizeLinear",
                    "Expand",
                    "Flatten",
                    "Gather",
                    "GatherElements",
                    "GatherND",
                    "Identity",
                    "Neg",
                    "Pad",
                    "QuantizeLinear",
                    "Reshape",
                    "Slice",
                    "Split",
                    "Squeeze",
                    "Tile",
                    "Transpose",
                    "Unsqueeze"});
    list({kMoves}, {"Round"});  // ours, to a format, and the standard one of spelled-out quantizers
    list({kMoves | kCurves}, {"Clip"});
    list({kMoves, kEveryInput}, {"Concat"});
    list({kMoves, kDataAndUpdates}, {"ScatterElements", "ScatterND", "TensorScatter"});
    list({kMoves, kBothChoices}, {"Where"});
    list({kSums, kEveryInput}, {"Add", "Sub", "Sum"});
    list({kScales, kEveryInput}, {"Div", "Mul"});
    list({kNorms}, {"BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization",
                    "LpNormalization", "Pow", "RMSNormalization", "Reciprocal", "ReduceL2", "ReduceMax",
                    "ReduceMean", "ReduceSum", "Sqrt"});
    list({kCurves}, {"Celu", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu",
                     "Relu", "Selu", "Sigmoid", "Softplus", "Swish", "Tanh"});
    list({kCurves, kEveryInput}, {"Max", "Min"});
    list({kMixes}, {"AveragePool", "Conv", "ConvInteger", "MaxPool"});
    return steps;
  }();
  const auto found = table.find(node.op);
  return found != table.end() ? found->second : FlowStep();
}

std::vector<float> pair_rotation_values() {
  std::vector<float> values(kRotationTile * kRotationTile, 0);
  for (Index i = 0; i < kRotationTile; i += 2) {
    values[i * kRotationTile + i + 1] = 1;
    values[(i + 1) * kRotationTile + i] = -1;
  }
  return values;
}

// Breadth first. `neighbours` gives the nodes next to a value, and `onward` the values beyond a node.
Reach walk(const std::string& start, std::size_t most_nodes,
           FunctionRef<std::vector<const Node*>(const std::string&)> neighbours,
           FunctionRef<bool(const Node&)> passes, FunctionRef<std::vector<std::string>(const Node&)> onward) {
  Reach reach{.values = {start}};
  std::unordered_set<const Node*> seen;
  std::vector<std::string> queue = {start};
  for (std::size_t i = 0; i < queue.size(); ++i) {
    for (const Node* node : neighbours(queue[i])) {
      if (!seen.insert(node).second) continue;
      if (seen.size() > most_nodes) {
        reach.is_cut_short = true;
        return reach;
      }
      if (!passes(*node)) {
        reach.ends.push_back(node);
        continue;
      }
      reach.passed.push_back(node);
      for (std::string& value : onward(*node)) {
        if (reach.values.insert(value).second) queue.push_back(std::move(value));
      }
    }
  }
  return reach;
}

}  // namespace

Flow::Flow(Editor& editor, const KnownTypes& types) : editor_(editor), types_(types) {
  editor.for_each_node([&](const Node& node) {
    const auto is_given = [&](const std::string& input) { return input.empty() || is_weight(input); };
    if (rotates_pairs(editor, node)) pair_rotations_.insert(&node);
    if (!has_subgraph(node) && std::ranges::all_of(node.inputs, is_given))
      computed_weights_.insert(node.outputs.begin(), node.outputs.end());
  });
}

bool Flow::is_weight(const std::string& value) const {
  return editor_.constant(value) != nullptr || computed_weights_.contains(value);
}

bool Flow::is_linear(const Node& node) const {
  if (node.inputs.size() < 2 || !node.has_output(0)) return false;
  if (node.domain == kFileDomain) return node.op == "Linear";
  const bool multiplies =
      node.is("MatMul") || node.is("Gemm") || node.is("MatMulInteger") || node.is("Einsum");
  if (!multiplies || !is_weight(node.inputs[1]) || pair_rotations_.contains(&node)) return false;
  const auto type = types_.find(node.inputs[1]);
  return node.is("Einsum") || type == types_.end() || type->second.rank() == 2;
}

bool Flow::is_step(const Node& node, unsigned steps) const {
  return (flow_step(node).kind & steps) != 0 || ((steps & kMoves) != 0 && pair_rotations_.contains(&node));
}

std::vector<std::string> Flow::sources(const Node& node) const {
  const unsigned inputs = flow_step(node).inputs;
  std::vector<std::string> values;
  for (std::size_t i = 0; i < std::min(node.inputs.size(), kLongestWalk); ++i) {
    const std::string& input = node.inputs[i];
    const bool gives_elements = inputs == kEveryInput || (i < 3 && (inputs >> i & 1U) != 0);
    if (!gives_elements || input.empty() || is_weight(input)) continue;
    const auto type = types_.find(input);
    const Node* const producer = editor_.producer(input, "DynamicQuantizeLinear");
    const bool is_number = (type != types_.end() && type->second.shape.empty()) ||
                           (producer != nullptr && producer->outputs[0] != input);
    if (!is_number) values.push_back(input);
  }
  return values;
}

Reach Flow::upstream(const std::string& value, unsigned steps, std::size_t most_nodes) const {
  const auto producers = [&](const std::string& result) {
    const Node* const node = editor_.producer(result);
    return node != nullptr ? std::vector{node} : std::vector<const Node*>();
  };
  return walk(
      value, most_nodes, producers, [&](const Node& node) { return is_step(node, steps); },
      [&](const Node& node) { return sources(node); });
}

Reach Flow::downstream(const std::string& value, unsigned steps, std::size_t most_nodes) const {
  const auto readers = [&](const std::string& input) {
    std::vector<const Node*> nodes;
    for (const Node* node : editor_.readers(input) | std::views::take(kLongestWalk)) {
      if (!is_step(*node, steps) || std::ranges::count(sources(*node), input) > 0) nodes.push_back(node);
    }
    return nodes;
  };
  const auto results = [](const Node& node) {
    return node.is("Split") ? node.outputs : std::vector{node.outputs.at(0)};
  };
  return walk(value, most_nodes, readers, [&](const Node& node) { return is_step(node, steps); }, results);
}

std::string Flow::origin(std::string value, unsigned steps) const {
  for (std::size_t i = 0; i < kLongestWalk; ++i) {
    const Node* const node = editor_.producer(value);
    if (node == nullptr || !(is_step(*node, steps) || is_linear(*node))) break;
    const std::vector<std::string> inputs = sources(*node);
    if (inputs.size() != 1) break;
    value = inputs[0];
  }
  return value;
}

Constant pair_rotation() { return Tensor::from({kRotationTile, kRotationTile}, pair_rotation_values()); }

bool rotates_pairs(const Editor& editor, const Node& node) {
  const Constant* const matrix = node.is("MatMul") ? editor.constant(node.inputs[1]) : nullptr;
  if (matrix == nullptr || matrix->type() != TensorType{DType::f32, {kRotationTile, kRotationTile}})
    return false;
  static const std::vector<float> expected = pair_rotation_values();
  const Tensor found = matrix->load();
  return std::ranges::equal(found.values<float>(), expected);
}

}  // namespace bitwright

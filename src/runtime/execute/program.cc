#include "runtime/execute/program.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_map>

#include "ops/registry.h"
#include "runtime/execute/denormals.h"
#include "runtime/execute/runtime_ops.h"

namespace bitwright {
namespace {

constexpr const char* kGivenOp = "bitwright.op";

class Watch final : public Op {
 public:
  explicit Watch(Attributes& attributes) : label_(attributes.require<std::string>("label")) {}

  Prepared prepare(Inputs& /*in*/) const override {
    return {{}, [this](const Call& call) {
              if (call.watcher != nullptr) (*call.watcher)(label_, *call.inputs[0]);
            }};
  }

 private:
  std::string label_;
};

const OpDef* find_in(const std::vector<OpDef>& ops, std::string_view name) {
  const auto found = std::ranges::find(ops, name, &OpDef::name);
  return found == ops.end() ? nullptr : &*found;
}

class ValueNumbers {
 public:
  int define(const std::string& name) {
    if (!name.empty()) numbers_[name] = count_;
    return count_++;
  }
  int find(const std::string& name) const {
    if (name.empty()) return Program::kOmitted;
    const auto found = numbers_.find(name);
    if (found == numbers_.end()) fail("nothing defines \"{}\"", name);
    return found->second;
  }
  int count() const { return count_; }

 private:
  std::unordered_map<std::string, int> numbers_;
  int count_ = 0;
};

bool works_on_rows(const Node& node) {
  if (node.attributes.contains(kHasHiddenInputs)) return false;
  if (node.domain == kRuntimeDomain) return node.op == "Linear" || node.op == "NormalizedCodes";
  if (node.is("LayerNormalization") || node.is("RMSNormalization")) return node.get<Index>("axis", -1) == -1;
  return node.is("Add") || node.is("Mul");
}

Program::Step make_step(const Node& node, ValueNumbers& numbers) {
  const std::string& name = node.name.empty() && !node.outputs.empty() ? node.outputs[0] : node.name;
  Program::Step step{make_step_op(node), name, node.op, describe(node)};
  for (const std::string& value : values_read(node)) step.inputs.push_back(numbers.find(value));
  for (const std::string& value : node.outputs) step.outputs.push_back(numbers.define(value));
  while (!step.outputs.empty() && !node.has_output(step.outputs.size() - 1)) step.outputs.pop_back();
  step.reads_shape_only = node.is("Shape") || node.is("Size");
  step.settled = is_pure(node);
  step.works_on_rows = works_on_rows(node);
  step.denormals = denormals_in(node.op);
  return step;
}

void mark_settled_steps(Program& program) {
  std::vector<bool> settled(program.value_count, false);
  for (const auto& [value, tensor] : program.constants) settled[value] = true;
  const auto is_settled = [&](int value) { return value == Program::kOmitted || settled[value]; };
  for (Program::Step& step : program.steps) {
    step.settled &= step.reads_shape_only || std::ranges::all_of(step.inputs, is_settled);
    for (const int value : step.outputs) settled[value] = step.settled;
  }
}

// Fused steps leave such steps behind, for the shapes of their results alone.
bool shape_rule_skips_first_input(const Program::Step& step) {
  static const std::set<std::string> ops = {
      "Attention", "Expand", "Flatten", "Gather",  "Identity",  "LayerNormalization", "RMSNormalization",
      "Reshape",   "Slice",  "Split",   "Squeeze", "Transpose", "Unsqueeze"};
  return ops.contains(step.op_name);
}

// Walks backwards, so the first reader that it meets is a value's last.
void mark_lifetimes(Program& program) {
  std::vector<bool> read_later(program.value_count, false);
  for (const int value : program.outputs) read_later[value] = true;
  for (Program::Step& step : std::views::reverse(program.steps)) {
    step.elements_needed = step.outputs.empty();
    for (const int value : step.outputs) {
      step.elements_needed |= read_later[value];
      if (!read_later[value]) step.releases.push_back(value);
    }
    if (step.reads_shape_only) continue;
    const bool skips_first = !step.elements_needed && shape_rule_skips_first_input(step);
    for (const int value : std::span(step.inputs).subspan(skips_first ? 1 : 0)) {
      if (value == Program::kOmitted || read_later[value]) continue;
      step.releases.push_back(value);
      read_later[value] = true;
    }
  }
}

}  // namespace

Node watch(const std::string& value, const std::string& label) {
  return {.op = "Watch",
          .inputs = {value},
          .attributes = {{"label", label}},
          .domain = std::string(kRuntimeDomain)};
}

const OpDef* find_step_op(const Node& node) {
  static constexpr OpDef kWatch{"Watch", make<Watch>};
  static const std::vector<OpDef> fused = fused_ops();
  static const std::vector<OpDef> control_flow = control_flow_ops();
  if (node.domain == kRuntimeDomain) return node.op == kWatch.name ? &kWatch : find_in(fused, node.op);
  const OpDef* const standard = find_standard_op(node);
  return standard == nullptr && node.domain.empty() ? find_in(control_flow, node.op) : standard;
}

std::unique_ptr<Op> make_step_op(const Node& node) {
  if (const Payload* const given = node.find<Payload>(kGivenOp))
    return std::any_cast<const std::function<std::unique_ptr<Op>()>&>(given->value)();
  const OpDef* const definition = find_step_op(node);
  if (definition == nullptr) fail("operator {} is not supported", qualified_op(node));
  return make_op(*definition, node);
}

void give_op(Node& node, std::function<std::unique_ptr<Op>()> make) {
  node.attributes[kGivenOp] = Payload{std::move(make)};
}

Program::Program(const Graph& graph, const std::vector<std::string>& captured) {
  ValueNumbers numbers;
  for (const ValueInfo& input : graph.inputs) inputs.push_back(numbers.define(input.name));
  for (const std::string& name : captured) inputs.push_back(numbers.define(name));
  for (const auto& [name, constant] : graph.constants) {
    constants.emplace_back(numbers.define(name), constant.load());
  }
  for (const Node& node : graph.nodes) {
    steps.push_back(with_context(describe(node), [&] { return make_step(node, numbers); }));
  }
  for (const ValueInfo& output : graph.outputs) outputs.push_back(numbers.find(output.name));
  value_count = numbers.count();
  mark_settled_steps(*this);
  mark_lifetimes(*this);
}

}  // namespace bitwright

#include "runtime/residency/step_weights.h"

#include "ops/packed_matrix.h"
#include "runtime/execute/program.h"
#include "runtime/lower/passes.h"
#include "runtime/residency/table_rows.h"

namespace bitwright {
namespace {

const PackedMatrix* lookup_table(const Node& node) { return step_payload<PackedMatrix>(node, "table"); }

// Collects a step's `kind` and `stored_bytes`.
struct StepOutline {
  void add(const std::optional<Constant>& constant) {
    if (!constant) return add_word("none");
    add_word(text("{} {} {}", to_string(constant->type()), constant->has_rows(), constant->has_columns()));
    bytes += constant_bytes(*constant);
  }

  void add(const WindowAttributes& window) {
    for (const Shape& sizes : {window.strides, window.dilations, window.pads, window.output_shape})
      add_word(to_string(sizes));
  }

  void add(const LayerSpec& spec) {
    add(spec.weights.values);
    add(spec.weights.scales);
    add(spec.weights.zero_points);
    add(spec.window);
    if (spec.max_pool) add(*spec.max_pool);
    add_word(to_string(spec.result_sizes));
    add_word(to_string(Shape{static_cast<Index>(spec.kind), spec.weights.output_axis, spec.groups,
                             static_cast<Index>(spec.input_mode), static_cast<Index>(spec.arithmetic.device),
                             spec.gating ? 1 : 0, static_cast<Index>(spec.output_dtype)}));
    add_word(to_string(spec.input_format));
  }

  void add(const PackedMatrix& table) {
    add_word(to_string(table.format));
    for (const std::optional<Constant>& part : table.parts) add(part);
  }

  void add_attributes(const Node& node) {
    for (const auto& [key, attribute] : node.attributes) {
      if (const Index* const number = std::get_if<Index>(&attribute)) {
        add_word(text("{}={}", key, *number));
      } else if (!std::holds_alternative<float>(attribute)) {
        add_word(join(node.outputs));  // which makes it a kind of its own
      }
    }
  }

  void add_word(const std::string& word) { kind += word + ';'; }

  std::string kind;
  std::uint64_t bytes = 0;
};

}  // namespace

bool packs_weights(const Node& node) { return layer_spec(node) != nullptr || lookup_table(node) != nullptr; }

LoadedStep::LoadedStep(const Node& node, const std::vector<BoundConstant>& constants)
    : op_(make_step_op(node)) {
  for (const BoundConstant& bound : constants) constants_.emplace_back(bound.input, bound.constant.load());
}

std::shared_ptr<LoadedStep::Binding> LoadedStep::bind(const std::shared_ptr<const void>& user,
                                                      std::span<const Tensor* const> inputs,
                                                      const RunContext& context) {
  std::unique_lock lock(mutex_);
  std::erase_if(bindings_, [](const auto& old) { return old->user.expired(); });
  lock.unlock();
  auto binding = std::make_shared<Binding>();
  binding->step = this;
  binding->user = user;
  binding->inputs.assign(inputs.begin(), inputs.end());
  for (const auto& [input, tensor] : constants_) binding->inputs[input] = &tensor;
  const FloatScope as_when_prepared(Denormals::kept);  // a step that was evicted is bound again as it runs
  Inputs in(binding->inputs, context, binding->state);
  binding->prepared = op_->prepare(in);
  binding->values_used = in.values_used();
  lock.lock();
  return bindings_.emplace_back(std::move(binding));
}

StepWeights::StepWeights(Node step, std::vector<BoundConstant> bound, int in_graph)
    : node(std::move(step)), constants(std::move(bound)), graph(in_graph) {
  StepOutline outline{node.op};
  if (const LayerSpec* const spec = layer_spec(node)) {
    outline.add(*spec);
  } else if (const PackedMatrix* const table = lookup_table(node)) {
    outline.add(*table);
    by_rows = gather_by_rows(*table);
  } else {
    outline.add_attributes(node);
  }
  for (const BoundConstant& each : constants) {
    outline.add_word(text("{} {}", each.input, each.readers));
    outline.add(each.constant);
  }
  const bool gathers_rows = node.is("Gather") && node.get<Index>("axis", 0) == 0;
  if (gathers_rows && constants.size() == 1 && constants[0].input == 0)
    by_rows = gather_by_rows(constants[0].constant, 1);
  kind = std::move(outline.kind);
  stored_bytes = outline.bytes;
}

}  // namespace bitwright

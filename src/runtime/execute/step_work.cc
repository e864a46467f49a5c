#include "runtime/execute/step_work.h"

#include <algorithm>
#include <set>

#include "base/dtype.h"

namespace bitwright {
namespace {

// These read only as much of their first input as they write.
bool picks_from_first_input(const std::string& op) { return op.starts_with("Gather") || op == "Slice"; }

}  // namespace

void describe_work(const Program::Step& step, const Prepared& prepared, std::span<const Tensor* const> inputs,
                   detail::StepTime& record) {
  if (!prepared.outputs.empty()) record.shape = prepared.outputs[0].shape;
  if (!prepared.run) return;  // a view moves nothing, and what control flow moves is not known here
  constexpr std::array kOperands = {"f32", "bf16", "int16", "int8"};  // by Work::Unit
  for (std::size_t i = 0; i < kOperands.size(); ++i) {
    if (prepared.work.operations[i] > 0) record.operations[kOperands[i]] = prepared.work.operations[i];
  }
  record.weight_bytes = static_cast<std::uint64_t>(prepared.work.weight_bytes);
  std::size_t written = 0;
  for (const TensorType& output : prepared.outputs)
    written += byte_size(output.dtype, element_count(output.shape));
  record.activation_bytes = written;
  std::set<const Tensor*> counted = {nullptr};  // an attention reads Q, K and V from one merged tensor
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!counted.insert(inputs[i]).second) continue;
    const bool picks = i == 0 && picks_from_first_input(step.op_name);
    record.activation_bytes += picks ? std::min(written, inputs[i]->byte_size()) : inputs[i]->byte_size();
  }
}

}  // namespace bitwright

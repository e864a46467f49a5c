#include "runtime/residency/activations.h"

#include <algorithm>

#include "runtime/execute/runtime_ops.h"
#include "runtime/residency/streamed_op.h"

namespace bitwright {
namespace {

// Settled results up to this size are computed, since later shapes may follow from them.
constexpr std::uint64_t kLargestShapeValue = 1 << 12;

// The blocks of execution.h, as sizes.
class BlockSizes {
 public:
  static constexpr int kNone = -1;

  int take(std::uint64_t bytes) {
    // The smallest free block that fits; failing that, the largest free one.
    const auto rank = [&](const Block& block) {
      const bool fits = block.bytes >= bytes;
      return std::tuple(block.users > 0, !fits, fits ? block.bytes : bytes - block.bytes);
    };
    auto best = std::ranges::min_element(blocks_, {}, rank);
    if (best == blocks_.end() || best->users > 0) best = blocks_.emplace(blocks_.end());
    if (best->bytes < bytes) best->bytes = std::max(bytes, best->bytes + best->bytes / 4);
    return share(static_cast<int>(best - blocks_.begin()));
  }
  int share(int block) {
    if (block != kNone) ++blocks_[block].users;
    return block;
  }
  void release(int block) {
    if (block != kNone) --blocks_[block].users;
  }
  std::uint64_t total() const {
    std::uint64_t sum = 0;
    for (const Block& block : blocks_) sum += block.bytes;
    return sum;
  }

 private:
  struct Block {
    std::uint64_t bytes = 0;
    int users = 0;
  };
  std::vector<Block> blocks_;
};

class Rehearsal {
 public:
  Rehearsal(const Program& program, ThreadPool& pool)
      : program_(program), pool_(pool), values_(program.value_count) {
    for (const auto& [value, tensor] : program.constants) values_[value].tensor = tensor;
  }

  /// For a program whose outputs go to a caller, who may hold one run's while the next makes its own.
  std::uint64_t bytes_with_results(std::span<const Tensor> inputs) {
    for (const int value : program_.outputs) values_[value].is_result = true;
    for (const Tensor& result : run(inputs))
      lasting_ += result.dtype() != DType::undefined ? result.byte_size() * 9 / 4 : 0;
    return bytes();
  }

 private:
  struct Value {
    Tensor tensor;  // of undefined type if it is not known; mostly without elements
    int block = BlockSizes::kNone;
    bool is_result = false;
  };
  struct Outline {
    std::vector<TensorType> outputs;
    std::uint64_t scratch_bytes;
    bool is_view;
  };

  std::uint64_t bytes() const { return blocks_.total() + scratch_ + lasting_; }

  // Returns the outputs.
  std::vector<Tensor> run(std::span<const Tensor> inputs) {
    for (std::size_t i = 0; i < inputs.size(); ++i) values_[program_.inputs[i]].tensor = inputs[i];
    for (const Program::Step& step : program_.steps) {
      try {
        rehearse(step);
      } catch (const ValueUnknown&) {  // NOLINT(bugprone-empty-catch): its results stay unknown
      } catch (const Error&) {         // NOLINT(bugprone-empty-catch): the run itself will say
      }
      for (const int value : step.releases)
        blocks_.release(std::exchange(values_[value].block, BlockSizes::kNone));
    }
    return tensors_of(program_.outputs);
  }

  std::vector<Tensor> tensors_of(const std::vector<int>& values) const {
    std::vector<Tensor> tensors;
    tensors.reserve(values.size());
    for (const int value : values)
      tensors.push_back(value == Program::kOmitted ? Tensor() : values_[value].tensor);
    return tensors;
  }

  void rehearse_bodies(const Program::Step& step, const ControlFlow& op) {
    const auto rehearse_body = [&](const Program& body, std::span<const Tensor> inputs) {
      Rehearsal inner(body, pool_);
      std::vector<Tensor> outputs = inner.run(inputs);
      lasting_ += inner.bytes();
      return outputs;
    };
    const ControlFlow::Rehearsed whole = op.rehearse(tensors_of(step.inputs), rehearse_body);
    lasting_ += whole.own_bytes;
    for (std::size_t i = 0; i < std::min(step.outputs.size(), whole.outputs.size()); ++i)
      values_[step.outputs[i]].tensor = whole.outputs[i];
  }

  void rehearse(const Program::Step& step) {
    if (const auto* const op = dynamic_cast<const ControlFlow*>(step.op.get()))
      return rehearse_bodies(step, *op);
    std::vector<const Tensor*> inputs;
    bool has_elements = true;
    for (const int value : step.inputs) {
      const Tensor* const input =
          inputs.emplace_back(value == Program::kOmitted ? nullptr : &values_[value].tensor);
      if (input != nullptr && input->dtype() == DType::undefined) return;
      has_elements &= input == nullptr || input->bytes() != nullptr;
    }
    const Outline outline = outline_of(step, inputs);
    if (step.elements_needed) scratch_ = std::max(scratch_, outline.scratch_bytes);
    std::uint64_t bytes = 0;
    for (std::size_t i = 0; i < outline.outputs.size(); ++i) bytes += place(step, outline, i);
    if (!step.settled || bytes > kLargestShapeValue || !(has_elements || step.reads_shape_only)) return;
    const std::vector<Tensor> results = evaluate(*step.op, inputs);
    for (std::size_t i = 0; i < step.outputs.size(); ++i) values_[step.outputs[i]].tensor = results.at(i);
  }

  // Preparing a step loads its weights, so one answers for all of its kind.
  Outline outline_of(const Program::Step& step, const std::vector<const Tensor*>& inputs) {
    const auto prepare = [&] {
      const RunContext context{pool_};
      std::any state;
      Inputs in(inputs, context, state);
      const Prepared prepared = step.op->prepare(in);
      return Outline{prepared.outputs, prepared.scratch_bytes, prepared.is_view()};
    };
    const auto* const streamed = dynamic_cast<const StreamedOp*>(step.op.get());
    if (streamed == nullptr) return prepare();
    std::string key = streamed->weights().kind;
    for (const Tensor* input : inputs) key += input != nullptr ? to_string(type_of(*input)) : "-";
    const auto found = outlines_.find(key);
    return found != outlines_.end() ? found->second : outlines_[key] = prepare();
  }

  // Returns the output's size.
  std::uint64_t place(const Program::Step& step, const Outline& outline, std::size_t i) {
    const Tensor result(outline.outputs[i].dtype, outline.outputs[i].shape, nullptr);
    const std::uint64_t bytes = result.byte_size();
    if (i >= step.outputs.size()) {
      lasting_ += bytes;
      return bytes;
    }
    Value& value = values_[step.outputs[i]];
    value.tensor = result;
    if (!step.elements_needed) return bytes;
    if (outline.is_view) {
      value.block = blocks_.share(values_[step.inputs[0]].block);
    } else if (step.settled) {
      lasting_ += bytes;
    } else if (!value.is_result) {
      value.block = blocks_.take(bytes);
    }
    return bytes;
  }

  const Program& program_;
  ThreadPool& pool_;
  std::vector<Value> values_;
  std::map<std::string, Outline> outlines_;
  BlockSizes blocks_;
  std::uint64_t scratch_ = 0;
  std::uint64_t lasting_ = 0;
};

}  // namespace

std::uint64_t activation_bytes(const Program& program, const std::vector<TensorType>& inputs,
                               ThreadPool& pool) {
  std::vector<Tensor> tensors;
  tensors.reserve(inputs.size());
  for (const TensorType& type : inputs) tensors.emplace_back(type.dtype, type.shape, nullptr);
  return Rehearsal(program, pool).bytes_with_results(tensors);
}

}  // namespace bitwright

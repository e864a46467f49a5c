#include "runtime/residency/activations.h"

#include <algorithm>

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
    for (const int value : program.outputs) values_[value].is_output = true;
  }

  std::uint64_t run(const std::vector<TensorType>& inputs) {
    for (std::size_t i = 0; i < inputs.size(); ++i)
      values_[program_.inputs[i]].tensor = Tensor(inputs[i].dtype, inputs[i].shape, nullptr);
    for (const Program::Step& step : program_.steps) {
      try {
        rehearse(step);
      } catch (const ValueUnknown&) {  // NOLINT(bugprone-empty-catch): its results stay unknown
      } catch (const Error&) {         // NOLINT(bugprone-empty-catch): the run itself will say
      }
      for (const int value : step.releases)
        blocks_.release(std::exchange(values_[value].block, BlockSizes::kNone));
    }
    // The caller may hold one run's results while the next makes its own.
    for (const int value : program_.outputs) lasting_ += values_[value].tensor.byte_size() * 9 / 4;
    return blocks_.total() + scratch_ + lasting_;
  }

 private:
  struct Value {
    Tensor tensor;  // of undefined type if it is not known; mostly without elements
    int block = BlockSizes::kNone;
    bool is_output = false;
  };
  struct Outline {
    std::vector<TensorType> outputs;
    std::uint64_t scratch_bytes;
    bool is_view;
  };

  void rehearse(const Program::Step& step) {
    if (step.op_name == "If" || step.op_name == "Loop" || step.op_name == "Scan") return;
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
    } else if (!value.is_output) {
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
  return Rehearsal(program, pool).run(inputs);
}

}  // namespace bitwright

// RNN, GRU and LSTM. The inputs' share of the gates is one product over all time steps; each step then adds
// the hidden state's share. Weights are packed when the step is prepared.
#include <algorithm>
#include <limits>

#include "kernels/gemm/gemm.h"
#include "ops/operands.h"
#include "ops/registry.h"
#include "ops/work.h"

namespace bitwright {
namespace {

constexpr std::size_t kInputWeights = 1;
constexpr std::size_t kHiddenWeights = 2;
constexpr std::size_t kBiases = 3;
constexpr std::size_t kLengths = 4;
constexpr std::size_t kInitialHidden = 5;
constexpr std::size_t kInitialCell = 6;
constexpr std::size_t kPeepholes = 7;

enum class Cell : std::uint8_t { plain, gru, lstm };
enum class Direction : std::uint8_t { forward, reverse, bidirectional };

/// What the attributes say.
struct Settings {
  Cell cell;
  Direction direction;
  bool batch_first;
  bool linear_before_reset;  ///< GRU only
  bool input_forget;         ///< LSTM only
  std::optional<float> clip;
  std::vector<Activation>
      activations;  ///< ONNX's f, g and h, as far as the cell has them, for each direction

  Index directions() const { return direction == Direction::bidirectional ? 2 : 1; }
  Index gates() const { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1; }
  Index activations_each() const { return cell == Cell::lstm ? 3 : cell == Cell::gru ? 2 : 1; }
};

std::vector<Activation> read_activations(Attributes& attributes, const Settings& settings) {
  using Kind = Activation::Kind;
  std::vector<std::string> defaults;
  for (Index i = 0; i < settings.directions() * settings.activations_each(); ++i) {
    const bool is_gate = settings.cell != Cell::plain && i % settings.activations_each() == 0;
    defaults.emplace_back(is_gate ? "Sigmoid" : "Tanh");
  }
  const auto names = attributes.get<std::vector<std::string>>("activations", defaults);
  if (names.size() < defaults.size())
    fail("{} activations are needed, found {}", defaults.size(), names.size());

  // Each function that has a parameter takes the next one in the list.
  auto alphas = attributes.get<std::vector<float>>("activation_alpha", {});
  auto betas = attributes.get<std::vector<float>>("activation_beta", {});
  const auto take = [](std::vector<float>& values, float otherwise) {
    if (values.empty()) return otherwise;
    const float value = values.front();
    values.erase(values.begin());
    return value;
  };
  const auto parse = [&](const std::string& name) -> Activation {
    if (name == "Sigmoid") return {Kind::sigmoid};
    if (name == "Tanh") return {Kind::tanh};
    if (name == "Relu") return {Kind::clamp, 0, std::numeric_limits<float>::infinity()};
    if (name == "LeakyRelu") return {Kind::leaky_relu, take(alphas, 0.01F)};
    if (name == "HardSigmoid") return {Kind::hard_sigmoid, take(alphas, 0.2F), take(betas, 0.5F)};
    fail(R"(activation "{}" is not supported; use Sigmoid, Tanh, Relu, LeakyRelu or HardSigmoid)", name);
  };
  std::vector<Activation> activations;
  for (const std::string& name : names) activations.push_back(parse(name));
  return activations;
}

struct Extents {
  Index steps;
  Index batch;
  Index hidden;
};

/// One direction's weights, and its pass over the sequence.
class Sweep {
 public:
  Sweep(const Settings& settings, Extents extents, Index direction, Inputs& in, ScratchLayout& scratch)
      : settings_(&settings),
        direction_(direction),
        steps_(extents.steps),
        batch_(extents.batch),
        hidden_(extents.hidden),
        width_(settings.gates() * hidden_),
        from_inputs_(pack(in, kInputWeights, 0, width_, steps_ * batch_)),
        from_state_(pack(in, kHiddenWeights, 0, resets_first() ? 2 * hidden_ : width_, batch_)),
        projected_(scratch.add<float>(element_count(Shape{steps_, batch_, width_}))),
        gates_(scratch.add<float>(batch_ * width_)),
        state_(scratch.add<float>(batch_ * hidden_)),
        memory_(scratch.add<float>(batch_ * hidden_)) {
    if (resets_first()) from_reset_state_ = pack(in, kHiddenWeights, 2 * hidden_, hidden_, batch_);
    work_ = scratch.add<std::byte>(
        static_cast<Index>(std::max({from_inputs_.gemm.scratch_bytes(), from_state_.gemm.scratch_bytes(),
                                     from_reset_state_ ? from_reset_state_->gemm.scratch_bytes() : 0})));
  }

  void run(const Call& call) const {
    load_state(call, kInitialHidden, state_.in(call));
    load_state(call, kInitialCell, memory_.in(call));
    project_inputs(call);
    const bool backwards = direction_ == 1 || settings_->direction == Direction::reverse;
    for (Index i = 0; i < steps_; ++i) advance(call, backwards ? steps_ - 1 - i : i);
    store_state(call, state_.in(call), 1);
    if (settings_->cell == Cell::lstm) store_state(call, memory_.in(call), 2);
  }

 private:
  struct Layer {
    PackedWeights weights;
    Gemm gemm;
  };

  /// Whether this is a GRU whose reset gate scales the state before its product, which then has to wait.
  bool resets_first() const { return settings_->cell == Cell::gru && !settings_->linear_before_reset; }

  Layer pack(Inputs& in, std::size_t input, Index first_column, Index columns, Index rows) const {
    const Index depth = in.shape(input)[2];
    const float* const weights =
        in.value(input).values<float>().data() + (direction_ * width_ + first_column) * depth;
    return {{{weights, depth, 1}, columns, depth},
            {float_kernel(), {std::max<Index>(rows, 1), columns, depth}, in.threads()}};
  }

  /// `y`'s rows are `width_` apart.
  void multiply(const Call& call, const Layer& layer, const float* x, const float* bias, float* y) const {
    const Product product{
        .left = {.data = reinterpret_cast<const std::byte*>(x), .stride = layer.weights.depth()},
        .weights = &layer.weights,
        .epilogue = {.bias = bias, .output = {reinterpret_cast<std::byte*>(y), width_}}};
    layer.gemm.run([&](Index) { return product; }, call.pool, work_.in(call));
  }

  const float* biases(const Call& call, bool of_state) const {
    const float* const all = call.in<float>(kBiases);
    return all == nullptr ? nullptr : all + (2 * direction_ + (of_state ? 1 : 0)) * width_;
  }

  void project_inputs(const Call& call) const {
    if (steps_ > 0) multiply(call, from_inputs_, call.in<float>(0), biases(call, false), projected_.in(call));
  }

  Index length_of(const Call& call, Index sample) const {
    const IndexReader lengths(call, kLengths);
    const Index length = lengths.is_given() ? lengths[sample] : steps_;
    if (length < 0 || length > steps_) fail("sequence length {} is not from 0 to {}", length, steps_);
    return length;
  }

  Index state_offset(Index sample) const {
    return (settings_->batch_first ? sample * settings_->directions() + direction_
                                   : direction_ * batch_ + sample) *
           hidden_;
  }

  void load_state(const Call& call, std::size_t input, float* state) const {
    std::fill_n(state, batch_ * hidden_, 0.0F);
    for (Index sample = 0; sample < batch_ && call.in(input) != nullptr; ++sample) {
      std::copy_n(call.in<float>(input) + state_offset(sample), hidden_, state + sample * hidden_);
    }
  }

  void store_state(const Call& call, const float* state, std::size_t output) const {
    for (Index sample = 0; sample < batch_; ++sample) {
      std::copy_n(state + sample * hidden_, hidden_, call.out<float>(output) + state_offset(sample));
    }
  }

  /// One sample's rows at one time step.
  struct Rows {
    const float* projected;
    float* gates;  ///< the state's share, at first
    float* state;
    float* memory;  ///< an LSTM's cell state; a GRU's state after the reset gate
  };

  Rows rows_at(const Call& call, Index time, Index sample) const {
    const Index row = settings_->batch_first ? sample * steps_ + time : time * batch_ + sample;
    return {projected_.in(call) + row * width_, gates_.in(call) + sample * width_,
            state_.in(call) + sample * hidden_, memory_.in(call) + sample * hidden_};
  }

  // A sample that has ended, or that a backward sweep has not reached, keeps its state and gives zeros.
  void advance(const Call& call, Index time) const {
    const float* const bias = biases(call, true);
    multiply(call, from_state_, state_.in(call), bias, gates_.in(call));
    if (resets_first()) {
      for (Index sample = 0; sample < batch_; ++sample) open_gru_gates(rows_at(call, time, sample));
      multiply(call, *from_reset_state_, memory_.in(call), bias == nullptr ? nullptr : bias + 2 * hidden_,
               gates_.in(call) + 2 * hidden_);
    }
    const Index directions = settings_->directions();
    call.pool.run_ranges(batch_, grain_for(2 * width_), [&](Index begin, Index end) {
      for (Index sample = begin; sample < end; ++sample) {
        const Index row = settings_->batch_first ? (sample * steps_ + time) * directions + direction_
                                                 : (time * directions + direction_) * batch_ + sample;
        float* const y = call.out<float>(0) + row * hidden_;
        if (time < length_of(call, sample)) {
          const Rows rows = rows_at(call, time, sample);
          update(call, rows);
          std::copy_n(rows.state, hidden_, y);
        } else {
          std::fill_n(y, hidden_, 0.0F);
        }
      }
    });
  }

  void update(const Call& call, const Rows& rows) const {
    if (settings_->cell == Cell::lstm) {
      const float* const peepholes = call.in<float>(kPeepholes);
      update_lstm(rows, peepholes == nullptr ? nullptr : peepholes + 3 * direction_ * hidden_);
    } else if (settings_->cell == Cell::gru) {
      update_gru(rows);
    } else {
      combine(Operation::add, rows.gates, rows.projected, rows.state, hidden_);
      clip_and_activate(0, rows.state, hidden_);
    }
  }

  static void combine(Operation op, const float* a, const float* b, float* y, Index n) {
    vector_kernels().combine(op, a, 1, b, 1, y, n);
  }

  const Activation& activation(Index number) const {
    return settings_->activations[direction_ * settings_->activations_each() + number];
  }

  void clip_and_activate(Index number, float* x, Index n) const {
    const auto activate = vector_kernels().activate;
    if (const std::optional<float> clip = settings_->clip)
      activate({Activation::Kind::clamp, -*clip, *clip}, x, x, n);
    activate(activation(number), x, x, n);
  }

  // The gates are, in order: update, reset, candidate.
  void open_gru_gates(const Rows& rows) const {
    combine(Operation::add, rows.gates, rows.projected, rows.gates, 2 * hidden_);
    clip_and_activate(0, rows.gates, 2 * hidden_);
    float* const candidate = rows.gates + 2 * hidden_;
    combine(Operation::multiply, rows.gates + hidden_, resets_first() ? rows.state : candidate,
            resets_first() ? rows.memory : candidate, hidden_);
  }

  void update_gru(const Rows& rows) const {
    if (!resets_first()) open_gru_gates(rows);
    const Index n = hidden_;
    const float* const keep = rows.gates;
    float* const candidate = rows.gates + 2 * n;
    combine(Operation::add, candidate, rows.projected + 2 * n, candidate, n);
    clip_and_activate(1, candidate, n);
    for (Index i = 0; i < n; ++i) rows.state[i] = (1 - keep[i]) * candidate[i] + keep[i] * rows.state[i];
  }

  // The gates are, in order: input, output, forget, candidate. The first three have peepholes.
  void update_lstm(const Rows& rows, const float* peepholes) const {
    const Index n = hidden_;
    const auto open = [&](Index number) {
      float* const gate = rows.gates + number * n;
      if (peepholes != nullptr) {
        for (Index i = 0; i < n; ++i) gate[i] += peepholes[number * n + i] * rows.memory[i];
      }
      clip_and_activate(0, gate, n);
      return gate;
    };
    combine(Operation::add, rows.gates, rows.projected, rows.gates, width_);
    const float* const input = open(0);
    float* const forget = open(2);
    for (Index i = 0; i < n && settings_->input_forget; ++i) forget[i] = 1 - input[i];
    float* const candidate = rows.gates + 3 * n;
    clip_and_activate(1, candidate, n);
    for (Index i = 0; i < n; ++i) rows.memory[i] = forget[i] * rows.memory[i] + input[i] * candidate[i];
    vector_kernels().activate(activation(2), rows.memory, rows.state, n);
    combine(Operation::multiply, rows.state, open(1), rows.state, n);
  }

  const Settings* settings_;
  Index direction_;
  Index steps_;
  Index batch_;
  Index hidden_;
  Index width_;  // of all the gates
  Layer from_inputs_;
  Layer from_state_;
  std::optional<Layer> from_reset_state_;
  ScratchLayout::Part<float> projected_;
  ScratchLayout::Part<float> gates_;
  ScratchLayout::Part<float> state_;
  ScratchLayout::Part<float> memory_;
  ScratchLayout::Part<std::byte> work_;
};

class Recurrent final : public Op {
 public:
  Recurrent(Attributes& attributes, Cell cell)
      : settings_{cell,
                  enum_attribute<Direction>(attributes, "direction", {"forward", "reverse", "bidirectional"}),
                  attributes.flag("layout"),
                  cell == Cell::gru && attributes.flag("linear_before_reset"),
                  cell == Cell::lstm && attributes.flag("input_forget"),
                  attributes.find<float>("clip")},
        hidden_(attributes.find<Index>("hidden_size")) {
    if (settings_.clip && *settings_.clip <= 0) fail("clip must be positive, found {}", *settings_.clip);
    settings_.activations = read_activations(attributes, settings_);
  }

  Prepared prepare(Inputs& in) const override {
    const Extents extents = check(in);
    const Index directions = settings_.directions();
    const Shape sequence = settings_.batch_first
                               ? Shape{extents.batch, extents.steps, directions, extents.hidden}
                               : Shape{extents.steps, directions, extents.batch, extents.hidden};
    Prepared prepared{{{DType::f32, sequence}}};
    prepared.outputs.resize(settings_.cell == Cell::lstm ? 3 : 2, {DType::f32, state_shape(extents)});
    prepared.work = work_of_products(Lane::f32, {extents.steps, extents.batch, in.count(1) + in.count(2)});
    std::vector<Sweep> sweeps;
    try {
      for (Index direction = 0; direction < directions; ++direction) {
        ScratchLayout scratch;  // one sweep ends before the next begins
        sweeps.emplace_back(settings_, extents, direction, in, scratch);
        prepared.scratch_bytes = scratch.bytes();
      }
    } catch (const ValueUnknown&) {
      // Only the types are wanted, and the weights do not decide those.
      prepared.run = [](const Call& /*call*/) { throw ValueUnknown(); };
      return prepared;
    }
    prepared.run = [sweeps = std::move(sweeps)](const Call& call) {
      for (const Sweep& sweep : sweeps) sweep.run(call);
    };
    return prepared;
  }

 private:
  Shape state_shape(Extents extents) const {
    return settings_.batch_first ? Shape{extents.batch, settings_.directions(), extents.hidden}
                                 : Shape{settings_.directions(), extents.batch, extents.hidden};
  }

  Extents check(const Inputs& in) const {
    for (std::size_t i = 0; i < in.size(); ++i) in.require_dtype(i, i == kLengths ? DType::i32 : DType::f32);
    require_rank(in, 0, 3);
    require_rank(in, kHiddenWeights, 3);
    const Shape& x = in.shape(0);
    const Index hidden = positive(in.shape(kHiddenWeights)[2], "the hidden size");
    if (hidden_ && *hidden_ != hidden)
      fail("hidden_size is {}, but the weights are for {}", *hidden_, hidden);
    const Extents extents{x[settings_.batch_first ? 1 : 0], x[settings_.batch_first ? 0 : 1], hidden};
    const Index directions = settings_.directions();
    const Index width = settings_.gates() * hidden;
    require_shape(in, kInputWeights, {directions, width, positive(x[2], "the input size")});
    require_shape(in, kHiddenWeights, {directions, width, hidden});
    require_shape(in, kBiases, {directions, 2 * width});
    require_shape(in, kLengths, {extents.batch});
    require_shape(in, kInitialHidden, state_shape(extents));
    require_shape(in, kInitialCell, state_shape(extents));
    require_shape(in, kPeepholes, {directions, 3 * hidden});
    return extents;
  }

  Settings settings_;
  std::optional<Index> hidden_;
};

}  // namespace

std::vector<OpDef> recurrent_ops() {
  return {
      {"RNN", make<Recurrent, Cell::plain>, 3, 6},
      {"GRU", make<Recurrent, Cell::gru>, 3, 6},
      {"LSTM", make<Recurrent, Cell::lstm>, 3, 8},
  };
}

}  // namespace bitwright

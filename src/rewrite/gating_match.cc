#include "rewrite/gating_match.h"

#include <algorithm>
#include <limits>

#include "graph/pattern.h"
#include "kernels/gemm/epilogue.h"
#include "ops/activation.h"

namespace bitwright {
namespace {

std::optional<Activation> clip_as_activation(const Editor& editor, const Node& node) {
  if (!node.is("Clip")) return std::nullopt;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const std::optional<double> low = node.has_input(1) ? number_in(editor, node.inputs[1]) : -kInfinity;
  const std::optional<double> high = node.has_input(2) ? number_in(editor, node.inputs[2]) : kInfinity;
  if (!low || !high || !(*low <= *high)) return std::nullopt;
  return Activation{Activation::Kind::clamp, static_cast<float>(*low), static_cast<float>(*high)};
}

// x * sigmoid(x) and x * hard_sigmoid(x), which most exporters spell out.
std::optional<ActivationMatch> self_gating_after(const Editor& editor, const std::string& value) {
  const std::vector<const Node*>& readers = editor.readers(value);
  if (readers.size() != 2 || editor.is_output(value)) return std::nullopt;
  const bool gate_first = readers[1]->is("Mul");
  const Node& gate = *readers[gate_first ? 0 : 1];
  const Node* const product = readers[gate_first ? 1 : 0];
  const std::optional<Activation> function = activation_of(gate);
  if (!function || editor.sole_reader(gate.outputs[0], "Mul") != product) return std::nullopt;
  if (function->kind == Activation::Kind::sigmoid)
    return ActivationMatch{{Activation::Kind::silu, 1}, product};
  if (function->kind == Activation::Kind::hard_sigmoid && function->alpha == 1.0F / 6 &&
      function->beta == 0.5F)
    return ActivationMatch{{Activation::Kind::hard_swish}, product};
  return std::nullopt;
}

// `gate_at` and `value_at` give the channels that make each of `count` results.
Shape gated_order(Index count, FunctionRef<Index(Index)> gate_at, FunctionRef<Index(Index)> value_at) {
  Shape order;
  for (Index first = 0; first < count; first += kGatedRun) {
    const Index end = std::min(first + kGatedRun, count);
    for (Index i = first; i < end; ++i) order.push_back(gate_at(i));
    for (Index i = first; i < end; ++i) order.push_back(value_at(i));
  }
  return order;
}

// Gates and values that are the two halves of one tensor, or of each of the runs that it is cut into.
bool find_packed_source(const Editor& editor, const Channels& channels, GatingMatch& found) {
  const std::optional<ChannelRange> gate = channels.range(found.gate);
  const std::optional<ChannelRange> value = channels.range(found.value);
  if (!gate || !value) return false;
  const std::string& both = gate->source;
  const Index run = gate->count;
  const bool are_halves = channels.size(both) == 2 * run && gate->step == 1 && gate->first % run == 0 &&
                          *value == ChannelRange{both, run - gate->first, 1, run};
  const std::size_t readers = editor.producer(found.gate) == editor.producer(found.value) ? 1 : 2;
  if (!are_halves || editor.readers(both).size() != readers || editor.is_output(both)) return false;
  const std::string uncut = channels.before_cut(both);
  found.is_cut = !uncut.empty() && editor.sole_reader(uncut) != nullptr;
  found.sources = {found.is_cut ? uncut : both};
  found.order = gated_order(
      channels.size(found.sources[0]) / 2, [&](Index i) { return i / run * 2 * run + gate->first + i % run; },
      [&](Index i) { return i / run * 2 * run + value->first + i % run; });
  return true;
}

}  // namespace

std::optional<ActivationMatch> activation_after(const Editor& editor, const std::string& value) {
  const Node* const next = editor.sole_reader(value);
  if (next == nullptr) return self_gating_after(editor, value);
  if (!next->has_input(0) || next->inputs[0] != value) return std::nullopt;
  std::optional<Activation> activation = activation_of(*next);
  if (!activation) activation = clip_as_activation(editor, *next);
  return activation ? std::optional(ActivationMatch{*activation, next}) : std::nullopt;
}

std::optional<GatingMatch> match_gating(const Editor& editor, const KnownTypes& types, const Node& product) {
  if (!product.is("Mul")) return std::nullopt;
  const Channels channels(editor, types);
  for (const int side : {0, 1}) {
    const Node* const curve = editor.producer(product.inputs[side]);
    const std::string& value = product.inputs[1 - side];
    if (curve == nullptr || editor.sole_reader(product.inputs[side]) == nullptr ||
        editor.sole_reader(value) == nullptr) {
      continue;
    }
    for (const std::string& gate : curve->inputs) {
      const std::optional<ActivationMatch> function = activation_after(editor, gate);
      const Index count = channels.size(gate);
      if (!function || function->last != curve || count == 0 || channels.size(value) != count) continue;
      GatingMatch found{function->activation, gate, value};
      if (find_packed_source(editor, channels, found)) return found;
      found.sources = {gate, value};
      found.order = gated_order(count, [](Index i) { return i; }, [&](Index i) { return count + i; });
      return found;
    }
  }
  return std::nullopt;
}

}  // namespace bitwright

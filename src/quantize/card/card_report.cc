#include "quantize/card/card_report.h"

#include <algorithm>
#include <set>

#include "io/made_up.h"
#include "quantize/card/card_cost.h"
#include "quantize/plan/engine_warnings.h"

namespace bitwright {
namespace {

std::string gigabytes(Index bytes) {
  const auto size = static_cast<double>(bytes);
  return bytes >= 1'000'000'000 ? text("{:.2f} GB", size / 1e9) : text("{:.3g} MB", size / 1e6);
}

std::string device_name(const Arithmetic& arithmetic) {
  return std::get<std::string>(options_of(arithmetic).at("device"));
}

std::string ttnn_dtype(const Format& format) {
  return format.name == "bf16" ? "bfloat16" : format.has_blocks() ? format.name : "float32";
}

TtnnSettings ttnn_settings(const Annotation& annotation) {
  const Arithmetic& arithmetic = annotation.arithmetic;
  const Layer& layer = annotation.layer;
  const bool is_linear = layer.kernel == Layer::Kernel::linear;
  TtnnSettings settings{
      .role = layer.role,
      .activation_dtype = ttnn_dtype(annotation.activations),
      .output_dtype = ttnn_dtype(annotation.outputs),
      .math_fidelity = arithmetic.phases() == 1 ? "LoFi" : text("HiFi{}", arithmetic.phases()),
      .fp32_dest_acc_en = arithmetic.has_f32_accumulator(),
      .packer_l1_acc = !layer.weights.empty() && arithmetic.packer_l1_acc,
      .emulation = is_linear && !arithmetic.approximate ? "exact" : "approximate"};
  if (!layer.weights.empty()) settings.weight_dtype = ttnn_dtype(annotation.weights);
  if (layer.bias) settings.bias_dtype = ttnn_dtype(annotation.bias.value_or(find_format("f32")));
  if (arithmetic.k_block > 0) settings.k_block_tiles = arithmetic.k_block / kEngineTile;
  if (arithmetic.k_chunk > 0 && layer.weights.empty()) settings.k_chunk_size = arithmetic.k_chunk;
  return settings;
}

// Layers off the engine count too, as they are stored. A weight that several layers read alike counts once.
Index resident_bytes(const Annotations& annotations) {
  std::set<std::pair<const void*, Index>> counted;
  Index bytes = 0;
  for (const Annotation& each : annotations.layers) {
    if (each.layer.weights.empty()) continue;
    const Index size = card_weight_bytes(each);
    if (counted.emplace(each.layer.weights[0].constant.identity(), size).second) bytes += size;
  }
  return bytes;
}

class CardReporter {
 public:
  CardReporter(Card card, KnownTypes types, Index resident)
      : card_(std::move(card)), types_(std::move(types)) {
    report_.estimate = {.name = card_.name, .weight_bytes = resident, .allocated_bytes = resident};
  }

  void add(const Annotation& annotation) {
    // A module that is called twice is two layers.
    std::string name = annotation.layer.name;
    for (int i = 2; report_.settings.contains(name); ++i) name = text("{}#{}", annotation.layer.name, i);
    report_.settings[name] = ttnn_settings(annotation);
    if (annotation.arithmetic.device != card_.architecture)
      other_device_ = device_name(annotation.arithmetic);

    const std::optional<TileWork> work = count_tile_work(annotation.layer, types_);
    if (!work) return unknown_.push_back(name);
    const CardCost cost = estimate_cost(card_, *work, annotation);
    TenstorrentEstimate& total = report_.estimate;
    const Index moved = cost.weight_bytes + cost.activation_bytes;
    const Index allocated = total.weight_bytes + cost.activation_bytes;
    report_.layer_estimates.push_back(
        {name, cost.cycles, moved, cost.weight_bytes, allocated, card_.memory - allocated});
    total.cycles += cost.cycles;
    total.bytes_moved += moved;
    total.allocated_bytes = std::max(total.allocated_bytes, allocated);
  }

  TenstorrentReport finish(const std::string& inputs, std::vector<std::string>& warnings) && {
    TenstorrentEstimate& total = report_.estimate;
    total.free_bytes = card_.memory - total.allocated_bytes;
    if (total.free_bytes < 0) {
      warnings.push_back(
          text("the model is too large for {}: it needs an estimated {}, and the device has {}", card_.name,
               gigabytes(total.allocated_bytes), gigabytes(card_.memory)));
    }
    if (!unknown_.empty()) {
      warnings.push_back(text("the estimate leaves out {}, whose shapes are known only as the model runs",
                              first_and_count(unknown_)));
    }
    if (!other_device_.empty()) {
      warnings.push_back(text("the estimate is for {}, but the plan has layers compute as {} does",
                              card_.name, other_device_));
    }
    report_.notes = {
        "Nothing was checked on a card.",
        "Exact against the vendor's simulator: formats, tile products, L1 accumulation and the bias add. A "
        "linear layer is exact only if the card uses the same K block and kernel.",
        "Approximate: attention, a convolution's order of summing, and layers in the approximate mode. "
        "Norms, "
        "activations, gates, residuals and layers off the engine run in float32.",
        text("Cycles, bytes and memory are an estimate for {} at {:g} MHz, of the layers on the engine, with "
             "{}.",
             card_.name, card_.clock / 1e6, inputs)};
    return std::move(report_);
  }

 private:
  Card card_;
  KnownTypes types_;
  TenstorrentReport report_;
  std::vector<std::string> unknown_;
  std::string other_device_;
};

}  // namespace

std::optional<Card> find_target(const std::string& target) {
  return names_card(target) ? std::optional(load_card(target)) : std::nullopt;
}

std::string fix_input_shapes(Graph& graph, TensorMap sample) {
  const auto is_free = [](const ValueInfo& input) {
    return input.shape &&
           !std::ranges::all_of(*input.shape, [](const Dimension& axis) { return axis.size.has_value(); });
  };
  const bool all_have_ranks =
      std::ranges::all_of(graph.inputs, [](const ValueInfo& input) { return input.shape.has_value(); });
  if (sample.empty() && all_have_ranks && std::ranges::any_of(graph.inputs, is_free))
    sample = make_up_inputs(graph.inputs, 0);
  std::vector<std::string> shapes;
  for (ValueInfo& input : graph.inputs) {
    if (const auto given = sample.find(input.name); given != sample.end()) {
      input.shape.emplace();
      for (const Index size : given->second.shape()) input.shape->push_back({size});
    }
    shapes.push_back(text("{} {}", input.name, to_string(input)));
  }
  constexpr std::size_t kMostListed = 4;  // a cache has dozens
  if (shapes.size() <= kMostListed) return join(shapes);
  return text("{} and {} more", join({shapes.begin(), shapes.begin() + kMostListed}),
              shapes.size() - kMostListed);
}

std::optional<TenstorrentReport> report_for_card(const Graph& graph, const Annotations& annotations,
                                                 const std::optional<Card>& target, const TensorMap& sample,
                                                 std::vector<std::string>& warnings) {
  const auto first = std::ranges::find_if(annotations.layers, runs_on_engine);
  if (first == annotations.layers.end()) {
    if (target)
      warnings.push_back(
          text("there is no estimate for {}, as the plan puts no layer on its engine", target->name));
    return std::nullopt;
  }
  Graph fixed = graph;
  const std::string inputs = fix_input_shapes(fixed, sample);
  CardReporter reporter(target ? *target : load_card(device_name(first->arithmetic)), infer_types(fixed),
                        resident_bytes(annotations));
  for (const Annotation& each : annotations.layers) {
    if (runs_on_engine(each)) reporter.add(each);
  }
  return std::move(reporter).finish(inputs, warnings);
}

}  // namespace bitwright

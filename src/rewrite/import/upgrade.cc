// Standard operators whose attributes, inputs or meaning changed between opsets 7 and 21. The other changes
// in those opsets add element types, or attributes whose defaults keep the old meaning.
#include <algorithm>
#include <array>
#include <charconv>

#include "rewrite/import/builder.h"
#include "rewrite/import/passes.h"

namespace bitwright::importing {
namespace {

void set_input(Node& node, std::size_t position, const Value& value) {
  if (node.has_input(position)) fail("input {} does not exist in this opset", position);
  node.inputs.resize(std::max(node.inputs.size(), position + 1));
  node.inputs[position] = value.name;
}

template <class T>
std::optional<T> take(Node& node, const std::string& key) {
  const T* const found = node.find<T>(key);
  std::optional<T> value = found != nullptr ? std::optional<T>(*found) : std::nullopt;
  node.attributes.erase(key);
  return value;
}

void move_ints(Builder& b, const std::string& key, std::size_t position) {
  const std::optional<Shape> values = take<Shape>(b.amend(), key);
  if (values && !values->empty()) set_input(b.amend(), position, b.ints(*values));
}

void move_real(Builder& b, const std::string& key, std::size_t position) {
  if (const auto value = take<float>(b.amend(), key)) {
    set_input(b.amend(), position, b.real(*value, b.input(0)));
  }
}

void move_axes(Builder& b) { move_ints(b, "axes", 1); }
void move_split(Builder& b) { move_ints(b, "split", 1); }

void count_split_outputs(Builder& b) {
  Node& node = b.amend();
  if (!node.has_input(1)) node.attributes.emplace("num_outputs", std::ssize(node.outputs));
}

void upgrade_slice(Builder& b) {
  move_ints(b, "starts", 1);
  move_ints(b, "ends", 2);
  move_ints(b, "axes", 3);
}

void upgrade_clip(Builder& b) {
  move_real(b, "min", 1);
  move_real(b, "max", 2);
}

void upgrade_pad(Builder& b) {
  move_ints(b, "pads", 1);
  move_real(b, "value", 2);
}

void upgrade_top_k(Builder& b) {
  if (const auto k = take<Index>(b.amend(), "k")) set_input(b.amend(), 1, b.ints({*k}));
}

void upgrade_dft(Builder& b) {
  set_input(b.amend(), 2, b.integer(take<Index>(b.amend(), "axis").value_or(1)));
}

void upgrade_scatter(Builder& b) { b.amend().op = "ScatterElements"; }

void upgrade_roi_align(Builder& b) {
  b.amend().attributes.emplace("coordinate_transformation_mode", "output_half_pixel");
}

void upgrade_grid_sample(Builder& b) {
  const auto mode = take<std::string>(b.amend(), "mode").value_or("bilinear");
  b.amend().attributes["mode"] = mode.starts_with("bi") ? mode.substr(2) : mode;
}

// Without a `training_mode` input nothing is dropped, whatever the ratio.
void drop_ratio(Builder& b) { b.amend().attributes.erase("ratio"); }

// The mask had the data's type.
void upgrade_dropout_mask(Builder& b) {
  b.attributes.ignore("ratio");
  const Value x = b.input(0);
  b.output(0, x);
  if (b.wants(1)) b.output(1, apply("Expand", {b.real(1, x), apply("Shape", {x})}));
}

// With `spatial` at 0 the statistics have the shape of a whole sample.
void upgrade_batch_norm_spatial(Builder& b) {
  if (b.attributes.flag("spatial", true)) {
    b.amend().attributes.erase("spatial");
    return;
  }
  b.attributes.ignore("momentum");  // for training
  const Value x = b.input(0);
  const Value variance = b.input(4) + b.real(b.attributes.get<float>("epsilon", 1e-5F), x);
  b.output(0, (x - b.input(3)) * (b.input(1) / apply("Sqrt", {variance})) + b.input(2));
}

// Before opset 14, asking for the statistics selects training.
void upgrade_batch_norm_outputs(Builder& b) {
  for (std::size_t i = 1; i < b.node().outputs.size(); ++i) {
    if (b.node().has_output(i)) fail("it is in training mode; export the model for inference");
  }
  b.amend().outputs.resize(1);
}

// The scale and bias had one entry for each group, and now have one for each channel.
void upgrade_group_norm(Builder& b) {
  const Value groups = b.ints({b.attributes.require<Index>("num_groups")});
  const Value shape = concat({groups, size_of(b.input(0), 1) / groups}, 0);
  for (const std::size_t i : {1, 2}) {
    const Value repeated = reshape(apply("Expand", {reshape(b.input(i), {-1, 1}), shape}), {-1});
    b.amend().inputs[i] = repeated.name;
  }
}

Value resize(const Value& x, const Value& scales, const std::string& mode, const std::string& rounding) {
  return apply(
      "Resize", {x, {}, scales},
      {{"mode", mode}, {"nearest_mode", rounding}, {"coordinate_transformation_mode", "asymmetric"}});
}

void upgrade_upsample(Builder& b) {
  const auto listed = b.attributes.find<std::vector<float>>("scales");
  const Value scales = listed ? b.constant(Tensor::from({std::ssize(*listed)}, *listed)) : b.input(1);
  const std::string mode = b.attributes.choice("mode", {"nearest", "linear", "bilinear"});
  b.output(0, resize(b.input(0), scales, mode == "nearest" ? mode : "linear", "floor"));
}

// The nearest sample was found by rounding down along an axis that grows, and up along one that shrinks.
void upgrade_resize_10(Builder& b) {
  const std::string mode = b.attributes.choice("mode", {"nearest", "linear"});
  const Value scales = b.input(1);
  const Tensor known = scales.constant() != nullptr ? scales.constant()->load() : Tensor();
  const bool only_grows =
      known.size() > 0 && std::ranges::all_of(known.values<float>(), [](float scale) { return scale >= 1; });
  if (mode == "linear" || only_grows) return b.output(0, resize(b.input(0), scales, mode, "floor"));
  const Value one = b.constant(Constant::scalar(1.0F));
  const Value shrunk = resize(b.input(0), apply("Min", {scales, one}), mode, "ceil");
  b.output(0, resize(shrunk, apply("Max", {scales, one}), mode, "floor"));
}

// An empty tensor stood for an omitted input. Rounding (x + 0.5) / scale down is rounding half_pixel's
// (x + 0.5) / scale - 0.5 to the nearest, with ties up.
void upgrade_resize_11(Builder& b) {
  Node& node = b.amend();
  for (const std::size_t i : {1, 2}) {
    const Constant* const constant = b.optional_input(i).constant();
    if (constant != nullptr && constant->size() == 0) node.inputs[i].clear();
  }
  if (node.has_input(3)) node.inputs[2].clear();
  if (node.get<std::string>("coordinate_transformation_mode", "") != "tf_half_pixel_for_nn") return;
  if (node.get<std::string>("mode", "nearest") != "nearest" ||
      node.get<std::string>("nearest_mode", "") != "floor") {
    fail(R"("tf_half_pixel_for_nn" is supported only with mode "nearest" and nearest_mode "floor")");
  }
  node.attributes["coordinate_transformation_mode"] = "half_pixel";
  node.attributes["nearest_mode"] = "round_prefer_ceil";
}

// Every input and output had a batch axis in front, so an outer Scan now walks that.
void upgrade_scan(Builder& b) {
  if (b.node().has_input(0)) fail("input sequence_lens is not supported");
  if (b.node().inputs.size() < 2) fail("input 1 is missing");
  Node& outer = b.amend();
  outer.inputs.erase(outer.inputs.begin());
  Node inner{.op = "Scan", .attributes = outer.attributes, .name = outer.name};
  if (const auto directions = take<Shape>(inner, "directions")) {
    inner.attributes["scan_input_directions"] = *directions;
  }
  Graph body;
  for (std::size_t i = 0; i < outer.inputs.size(); ++i) {
    body.inputs.push_back({inner.inputs.emplace_back(b.fresh_name("sample"))});
  }
  for (std::size_t i = 0; i < outer.outputs.size(); ++i) {
    body.outputs.push_back({inner.outputs.emplace_back(b.fresh_name("result"))});
  }
  body.nodes.push_back(std::move(inner));
  outer.attributes = {{"body", std::make_shared<const Graph>(std::move(body))},
                      {"num_scan_inputs", std::ssize(outer.inputs)}};
}

// Opset 29 changed this window's coefficients. The older form cannot spell its own, so the newer one does.
void spell_hamming_coefficients(Builder& b) {
  b.amend().attributes.try_emplace("alpha", 0.54F);
  b.amend().attributes.try_emplace("beta", 0.46F);
}

void mark_broadcast_mask(Builder& b) { b.amend().attributes[kBroadcastsMaskKey] = Index{1}; }

void mark_flattening(Builder& b) { b.amend().metadata[kFlattensKey] = "1"; }

// Their other contemporaries either are unchanged, or have attributes that are refused.
void refuse_ancient(Builder& /*b*/) {
  fail("its meaning before opset 7 is not supported; convert the model with onnx.version_converter");
}

struct Upgrade {
  std::string_view op;
  Index opset;  ///< the first in which the operator has the form that `apply` gives it
  void (*apply)(Builder&);
  Index since = 0;  ///< the first opset that needs it
};

// An operator's rows are in the order of their opsets.
constexpr auto kUpgrades = std::to_array<Upgrade>({
    {"Attention", 24, mark_broadcast_mask},
    {"BatchNormalization", 7, refuse_ancient},
    {"BatchNormalization", 9, upgrade_batch_norm_spatial},
    {"BatchNormalization", 14, upgrade_batch_norm_outputs},
    {"Clip", 11, upgrade_clip},
    {"DFT", 20, upgrade_dft},
    {"Dropout", 7, refuse_ancient},
    {"Dropout", 10, upgrade_dropout_mask},
    {"Dropout", 12, drop_ratio},
    {"GRU", 7, refuse_ancient},
    {"GridSample", 20, upgrade_grid_sample},
    {"GroupNormalization", 21, upgrade_group_norm},
    {"HammingWindow", kAnyNumber, spell_hamming_coefficients, 29},
    {"Hardmax", 13, mark_flattening},
    {"LSTM", 7, refuse_ancient},
    {"LogSoftmax", 13, mark_flattening},
    {"PRelu", 7, refuse_ancient},
    {"Pad", 11, upgrade_pad},
    {"RNN", 7, refuse_ancient},
    {"ReduceL1", 18, move_axes},
    {"ReduceL2", 18, move_axes},
    {"ReduceLogSum", 18, move_axes},
    {"ReduceLogSumExp", 18, move_axes},
    {"ReduceMax", 18, move_axes},
    {"ReduceMean", 18, move_axes},
    {"ReduceMin", 18, move_axes},
    {"ReduceProd", 18, move_axes},
    {"ReduceSum", 13, move_axes},
    {"ReduceSumSquare", 18, move_axes},
    {"Resize", 11, upgrade_resize_10},
    {"Resize", 13, upgrade_resize_11},
    {"RoiAlign", 16, upgrade_roi_align},
    {"Scan", 9, upgrade_scan},
    {"Scatter", kAnyNumber, upgrade_scatter},
    {"Selu", 6, refuse_ancient},
    {"Slice", 10, upgrade_slice},
    {"Softmax", 13, mark_flattening},
    {"Split", 13, move_split},
    {"Split", 18, count_split_outputs},
    {"Squeeze", 13, move_axes},
    {"TopK", 10, upgrade_top_k},
    {"Unsqueeze", 13, move_axes},
    {"Upsample", kAnyNumber, upgrade_upsample},
});

}  // namespace

void upgrade_operators(Graph& graph, Index opset) {
  const auto is_due = [&](const Upgrade& upgrade, const Node& node) {
    if (!node.is(upgrade.op)) return false;
    const auto own = node.metadata.find(kOpsetKey);
    Index version = opset;
    if (own != node.metadata.end())
      std::from_chars(own->second.data(), own->second.data() + own->second.size(), version);
    return version >= upgrade.since && version < upgrade.opset;
  };
  const auto is_old = [&](const Node& node) {
    return std::ranges::any_of(kUpgrades, [&](const Upgrade& upgrade) { return is_due(upgrade, node); });
  };
  rewrite_nodes(graph, is_old, [&](Builder& b) {
    for (const Upgrade& upgrade : kUpgrades) {
      if (is_due(upgrade, b.node()) && !b.has_formula()) upgrade.apply(b);
    }
  });
}

Value over_trailing_axes(const std::string& op, const Value& x, Index axis) {
  if (axis == -1 || x.rank().value_or(0) - 1 == axis) return apply(op, {x}, {{"axis", Index{-1}}});
  const Value rows = apply(op, {apply("Flatten", {x}, {{"axis", axis}})}, {{"axis", Index{-1}}});
  return apply("Reshape", {rows, apply("Shape", {x})}, {{"allowzero", Index{1}}});
}

void upgrade_softmaxes(Graph& graph) {
  rewrite_nodes(
      graph, [](const Node& node) { return node.metadata.contains(kFlattensKey); },
      [](Builder& b) {
        b.output(0, over_trailing_axes(b.node().op, b.input(0), b.attributes.get<Index>("axis", 1)));
      });
}

}  // namespace bitwright::importing

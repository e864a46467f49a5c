#include "quantize/plan/annotate.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "base/dtype.h"
#include "quantize/plan/algorithm_choices.h"
#include "quantize/plan/cadence_patterns.h"
#include "quantize/plan/engine_warnings.h"
#include "quantize/plan/node_plans.h"
#include "quantize/plan/setting_checks.h"
#include "rewrite/roles.h"

namespace bitwright {
namespace {

// Smaller constants outside layers are not worth a line of the report.
constexpr Index kListedElements = 16384;

bool matches_name(const Rule& rule, const Layer& layer) {
  const auto matches = [&](const std::string& glob) {
    return std::ranges::any_of(layer.aliases, [&](const std::string& name) {
      return glob == name || fnmatch(glob.c_str(), name.c_str(), 0) == 0;
    });
  };
  return rule.globs.empty() || std::ranges::any_of(rule.globs, matches);
}

bool matches_role(const Rule& rule, const Layer& layer) {
  return rule.roles.empty() || std::ranges::count(rule.roles, layer.role) > 0;
}

// A format that a plan defines has the name of the one that it started from, which alone would mislead.
std::string reported_name(const Format& format) {
  const Format& named = find_format(format.name);
  const bool is_new = format.element != named.element || format.block != named.block || format.is_tiled ||
                      format.scale_type != named.scale_type;
  return is_new ? to_string(format) : format.name;
}

Annotation apply(const Rule& rule, const LayerPattern& pattern, Layer layer) {
  Annotation annotation{std::move(layer), std::string(pattern.name), rule.place};
  if (pattern.has_weights) annotation.weights = rule.weights;
  if (pattern.has_activations) annotation.activations = rule.activations;
  if (!pattern.has_run_time_scales && is_plain_integer(annotation.activations))
    annotation.activations.per = Grouping::tensor;
  annotation.outputs = rule.outputs;
  annotation.bias = rule.bias;
  annotation.observer = rule.observer;
  annotation.arithmetic = rule.arithmetic;
  annotation.is_portable = annotation.has_calibrated_inputs();
  if (pattern.has_weights && rule.weights.is_f32() && !needs_call(rule.arithmetic))
    annotation.reason = "its rule keeps the weights float";
  drop_what_cannot_be_honoured(annotation);
  use_algorithms(annotation, rule.algorithms);
  return annotation;
}

// Every graph of a model at once, open for reading.
class Annotator {
 public:
  Annotator(const Graph& graph, const Plan& plan)
      : graph_(graph),
        types_(infer_types(graph)),
        names_(graph),
        has_cadence_rules_(std::ranges::any_of(plan.rules, is_cadence, &Rule::arithmetic)) {
    std::set<const void*> counted;
    for_each_graph(graph, [&](const Graph& each) {
      for (const Node& node : each.nodes) positions_.emplace(node_id(node), positions_.size());
      for (const auto& [name, constant] : each.constants) {
        if (counted.insert(constant.identity()).second) model_weights_ += constant.size();
      }
      roles_.merge(find_roles(editors_.emplace_back(graphs_.emplace_back(each), names_), types_));
    });
  }

  void apply_rule(const Rule& rule) {
    const std::size_t first = result_.layers.size();
    bool found_any = false;
    for (const LayerPattern* pattern : rule.patterns) {
      for_each_layer(*pattern, &rule, [&](Layer& layer) {
        if (!matches_name(rule, layer) || !matches_role(rule, layer))
          return node_plans_.note_not_selected(layer, rule);
        if (!layer.obstacle.empty()) return node_plans_.note_near_miss(layer, *pattern, layer.obstacle);
        found_any = true;
        if (!claim(layer))
          return node_plans_.note_near_miss(layer, *pattern, "an earlier rule took one of its nodes");
        const Annotation& added = result_.layers.emplace_back(apply(rule, *pattern, std::move(layer)));
        if (added.has_calibrated_inputs()) calibrated_.insert(added.layer.nodes[0]);
      });
    }
    spare_smallest(rule.spared_share, std::span(result_.layers).subspan(first));
    for (const Annotation& added : std::span(result_.layers).subspan(first))
      node_plans_.note_claim(added.layer, added.pattern, added.rule, added.reason);
    if (result_.layers.size() > first || rule.is_built_in) return;
    const std::string globs = rule.globs.empty() ? "" : text(" named \"{}\"", join(rule.globs, "\" or \""));
    result_.warnings.push_back(
        found_any ? text("{}: this rule matches nothing that an earlier rule has not taken", rule.place)
                  : text("{}: this rule matches no layer{}", rule.place, globs));
  }

  Annotations finish() && {
    for (const LayerPattern& pattern : layer_patterns()) {
      if (!pattern.has_weights || pattern.is_special_case) continue;
      for_each_layer(pattern, nullptr, [&](Layer& layer) {
        const std::string failed = node_plans_.near_misses(layer.nodes[0]);
        if (claim(layer))
          list_as_float(std::move(layer), pattern.name, failed.empty() ? "no rule matches it" : failed);
      });
    }
    result_.nodes = node_plans_.describe(graph_);
    list_other_constants();
    std::erase_if(result_.layers,
                  [](const Annotation& each) { return each.is_float() && each.layer.weights.empty(); });
    std::ranges::stable_sort(result_.layers, {},
                             [&](const Annotation& each) { return positions_.at(each.layer.nodes[0]); });
    return std::move(result_);
  }

 private:
  std::optional<Layer> find_layer(const LayerPattern& pattern, const Rule* rule, const Surroundings& around,
                                  const Node& node) const {
    if (rule == nullptr) return pattern.find(around, node);
    const bool has_float_activations = rule->activations.is_f32() && rule->outputs.is_f32();
    const bool keeps_float = has_float_activations && rule->weights.is_f32();
    if (is_cadence(rule->arithmetic) && !keeps_float)
      return find_for_cadence(pattern, has_float_activations, around, node);
    std::optional<Layer> layer = pattern.find(around, node);
    // Some of Cadence's patterns take more than ours, and a rule must be able to keep all that from them.
    return !layer && keeps_float && has_cadence_rules_ ? find_for_cadence(pattern, false, around, node)
                                                       : layer;
  }

  // `rule` is null for the layers that no rule took.
  void for_each_layer(const LayerPattern& pattern, const Rule* rule, FunctionRef<void(Layer&)> visit) {
    for (Editor& editor : editors_) {
      editor.for_each_node([&](const Node& node) {
        std::optional<Layer> layer = find_layer(pattern, rule, {editor, types_, calibrated_}, node);
        if (!layer && rule != nullptr && std::ranges::count(pattern.first_ops, node.op) > 0)
          node_plans_.note_no_layer(node, pattern);
        if (!layer || layer->output.empty()) return;
        name_layer(editor, *layer);
        if (const auto role = roles_.find(layer->nodes[0]); role != roles_.end()) layer->role = role->second;
        visit(*layer);
      });
    }
  }

  bool claim(const Layer& layer) {
    if (std::ranges::any_of(layer.nodes, [&](const std::string& node) { return claimed_.contains(node); }))
      return false;
    claimed_.insert(layer.nodes.begin(), layer.nodes.end());
    return true;
  }

  // Layers that share a weight are spared together, and count it once.
  void spare_smallest(double share, std::span<Annotation> annotations) const {
    std::vector<Annotation*> by_size;
    for (Annotation& each : annotations) {
      if (!each.weights.is_f32()) by_size.push_back(&each);
    }
    std::ranges::stable_sort(by_size, {}, [](const Annotation* each) { return each->layer.weight_count(); });
    std::set<const void*> spared;
    double allowance = share * static_cast<double>(model_weights_);
    for (Annotation* each : by_size) {
      const void* const weight = each->layer.weights[0].constant.identity();
      const auto cost = static_cast<double>(spared.contains(weight) ? 0 : each->layer.weight_count());
      if (cost > allowance) continue;
      allowance -= cost;
      spared.insert(weight);
      each->keep_float(
          text("spared as one of the smallest, which hold at most {:g}% of the weights", share * 100));
    }
  }

  void list_as_float(Layer layer, std::string_view pattern, std::string reason) {
    result_.layers.push_back(
        {.layer = std::move(layer), .pattern = std::string(pattern), .reason = std::move(reason)});
  }

  void list_other_constants() {
    std::unordered_set<std::string> listed;
    for (const Annotation& each : result_.layers) {
      for (const Weight& weight : each.layer.weights) listed.insert(weight.edge.value);
      if (each.has_calibrated_inputs()) {
        for (const Edge& input : each.layer.inputs) listed.insert(input.value);
      }
      if (each.layer.bias) listed.insert(each.layer.bias->edge.value);
    }
    for (Editor& editor : editors_) {
      editor.for_each_node([&](const Node& node) {
        for (const std::string& input : node.inputs) {
          const Constant* const constant = editor.constant(input);
          if (constant == nullptr || !is_floating(constant->dtype()) || constant->size() < kListedElements)
            continue;
          if (!listed.insert(input).second) continue;
          list_as_float({.name = input, .nodes = {node_id(node)}, .weights = {{{}, *constant}}}, "constant",
                        text("{} reads it, and no pattern takes it as a weight", describe(node)));
        }
      });
    }
  }

  const Graph& graph_;
  KnownTypes types_;
  Roles roles_;
  NameSource names_;
  bool has_cadence_rules_;
  std::deque<Graph> graphs_;
  std::deque<Editor> editors_;
  std::unordered_map<std::string, std::size_t> positions_;
  Index model_weights_ = 0;
  std::unordered_set<std::string> claimed_;
  std::unordered_set<std::string> calibrated_;
  NodePlans node_plans_;
  Annotations result_;
};

}  // namespace

bool Annotation::is_float() const {
  return weights.is_f32() && activations.is_f32() && outputs.is_f32() && !needs_call(arithmetic);
}

void Annotation::keep_float(const std::string& why) {
  keep_activations_float(why);
  weights = outputs = activations;
  bias.reset();
  arithmetic = {};
  algorithms = {};
}

void Annotation::keep_activations_float(const std::string& why) {
  activations = find_format("f32");
  reason = why;
}

std::vector<LayerPlan> Annotations::describe() const {
  std::vector<LayerPlan> plans;
  for (const Annotation& each : layers) {
    plans.push_back({each.layer.name, each.pattern, each.rule, reported_name(each.weights),
                     reported_name(each.activations), reported_name(each.outputs), each.layer.weight_count(),
                     each.reason});
  }
  return plans;
}

Annotations annotate(const Graph& graph, const Plan& plan, bool has_data) {
  Annotator annotator(graph, plan);
  for (const Rule& rule : plan.rules) {
    if (has_data || !rule.only_with_data) annotator.apply_rule(rule);
  }
  Annotations annotations = std::move(annotator).finish();
  warn_of_engine_settings(graph, plan, annotations);
  return annotations;
}

}  // namespace bitwright

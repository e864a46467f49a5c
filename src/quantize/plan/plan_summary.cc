#include "quantize/plan/plan_summary.h"

#include <algorithm>
#include <array>

namespace bitwright {
namespace {

std::string summary_of_layer(const Annotation& annotation, const LayerPlan& names) {
  if (annotation.is_float()) return "in float";
  std::vector<std::string> parts;
  if (names.weight_count > 0) parts.push_back(names.weights + " weights");
  parts.push_back(names.activations + " activations");
  const Arithmetic& arithmetic = annotation.arithmetic;
  if (arithmetic.is_tenstorrent()) {
    const Options options = options_of(arithmetic);
    parts.push_back(text("{} on {}", std::get<std::string>(options.at("fidelity")),
                         std::get<std::string>(options.at("device"))));
  }
  return "with " + join(parts);
}

}  // namespace

std::string summarize_plan(const std::string& plan_name, const Annotations& annotations) {
  struct Group {
    std::string summary;
    Index layers = 0;
  };
  const std::vector<LayerPlan> names = annotations.describe();
  std::vector<Group> groups;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const std::string summary = summary_of_layer(annotations.layers[i], names[i]);
    const auto group = std::ranges::find(groups, summary, &Group::summary);
    ++(group != groups.end() ? *group : groups.emplace_back(Group{summary})).layers;
  }
  std::ranges::stable_sort(groups, std::greater(), &Group::layers);
  std::vector<std::string> parts;
  parts.reserve(groups.size());
  for (const Group& group : groups)
    parts.push_back(text("{} layer{} {}", group.layers, group.layers == 1 ? "" : "s", group.summary));
  return text("plan \"{}\": {}", plan_name, parts.empty() ? "no layers" : join(parts, "; "));
}

}  // namespace bitwright

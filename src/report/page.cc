#include "report/page.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "bitwright/session.h"

namespace bitwright {
namespace {

using PageJson = nlohmann::json;

std::string_view page_file(std::string_view name) {
  static const std::map<std::string_view, std::string_view> files = {
#include "report_page.inc"
  };
  return files.at(name);
}

// JSON has no infinity or NaN. The script turns these words back into numbers.
PageJson page_json(double number) {
  if (std::isfinite(number)) return number;
  return {{"number", std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity"}};
}

PageJson page_json(const Accuracy& accuracy);
PageJson page_json(const LayerFigures& layer);
PageJson page_json(const ModelFigures& model);
PageJson page_json(const LayerPlan& layer);
PageJson page_json(const LayerDistributions& layer);
PageJson page_json(const Verdict& verdict);
PageJson page_json(const PlanPoint& point);
PageJson page_json(const FormatEffect& effect);
PageJson page_json(const LayerSensitivity& layer);
PageJson page_json(const SearchReport& search);
PageJson page_json(const TenstorrentReport& card);

template <class T>
PageJson page_json(const std::optional<T>& value) {
  return value ? page_json(*value) : PageJson();
}

template <class T>
PageJson page_json(const std::vector<T>& values) {
  PageJson array = PageJson::array();
  for (const T& value : values) array.push_back(page_json(value));
  return array;
}

PageJson page_json(const Accuracy& accuracy) {
  return {{"name", accuracy.name},
          {"sqnr", page_json(accuracy.sqnr)},
          {"cosine", page_json(accuracy.cosine)},
          {"pcc", page_json(accuracy.pcc)},
          {"gain", page_json(accuracy.gain)},
          {"maxError", page_json(accuracy.max_error)},
          {"top1", page_json(accuracy.top1)}};
}

PageJson page_json(const LayerFigures& layer) {
  PageJson json = PageJson::object();
  if (layer.seconds) json["seconds"] = page_json(layer.seconds);
  if (layer.own) json["own"] = page_json(layer.own->sqnr);
  if (layer.total) json["total"] = page_json(layer.total->sqnr);
  if (layer.footprint) json["bytes"] = layer.footprint->bytes;
  return json;
}

PageJson page_json(const ModelFigures& model) {
  return {{"name", model.name},
          {"bytes", model.bytes},
          {"seconds", page_json(model.seconds)},
          {"outputs", page_json(model.outputs)},
          {"layers", page_json(model.layers)}};
}

PageJson page_json(const LayerPlan& layer) {
  return {{"name", layer.name},       {"pattern", layer.pattern},
          {"weights", layer.weights}, {"activations", layer.activations},
          {"outputs", layer.outputs}, {"weightCount", layer.weight_count},
          {"reason", layer.reason}};
}

PageJson counts_json(const ValueCounts& values) {
  if (values.is_empty()) return {};
  return {{"low", page_json(values.low())}, {"high", page_json(values.high())},
          {"width", values.bin_width()},    {"first", values.first_bin()},
          {"counts", values.counts()},      {"notFinite", values.not_finite()}};
}

PageJson page_json(const LayerDistributions& layer) {
  return {{"layer", layer.layer},
          {"weights", counts_json(layer.weights)},
          {"input", counts_json(layer.input)},
          {"result", counts_json(layer.result)},
          {"otherResult", counts_json(layer.other_result)}};
}

PageJson page_json(const Verdict& verdict) {
  return {{"metric", verdict.metric},
          {"output", verdict.output},
          {"budget", page_json(verdict.budget)},
          {"value", page_json(verdict.value)},
          {"low", page_json(verdict.low)},
          {"high", page_json(verdict.high)},
          {"met", verdict.met},
          {"certain", verdict.certain}};
}

PageJson page_json(const PlanPoint& point) {
  return {{"name", point.name},       {"cost", page_json(point.cost)}, {"values", page_json(point.values)},
          {"samples", point.samples}, {"meets", point.meets},          {"chosen", point.chosen}};
}

PageJson page_json(const FormatEffect& effect) {
  return {{"format", effect.format},
          {"cost", page_json(effect.cost)},
          {"layerSqnr", page_json(effect.layer_sqnr)},
          {"sqnr", page_json(effect.sqnr)},
          {"share", page_json(effect.share)},
          {"measured", effect.measured}};
}

PageJson page_json(const LayerSensitivity& layer) {
  return {{"name", layer.name}, {"formats", page_json(layer.formats)}, {"chosen", layer.chosen.value_or(-1)}};
}

PageJson page_json(const SearchReport& search) {
  return {{"target", search.target},
          {"minimize", search.minimize},
          {"costUnit", search.cost_unit},
          {"cost", page_json(search.cost)},
          {"floatCost", page_json(search.float_cost)},
          {"verdicts", page_json(search.verdicts)},
          {"selectionSamples", search.selection_samples},
          {"attempts", search.attempts},
          {"curve", page_json(search.curve)},
          {"layers", page_json(search.layers)},
          {"plan", search.plan}};
}

PageJson page_json(const TenstorrentReport& card) {
  PageJson cycles = PageJson::array();
  for (const TenstorrentEstimate& layer : card.layer_estimates)
    cycles.push_back({{"name", layer.name}, {"cycles", layer.cycles}});
  return {{"name", card.estimate.name},
          {"cycles", card.estimate.cycles},
          {"layers", cycles},
          {"notes", card.notes}};
}

PageJson contents_json(const PageContents& contents) {
  const Report& report = contents.report;
  return {{"isComparison", contents.is_comparison},
          {"version", version()},
          {"instructionSet", instruction_set()},
          {"threads", contents.threads},
          {"plan", report.plan},
          {"calibrationSamples", report.calibration_samples},
          {"samples", report.evaluation_samples},
          {"measuredOn", report.measured_on},
          {"outputs", page_json(report.outputs)},
          {"warnings", report.warnings},
          {"search", page_json(report.search)},
          {"card", page_json(report.tenstorrent)},
          {"layers", page_json(contents.layers)},
          {"studiedSamples", contents.studied_samples},
          {"reference", page_json(contents.reference)},
          {"measured", page_json(contents.measured)},
          {"fixedPlans", page_json(contents.fixed_plans)},
          {"distributions", page_json(contents.distributions)},
          {"notes", contents.notes}};
}

// With no "<" in it, no name can end the script element that holds it, or start a comment.
std::string inert_json(const PageJson& json) {
  std::string inert;
  for (const char c : json.dump(-1, ' ', false, PageJson::error_handler_t::replace)) {
    if (c == '<' || c == '>' || c == '&') {
      inert += text("\\u{:04x}", static_cast<int>(c));
    } else {
      inert += c;
    }
  }
  return inert;
}

}  // namespace

// Each {{name}} in the page stands for that file, or for the figures. What is put in is not searched again.
std::string render_page(const PageContents& contents) {
  std::string html;
  std::string_view rest = page_file("page.html");
  for (std::size_t open = rest.find("{{"); open != std::string_view::npos; open = rest.find("{{")) {
    const std::size_t close = rest.find("}}", open);
    const std::string_view name = rest.substr(open + 2, close - open - 2);
    html += rest.substr(0, open);
    html += name == "figures" ? inert_json(contents_json(contents)) : std::string(page_file(name));
    rest.remove_prefix(close + 2);
  }
  return html.append(rest);
}

}  // namespace bitwright

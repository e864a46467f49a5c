// A user's own target: a TOML file of candidates and their costs (docs/targets.md).
#include <algorithm>
#include <cmath>
#include <sstream>

#include "quantize/cost/rates.h"
#include "quantize/cost/targets.h"
#include "quantize/plan/toml_file.h"

namespace bitwright {
namespace {

const std::vector<std::string> kSelectionKeys = {"name", "role"};
const std::vector<std::string> kSettingKeys = {"weights", "activations", "outputs",
                                               "bias",    "observer",    "arithmetic"};
const std::vector<std::pair<std::string, double Rates::*>> kRateKeys = {
    {"per_product", &Rates::per_product}, {"per_weight", &Rates::per_weight},
    {"per_input", &Rates::per_input},     {"per_output", &Rates::per_output},
    {"per_layer", &Rates::per_layer},     {"per_conversion", &Rates::per_conversion}};

// On one line, however the file spelled it.
std::string inline_toml(const toml::node& node) {
  std::vector<std::string> parts;
  if (const toml::table* const table = node.as_table()) {
    for (const auto& [key, value] : *table) {
      const bool is_bare =
          !key.empty() &&
          key.str().find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string_view::npos;
      parts.push_back(
          text("{} = {}", is_bare ? std::string(key.str()) : toml_string(key.str()), inline_toml(value)));
    }
    return text("{{ {} }}", join(parts));
  }
  if (const toml::array* const array = node.as_array()) {
    for (const toml::node& entry : *array) parts.push_back(inline_toml(entry));
    return text("[{}]", join(parts));
  }
  if (node.is_string()) return toml_string(node.as_string()->get());
  std::ostringstream out;
  out << toml::toml_formatter(node);
  return out.str();
}

struct TargetFile {
  std::string path;
  std::string unit = "cycles";
  Offers offers = {.has_float = false};
  std::vector<std::optional<Rates>> rates;  // for each offer
  std::vector<std::string> places;          // the same
};

class TargetFileReader {
 public:
  explicit TargetFileReader(const std::string& path) : file_{path} {}

  TargetFile read() && {
    const toml::table root = read_toml(file_.path);
    require_known_keys(file_.path, root, {"version", "unit", "candidate"});
    if (const toml::node* const unit = root.get("unit")) file_.unit = word(*unit, "unit");
    const toml::node* const candidates = root.get("candidate");
    if (candidates == nullptr) fail("{}: a target file needs at least one [[candidate]]", file_.path);
    if (!candidates->is_array_of_tables())
      fail("{}: each candidate must start with [[candidate]], in double brackets",
           place(candidates->source()));
    for (const toml::node& candidate : *candidates->as_array()) add_candidate(*candidate.as_table());
    return std::move(file_);
  }

 private:
  std::string place(const toml::source_region& region) const { return place_in(file_.path, region); }

  // It ends up in tables and in a plan's comments.
  std::string word(const toml::node& node, std::string_view key) const {
    std::string value = node.value_or(std::string());
    if (value.empty() || std::ranges::any_of(value, [](unsigned char c) { return c < ' '; }))
      fail("{}: \"{}\" must be a short string in quotes", place(node.source()), key);
    return value;
  }

  double amount(const toml::node& node, std::string_view key) const {
    const double value = node.is_number() ? node.value_or(-1.0) : -1.0;
    if (!std::isfinite(value) || value < 0)
      fail("{}: \"{}\" must be a number from 0 up", place(node.source()), key);
    return value;
  }

  Rates read_rates(const toml::node& cost) const {
    const toml::table* const table = cost.as_table();
    if (table == nullptr) return {.per_layer = amount(cost, "cost")};
    std::vector<std::string> keys(kRateKeys.size());
    std::ranges::transform(kRateKeys, keys.begin(), [](const auto& entry) { return entry.first; });
    require_known_keys(file_.path, *table, keys);
    Rates rates;
    for (const auto& [key, rate] : kRateKeys) {
      if (const toml::node* const value = table->get(key)) rates.*rate = amount(*value, key);
    }
    return rates;
  }

  // The plan reader checks the rule. Each key stays on its line, so that its errors point into this file.
  Rule checked_rule(const toml::table& candidate) const {
    std::multimap<std::size_t, std::string> lines = {{candidate.source().begin.line, "[[rule]]"}};
    for (const auto& [key, value] : candidate) {
      if (key != "label" && key != "cost")
        lines.emplace(key.source().begin.line, text("{} = {}", key.str(), inline_toml(value)));
    }
    std::string plan;
    std::size_t next = 1;
    for (const auto& [number, line] : lines) {
      plan += std::string(number - std::min(number, next), '\n') + line + '\n';
      next = std::max(number, next) + 1;
    }
    return parse_plan(file_.path, plan).rules.at(0);
  }

  static std::string lines_of(const toml::table& candidate, const std::vector<std::string>& keys) {
    std::string lines;
    for (const std::string& key : keys) {
      if (const toml::node* const value = candidate.get(key))
        lines += text("{} = {}\n", key, inline_toml(*value));
    }
    return lines;
  }

  void add_candidate(const toml::table& candidate) {
    std::vector<std::string> keys = {"label", "cost", "pattern"};
    keys.insert(keys.end(), kSelectionKeys.begin(), kSelectionKeys.end());
    keys.insert(keys.end(), kSettingKeys.begin(), kSettingKeys.end());
    require_known_keys(file_.path, candidate, keys);
    const toml::node* const label = candidate.get("label");
    if (label == nullptr) fail("{}: a candidate needs a \"label\"", place(candidate.source()));
    const Rule rule = checked_rule(candidate);
    const bool is_float = rule.weights.is_f32() && rule.activations.is_f32() && rule.outputs.is_f32() &&
                          rule.arithmetic.is_default();
    Offer offer{word(*label, "label"),
                {},
                is_float ? "" : lines_of(candidate, kSettingKeys),
                lines_of(candidate, kSelectionKeys)};
    for (const LayerPattern* pattern : rule.patterns) offer.patterns.emplace_back(pattern->name);
    file_.offers.rules.push_back(std::move(offer));
    const toml::node* const cost = candidate.get("cost");
    file_.rates.push_back(cost != nullptr ? std::optional(read_rates(*cost)) : std::nullopt);
    file_.places.push_back(place(candidate.source()));
  }

  TargetFile file_;
};

class FileTarget final : public DeviceTarget {
 public:
  FileTarget(TargetFile file, Objective objective) : DeviceTarget(objective), file_(std::move(file)) {
    if (is_by_size()) return;
    const auto missing =
        std::ranges::find_if(file_.rates, [](const std::optional<Rates>& rates) { return !rates; });
    if (missing != file_.rates.end()) {
      fail("{}: this candidate needs a \"cost\", unless the search is to minimize size",
           file_.places[missing - file_.rates.begin()]);
    }
  }

  Menu menu(const Graph& graph) const override {
    Menu menu = make_menu(graph, file_.offers);
    for (const std::size_t offer : menu.idle_offers)
      menu.warnings.push_back(text("{}: this candidate matches no layer", file_.places[offer]));
    return menu;
  }

 private:
  std::string latency_unit() const override { return file_.unit; }
  std::string latency_basis() const override { return text("Costs are those that {} gives.", file_.path); }

  Costs price_latency(const Model& model, const Menu& menu, const Workload& workload) const override {
    return price_by_rates(model, menu, workload, [&](const Candidate& candidate) {
      const std::optional<std::size_t> offer =
          candidate.offer ? candidate.offer : float_offer_for(candidate.annotation.pattern);
      return offer ? file_.rates[*offer].value_or(Rates()) : Rates();
    });
  }

  // It prices the layers for which there is no choice.
  std::optional<std::size_t> float_offer_for(const std::string& pattern) const {
    const std::vector<Offer>& offers = file_.offers.rules;
    const auto found = std::ranges::find_if(offers, [&](const Offer& each) {
      return each.settings.empty() && each.selection.empty() &&
             (each.patterns.empty() || std::ranges::count(each.patterns, pattern) > 0);
    });
    return found != offers.end() ? std::optional<std::size_t>(found - offers.begin()) : std::nullopt;
  }

  TargetFile file_;
};

}  // namespace

std::unique_ptr<Target> read_target_file(const std::string& path, std::optional<Objective> objective) {
  TargetFile file = TargetFileReader(path).read();
  const bool has_costs = std::ranges::any_of(file.rates, &std::optional<Rates>::has_value);
  return std::make_unique<FileTarget>(std::move(file),
                                      objective.value_or(has_costs ? Objective::latency : Objective::size));
}

}  // namespace bitwright

#include "quantize/plan/plan.h"

#include <algorithm>
#include <sstream>

#include "base/input_limits.h"
#include "base/letter_case.h"
#include "quantize/plan/cadence_patterns.h"
#include "quantize/plan/setting_checks.h"
#include "quantize/plan/toml_file.h"
#include "rewrite/roles.h"

namespace bitwright {
namespace {

namespace fs = std::filesystem;

// The text of one plan, and the means to complain about its parts.
class Source {
 public:
  /// `folder` is where a relative path starts.
  Source(const std::string& name, const fs::path& folder) {
    if (const PlanInfo* const built_in = find_built_in_plan(name)) {
      name_ = identity_ = built_in->name;
      root_ = parse_toml(name_, built_in->toml);
      return;
    }
    path_ = folder / name;
    name_ = path_.string();
    std::error_code ignored;
    if (!fs::exists(path_, ignored) && !path_.has_extension()) {
      fail(R"(unknown plan "{}", and no file has that name; did you mean "{}"?)", name,
           nearest_built_in_plan(name));
    }
    root_ = read_toml(path_);
    identity_ = fs::weakly_canonical(path_, ignored).string();
  }

  static Source of_text(const std::string& name, std::string_view toml_text) {
    Source source;
    source.name_ = source.identity_ = name;
    source.path_ = name;
    source.root_ = parse_toml(name, toml_text);
    return source;
  }

  const std::string& name() const { return name_; }
  const std::string& identity() const { return identity_; }
  bool is_built_in() const { return path_.empty(); }
  fs::path folder() const { return path_.parent_path(); }
  const toml::table& root() const { return root_; }

  std::string place(const toml::source_region& region) const { return place_in(name_, region); }

  [[noreturn]] void refuse(const toml::node& node, const std::string& problem) const {
    fail("{}: {}", place(node.source()), problem);
  }

  std::string string(const toml::node& node, std::string_view key) const {
    if (!node.is_string()) refuse(node, text("\"{}\" must be a string in quotes", key));
    return node.as_string()->get();
  }

  /// The position among `names` of the string in `node`.
  std::size_t choice(const toml::node& node, std::string_view key,
                     const std::vector<std::string>& names) const {
    const std::string name = string(node, key);
    const auto found = std::ranges::find(names, name);
    if (found == names.end()) {
      refuse(node, text(R"(unknown {} "{}"; did you mean "{}"?)", key, name, nearest(name, names)));
    }
    return found - names.begin();
  }

  double number(const toml::node& node, std::string_view key, double least, double most) const {
    const double value = node.is_number() ? node.value_or(least - 1) : least - 1;
    if (!(value >= least && value <= most)) {
      refuse(node, text("\"{}\" must be a number from {} to {}", key, least, most));
    }
    return value;
  }

  /// The entries of a list, or the one value that stands for a list.
  std::vector<const toml::node*> entries(const toml::node& node, std::string_view key) const {
    if (!node.is_array()) return {&node};
    std::vector<const toml::node*> nodes;
    for (const toml::node& entry : *node.as_array()) nodes.push_back(&entry);
    if (nodes.empty()) refuse(node, text("\"{}\" is an empty list", key));
    return nodes;
  }

  /// For a setting that is a name, or a table that has the name under `keys[0]`.
  const toml::node* name_in(const toml::node* setting, const std::vector<std::string>& keys) const {
    if (!setting->is_table()) return setting;
    require_known_keys(name_, *setting->as_table(), keys);
    const toml::node* const name = setting->as_table()->get(keys[0]);
    if (name == nullptr) refuse(*setting, text("this table needs the key \"{}\"", keys[0]));
    return name;
  }

  /// What `make` builds from a table. A lone value stands for a table that has it under `main_key`.
  template <class Make>
  std::invoke_result_t<Make, Options> from_table(const toml::node& setting, const std::string& main_key,
                                                 Make make) const {
    Options options;
    if (const toml::table* const table = setting.as_table()) {
      for (const auto& [key, value] : *table) options.emplace(key.str(), option(value, key.str()));
    } else {
      options.emplace(main_key, option(setting, main_key));
    }
    return with_context(place(setting.source()), [&] { return make(options); });
  }

 private:
  Source() = default;

  Option option(const toml::node& node, std::string_view key) const {
    if (node.is_boolean()) return node.value_or(false);
    if (node.is_integer()) return node.value_or(Index{0});
    if (node.is_floating_point()) return node.value_or(0.0);
    if (!node.is_array()) return string(node, key);
    Shape list;
    for (const toml::node* entry : entries(node, key)) {
      if (!entry->is_integer()) refuse(*entry, text("\"{}\" must be a list of integers", key));
      list.push_back(entry->value_or(Index{0}));
    }
    return list;
  }

  std::string name_;
  std::string identity_;
  fs::path path_;
  toml::table root_;
};

const toml::node* field(const toml::node* setting, std::string_view key) {
  return setting != nullptr && setting->is_table() ? setting->as_table()->get(key) : nullptr;
}

Algorithms read_algorithms(const Source& source, const toml::table& rule) {
  Algorithms algorithms;
  const toml::node* const list = rule.get("algorithms");
  if (list == nullptr || (list->is_array() && list->as_array()->empty())) return algorithms;
  for (const toml::node* entry : source.entries(*list, "algorithms"))
    source.from_table(*entry, "name", [&](const Options& options) { algorithms.add(options); });
  return algorithms;
}

bool rounds_something(const Rule& rule) {
  return !rule.weights.is_f32() || !rule.activations.is_f32() || !rule.outputs.is_f32();
}

class RuleReader {
 public:
  RuleReader(const Source& source, const toml::table& table) : source_(source), table_(table) {}

  Rule read() && {
    rule_.place = source_.place(table_.source());
    rule_.is_built_in = source_.is_built_in();
    if (const toml::node* const name = table_.get("name")) {
      for (const toml::node* glob : source_.entries(*name, "name"))
        rule_.globs.push_back(source_.string(*glob, "name"));
    }
    if (const toml::node* const roles = table_.get("role")) {
      for (const toml::node* role : source_.entries(*roles, "role"))
        rule_.roles.push_back(kRoleNames[source_.choice(*role, "role", kRoleNames)]);
    }
    if (const toml::node* const arithmetic = table_.get("arithmetic")) {
      rule_.arithmetic = source_.from_table(*arithmetic, "device", make_arithmetic);
    }
    if (const toml::node* const when = table_.get("when")) {
      rule_.only_with_data = source_.choice(*when, "condition", {"always", "calibrated"}) == 1;
    }
    if (const toml::node* const share = table_.get("spare_smallest")) {
      rule_.spared_share = source_.number(*share, "spare_smallest", 0, 1);
    }
    read_observer();
    rule_.algorithms = read_algorithms(source_, table_);
    rule_.weights = format("weights", std::nullopt);
    rule_.activations = format("activations", table_.contains("observer") ? Grouping::tensor : Grouping::row);
    rule_.outputs = format("outputs", Grouping::row);
    if (is_plain_integer(rule_.outputs)) rule_.outputs = format("outputs", Grouping::tensor);
    if (field(table_.get("outputs"), "packer") == nullptr) use_device_packer(rule_.arithmetic, rule_.outputs);
    if (table_.contains("bias") && !has_int32_bias()) rule_.bias = format("bias", Grouping::tensor);
    read_patterns();
    if (is_cadence(rule_.arithmetic)) check_for_cadence();
    check_patterns();
    check_settings();
    return std::move(rule_);
  }

 private:
  bool has_int32_bias() const { return table_["bias"] == "int32" || table_["bias"]["format"] == "int32"; }

  Format format(std::string_view key, std::optional<Grouping> usual) const {
    const toml::node* const setting = table_.get(key);
    if (setting == nullptr) return find_format("f32");
    return source_.from_table(*setting, "format",
                              [&](const Options& options) { return make_format(options, usual); });
  }

  void read_observer() {
    const toml::node* const setting = table_.get("observer");
    if (setting == nullptr) return;
    const toml::node& name = *source_.name_in(setting, {"method", "percentile"});
    rule_.observer.method = static_cast<ObserverKind::Method>(
        source_.choice(name, "observer", {"minmax", "percentile", "mse", "histogram"}));
    if (const toml::node* const percentile = field(setting, "percentile")) {
      if (rule_.observer.method != ObserverKind::Method::percentile) {
        source_.refuse(*percentile, R"("percentile" applies only to the observer "percentile")");
      }
      rule_.observer.percentile = source_.number(*percentile, "percentile", 50, 100);
    }
  }

  void read_patterns() {
    if (const toml::node* const listed = table_.get("pattern")) {
      std::vector<std::string> names;
      for (const LayerPattern& pattern : layer_patterns()) names.emplace_back(pattern.name);
      for (const toml::node* name : source_.entries(*listed, "pattern")) {
        rule_.patterns.push_back(&layer_patterns()[source_.choice(*name, "pattern", names)]);
      }
      return;
    }
    // A rule that keeps layers float covers every kind. Any other covers those that it has settings for.
    const bool has_product = !rule_.activations.is_f32() || needs_call(rule_.arithmetic);
    const bool keeps_float = !has_product && rule_.weights.is_f32() && rule_.outputs.is_f32();
    const bool names_attention = std::ranges::any_of(
        rule_.roles, [](const std::string& role) { return role.ends_with("_attention"); });
    for (const LayerPattern& pattern : layer_patterns()) {
      if (is_cadence(rule_.arithmetic) && !suits_cadence(pattern, rule_)) continue;
      const bool fits = has_product ? pattern.has_run_time_scales : pattern.has_weights;
      const bool is_named = names_attention && pattern.name == "attention";
      if (is_named || (!pattern.is_special_case && (keeps_float || fits))) rule_.patterns.push_back(&pattern);
    }
  }

  void require(bool holds, std::string_view key, const std::string& problem) const {
    if (!holds) source_.refuse(*table_.get(key), problem);
  }

  bool any_pattern(bool LayerPattern::* property) const {
    return std::ranges::any_of(rule_.patterns, property);
  }

  void check_for_cadence() const {
    const std::string fault = cadence_rule_fault(rule_);
    require(fault.empty(), "arithmetic", fault);
  }

  void check_patterns() const {
    require(rule_.weights.is_f32() || any_pattern(&LayerPattern::has_weights), "weights",
            "this rule's patterns have no weights");
    require(rule_.activations.is_f32() || any_pattern(&LayerPattern::has_activations), "activations",
            "this rule's patterns have no activations");
    const bool asks_for_rows = field(table_.get("activations"), "per") != nullptr &&
                               rule_.activations.per == Grouping::row && is_plain_integer(rule_.activations);
    for (const LayerPattern* pattern : rule_.patterns) {
      require(!asks_for_rows || pattern->has_run_time_scales || !pattern->has_activations, "activations",
              text(R"(pattern "{}" has no run-time scales; use per = "tensor")", pattern->name));
    }
  }

  void check_settings() const {
    if (const std::optional<SettingProblem> problem = find_setting_problem(rule_))
      require(false, problem->key, problem->message);
    const bool calibrated =
        is_plain_integer(rule_.activations) &&
        (rule_.activations.per == Grouping::tensor || !any_pattern(&LayerPattern::has_run_time_scales));
    require(
        !table_.contains("observer") || calibrated ||
            (is_plain_integer(rule_.outputs) && rule_.outputs.per == Grouping::tensor),
        "observer",
        R"(nothing here is calibrated; an observer needs "outputs", or "activations" with per = "tensor")");
    require(!table_.contains("spare_smallest") || !rule_.weights.is_f32(), "spare_smallest",
            "\"spare_smallest\" needs quantized weights");
    require(rule_.algorithms.is_empty() || rounds_something(rule_), "algorithms",
            R"(this rule rounds nothing; algorithms need "weights" or "activations")");
    if (has_int32_bias()) {
      require(!table_["bias"].is_table() || table_["bias"].as_table()->size() == 1, "bias",
              "an int32 bias takes its scales from the weights and activations, and has no other keys");
      require(calibrated && is_plain_integer(rule_.weights), "bias",
              R"(an int32 bias needs quantized weights, and activations with per = "tensor")");
    }
  }

  const Source& source_;
  const toml::table& table_;
  Rule rule_;
};

class PlanReader {
 public:
  Plan read(const Source& source) && {
    add(source);
    toml::table resolved{{"version", 1}};
    if (!prepare_.empty()) resolved.insert("prepare", prepare_);
    if (!split_table_.empty()) resolved.insert("split", split_table_);
    if (!tables_.empty()) resolved.insert("rule", std::move(tables_));
    std::ostringstream out;
    out << toml::toml_formatter(resolved, toml::format_flags::allow_unicode_strings) << '\n';
    const Preparation preparation = source.from_table(prepare_, "", make_preparation);
    return {source.name(), std::move(rules_), out.str(), preparation, split_, std::move(files_)};
  }

 private:
  void add(const Source& source) {
    if (!source.is_built_in()) files_.emplace_back(source.name());
    require_known_keys(source.name(), source.root(), {"version", "prepare", "split", "rule"});
    if (const toml::node* const prepare = source.root().get("prepare")) add_preparation(source, *prepare);
    if (const toml::node* const split = source.root().get("split")) add_split(source, *split);
    const toml::node* const rules = source.root().get("rule");
    if (rules == nullptr) return;
    if (!rules->is_array_of_tables())
      source.refuse(*rules, "each rule must start with [[rule]], in double brackets");
    open_.push_back(&source);
    for (const toml::node& rule : *rules->as_array()) add_rule(source, *rule.as_table());
    open_.pop_back();
  }

  // The first plan to give a key decides it, so a plan overrides those that it includes.
  void add_preparation(const Source& source, const toml::node& prepare) {
    if (!prepare.is_table()) source.refuse(prepare, "write [prepare], and its keys on the lines below");
    source.from_table(prepare, "", make_preparation);  // for its errors, with their place
    for (const auto& [key, value] : *prepare.as_table()) prepare_.insert(key, value);
  }

  void add_split(const Source& source, const toml::node& split) {
    if (!split.is_table()) source.refuse(split, "write [split], and its keys on the lines below");
    const Split read = source.from_table(split, "", make_split);
    if (split_) return;
    split_ = read;
    split_table_ = *split.as_table();
  }

  void add_rule(const Source& source, const toml::table& table) {
    require_known_keys(source.name(), table,
                       {"name", "pattern", "role", "arithmetic", "include", "when", "spare_smallest",
                        "weights", "activations", "outputs", "bias", "observer", "algorithms"});
    const toml::node* const include = table.get("include");
    if (include == nullptr) {
      rules_.push_back(RuleReader(source, table).read());
      tables_.push_back(table);
      return;
    }
    if (table.size() > (table.contains("algorithms") ? 2U : 1U))
      source.refuse(*include, R"(a rule with "include" takes no other key but "algorithms")");
    const std::string name = source.string(*include, "include");
    const Source included = with_context(source.place(include->source()), [&] {
      require_within_limit(open_.size(), kMostIncludeDepth, "the depth of includes");
      require_within_limit(++includes_, kMostIncludes, "the number of includes");
      return Source(name, source.folder());
    });
    if (std::ranges::count(open_, included.identity(), &Source::identity) > 0) {
      std::vector<std::string> chain;
      for (const Source* each : open_) chain.push_back(each->name());
      source.refuse(*include, text("plans include each other in a cycle: {} -> {}", join(chain, " -> "),
                                   included.name()));
    }
    const std::size_t first = rules_.size();
    add(included);
    if (table.contains("algorithms")) replace_algorithms(first, source, table);
  }

  // An include's algorithms replace those of the rules from `first` on.
  void replace_algorithms(std::size_t first, const Source& source, const toml::table& include) {
    const Algorithms algorithms = read_algorithms(source, include);
    for (std::size_t i = first; i < rules_.size(); ++i) {
      if (!rounds_something(rules_[i])) continue;
      rules_[i].algorithms = algorithms;
      tables_[i].as_table()->insert_or_assign("algorithms", *include.get("algorithms"));
    }
  }

  std::vector<const Source*> open_;
  Index includes_ = 0;
  std::vector<Rule> rules_;
  toml::array tables_;
  toml::table prepare_;
  std::optional<Split> split_;
  toml::table split_table_;
  std::vector<fs::path> files_;
};

}  // namespace

Plan load_plan(const std::string& name_or_path) { return PlanReader().read(Source(name_or_path, {})); }

Plan parse_plan(const std::string& name, std::string_view toml) {
  return PlanReader().read(Source::of_text(name, toml));
}

const std::vector<PlanInfo>& built_in_plans() {
  static const std::vector<PlanInfo> plans = [] {
    const std::initializer_list<std::pair<std::string_view, std::string_view>> files = {
#include "builtin_plans.inc"
    };
    std::vector<PlanInfo> all;
    for (const auto& [name, toml] : files) {
      const std::string_view description =
          toml.substr(0, toml.find('\n')).substr(std::string_view("# ").size());
      all.push_back({std::string(name), std::string(description), std::string(toml)});
    }
    return all;
  }();
  return plans;
}

const PlanInfo* find_built_in_plan(std::string_view name) {
  const auto found = std::ranges::find(built_in_plans(), lower_case(name), &PlanInfo::name);
  return found != built_in_plans().end() ? &*found : nullptr;
}

std::string nearest_built_in_plan(std::string_view name) {
  std::vector<std::string> names;
  for (const PlanInfo& plan : built_in_plans()) names.push_back(plan.name);
  return nearest(lower_case(name), names);
}

}  // namespace bitwright

#include "quantize/cost/offers.h"

#include <algorithm>

namespace bitwright {
namespace {

constexpr std::string_view kResidualRule =
    "pattern = \"residual_add\"\nactivations = \"uint8\"\nobserver = \"minmax\"\n";

std::string pattern_line(const std::vector<std::string>& patterns) {
  std::vector<std::string> quoted(patterns.size());
  std::ranges::transform(patterns, quoted.begin(), toml_string);
  if (quoted.empty()) return {};
  return quoted.size() == 1 ? text("pattern = {}\n", quoted[0]) : text("pattern = [{}]\n", join(quoted));
}

bool have_same_operands(const Annotation& a, const Annotation& b) {
  return a.weights == b.weights && a.activations == b.activations && a.arithmetic == b.arithmetic;
}

bool have_same_settings(const Annotation& a, const Annotation& b) {
  return have_same_operands(a, b) && a.outputs == b.outputs && a.bias == b.bias && a.observer == b.observer;
}

// The kernels' time depends on the widths and the blocks, and not on how scales and zero points are chosen.
bool have_like_operands(const Annotation& a, const Annotation& b) {
  return a.weights.element.bits == b.weights.element.bits && a.weights.is_scaled() == b.weights.is_scaled() &&
         a.weights.block == b.weights.block && a.activations == b.activations && a.arithmetic == b.arithmetic;
}

// A row of a table is read in no time, whatever its format.
bool take_like_times(const Annotation& a, const Annotation& b) {
  return a.layer.kernel == Layer::Kernel::lookup || have_like_operands(a, b);
}

// TOML holds only UTF-8, while a model's names may be any bytes.
bool fits_in_toml(const std::string& name) {
  if (std::ranges::all_of(name, [](unsigned char c) { return c < 0x80; })) return true;
  try {
    parse_plan("", text("[[rule]]\nname = {}\n", toml_string(name)));
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::string literal_glob(const std::string& name) {
  const bool is_text = fits_in_toml(name);
  std::string glob;
  for (const char c : name) {
    if (!is_text && static_cast<unsigned char>(c) >= 0x80) {
      glob += '?';
      continue;
    }
    if (std::string_view("*?[\\").find(c) != std::string_view::npos) glob += '\\';
    glob += c;
  }
  return glob;
}

class MenuMaker {
 public:
  MenuMaker(const Graph& graph, const Offers& offers) : graph_(graph), offers_(offers) {
    for_each_node(graph, [&](const Node& node) { positions_.emplace(node_id(node), positions_.size()); });
  }

  Menu make() && {
    std::vector<std::string> labels;
    for (const Offer& offer : offers_.rules) {
      if (std::ranges::count(labels, offer.label) == 0) labels.push_back(offer.label);
    }
    for (const std::string& label : labels) add_candidates(label);
    for (auto& [position, site] : sites_) finish_site(std::move(site));
    if (!offers_.label_of_codes.empty()) add_residual_rule();
    for (const std::string& name : offers_.fixed_plans) add_fixed_plan(name);
    for (std::size_t i = 0; i < offers_.rules.size(); ++i) {
      if (!used_offers_.contains(i)) menu_.idle_offers.push_back(i);
    }
    return std::move(menu_);
  }

 private:
  // Each rule's place becomes the position of its offer.
  Plan plan_of(const std::string& label) const {
    Plan plan;
    for (std::size_t i = 0; i < offers_.rules.size(); ++i) {
      const Offer& offer = offers_.rules[i];
      if (offer.label != label) continue;
      const std::string toml = "[[rule]]\n" + pattern_line(offer.patterns) + offer.selection + offer.settings;
      Rule& rule = plan.rules.emplace_back(parse_plan(label, toml).rules.at(0));
      rule.place = std::to_string(i);
      // `annotate` leaves out float layers that have no weights, so a float offer looks for them in disguise.
      if (offer.settings.empty()) rule.outputs = find_format("bf16");
    }
    return plan;
  }

  void add_candidates(const std::string& label) {
    for (Annotation& annotation : annotate(graph_, plan_of(label), true).layers) {
      for (const std::string& alias : annotation.layer.aliases)
        bearers_[alias].insert(annotation.layer.nodes[0]);
      if (annotation.rule.empty()) continue;
      const std::size_t number = std::stoul(annotation.rule);
      const Offer& offer = offers_.rules[number];
      used_offers_.insert(number);
      if (offer.settings.empty()) annotation = {annotation.layer, annotation.pattern};
      if (annotation.is_float() && !offer.settings.empty()) continue;
      if (offers_.allows && !offers_.allows(annotation)) continue;
      std::vector<Candidate>& candidates = sites_[positions_.at(annotation.layer.nodes[0])].candidates;
      // Offers that differ only in what this layer cannot honour are one candidate.
      const auto is_same = [&](const Candidate& other) {
        return have_same_settings(other.annotation, annotation) && !annotation.reason.empty();
      };
      if (std::ranges::any_of(candidates, is_same)) continue;
      std::string settings = pattern_line({annotation.pattern}) + offer.settings;
      candidates.push_back({label, std::move(settings), std::move(annotation), number});
    }
  }

  void finish_site(Site site) {
    const auto is_float = [](const Candidate& each) { return each.annotation.is_float(); };
    if (std::ranges::all_of(site.candidates, is_float)) return;
    if (offers_.has_float) site.candidates.push_back({std::string(kFloatLabel)});
    const auto quantized = std::ranges::stable_partition(site.candidates, is_float).begin();
    const Annotation plain{quantized->annotation.layer, quantized->annotation.pattern};
    for (Candidate& each : std::ranges::subrange(site.candidates.begin(), quantized))
      each = {each.label, pattern_line({plain.pattern}), plain, each.offer};
    drop_overlaps(site, plain.layer);
    if (std::ranges::all_of(site.candidates, is_float)) return;
    taken_.insert(plain.layer.nodes.begin(), plain.layer.nodes.end());
    const Layer& layer = site.layer();
    const auto unique = std::ranges::find_if(layer.aliases, [&](const std::string& alias) {
      return bearers_.at(alias).size() == 1 && fits_in_toml(alias);
    });
    site.name = layer.name;
    site.glob = literal_glob(unique != layer.aliases.end() ? *unique : layer.output);
    site_numbers_.emplace(layer.nodes[0], menu_.sites.size());
    menu_.sites.push_back(std::move(site));
  }

  // Patterns can cut a graph in different ways, as "conv" and "conv_relu" do, and a search knows only one.
  void drop_overlaps(Site& site, const Layer& layer) {
    const bool is_taken =
        std::ranges::any_of(layer.nodes, [&](const std::string& node) { return taken_.contains(node); });
    std::erase_if(site.candidates, [&](const Candidate& each) {
      const bool overlaps =
          !each.annotation.is_float() && (is_taken || each.annotation.layer.nodes != layer.nodes);
      if (overlaps) {
        menu_.warnings.push_back(
            text(R"(layer "{}" goes without the candidate "{}", whose pattern overlaps another's)",
                 layer.name, each.label));
      }
      return overlaps;
    });
  }

  // A rule that matches nothing draws a warning, so it is written only for a choice that gives it a sum.
  void add_residual_rule() {
    Menu::Follower follower{std::string(kResidualRule), offers_.label_of_codes};
    std::unordered_map<std::string, std::size_t> makers;
    std::unordered_multimap<std::string, std::size_t> readers;
    for (std::size_t i = 0; i < menu_.sites.size(); ++i) {
      const Layer& layer = menu_.sites[i].layer();
      if (layer.kernel != Layer::Kernel::conv) continue;
      makers.emplace(layer.nodes[0], i);
      readers.emplace(layer.inputs[0].value, i);
    }
    for_each_node(graph_, [&](const Node& node) {
      if (!node.is("Add")) return;
      for (const std::size_t side : {0, 1}) {
        const auto maker = makers.find(node.inputs[side]);
        if (maker == makers.end()) continue;
        const std::string& other = node.inputs[1 - side];
        if (makers.contains(other)) follower.leaders.push_back({maker->second, makers.at(other)});
        for (auto [reader, end] = readers.equal_range(other); reader != end; ++reader)
          follower.leaders.push_back({maker->second, reader->second});
      }
    });
    if (!follower.leaders.empty()) menu_.followers.push_back(std::move(follower));
  }

  void add_fixed_plan(const std::string& name) {
    const Annotations annotations = annotate(graph_, load_plan(name), true);
    const Annotation untouched;
    std::vector<const Annotation*> at_sites(menu_.sites.size(), &untouched);
    bool is_exact = true;
    for (const Annotation& each : annotations.layers) {
      if (const auto site = site_numbers_.find(each.layer.nodes[0]); site != site_numbers_.end()) {
        at_sites[site->second] = &each;
      } else if (!each.is_float() && (each.pattern != "residual_add" || menu_.followers.empty())) {
        is_exact = false;
      }
    }
    // On this model, such a plan is only another name for float.
    if (name != kFloatLabel && std::ranges::all_of(annotations.layers, &Annotation::is_float)) return;
    const std::optional<Choice> same = choice_where(at_sites, have_same_settings);
    std::optional<Choice> nearest = same ? same : choice_where(at_sites, have_same_operands);
    if (!nearest) nearest = choice_where(at_sites, take_like_times);
    menu_.fixed_plans.push_back({name, is_exact ? same : std::nullopt, nearest});
  }

  std::optional<Choice> choice_where(const std::vector<const Annotation*>& at_sites,
                                     bool (*agree)(const Annotation&, const Annotation&)) const {
    Choice choice;
    for (std::size_t i = 0; i < at_sites.size(); ++i) {
      const std::vector<Candidate>& candidates = menu_.sites[i].candidates;
      const auto found = std::ranges::find_if(
          candidates, [&](const Candidate& each) { return agree(each.annotation, *at_sites[i]); });
      if (found == candidates.end()) return std::nullopt;
      choice.push_back(found - candidates.begin());
    }
    return choice;
  }

  const Graph& graph_;
  const Offers& offers_;
  std::unordered_map<std::string, std::size_t> positions_;  // of nodes
  std::map<std::size_t, Site> sites_;                       // by their first node's position
  std::unordered_map<std::string, std::unordered_set<std::string>> bearers_;  // the layers with each alias
  std::unordered_map<std::string, std::size_t> site_numbers_;                 // by their first node
  std::unordered_set<std::size_t> used_offers_;
  std::unordered_set<std::string> taken_;  // the nodes of the finished sites
  Menu menu_;
};

}  // namespace

Menu make_menu(const Graph& graph, const Offers& offers) { return MenuMaker(graph, offers).make(); }

void keep_plans_with_candidates(Menu& menu) {
  std::erase_if(menu.fixed_plans, [](const FixedPlan& plan) { return !plan.nearest; });
}

void price_nearest_choices(const Menu& menu, Costs& costs) {
  for (const FixedPlan& plan : menu.fixed_plans) {
    if (!plan.nearest) fail("no candidates stand for the plan \"{}\"", plan.name);
    costs.fixed_plans.push_back(costs.total(*plan.nearest));
  }
}

Annotations annotate_choice(const Graph& graph, const Menu& menu, const Choice& choice) {
  return annotate(graph, parse_plan("search", menu.plan_text(choice)), true);
}

std::string toml_string(std::string_view value) {
  std::string quoted = "\"";
  for (const char c : value) {
    const auto code = static_cast<unsigned char>(c);
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += code < ' ' || code == 0x7F ? text("\\u{:04X}", code) : std::string(1, c);
  }
  return quoted + '"';
}

}  // namespace bitwright

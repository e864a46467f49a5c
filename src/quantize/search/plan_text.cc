#include "quantize/search/plan_text.h"

#include <algorithm>
#include <set>

#include "quantize/cost/offers.h"

namespace bitwright {
namespace {

constexpr std::size_t kPlanColumns = 110;

// A name around its first number, which is usually that of a block.
struct NumberedName {
  std::string before;
  std::string number;  // empty if it has none, or is not a plain name
  std::string after;

  explicit NumberedName(const std::string& glob) : before(glob) {
    const std::size_t begin = glob.find_first_of("0123456789");
    if (begin == glob.npos || glob.find_first_of("*?[\\") != glob.npos) return;
    const std::size_t end = std::min(glob.find_first_not_of("0123456789", begin), glob.size());
    before = glob.substr(0, begin);
    number = glob.substr(begin, end - begin);
    after = glob.substr(end);
  }

  std::string with(const std::string& part) const { return number.empty() ? before : before + part + after; }
};

// "h.*.mlp" for all the blocks, and "h.[046].mlp" and "h.1[01].mlp" for some.
std::vector<std::string> abbreviated(const std::vector<std::string>& globs, const Menu& menu) {
  std::map<std::string, Index> missing;  // by family
  for (const Site& site : menu.sites) ++missing[NumberedName(site.glob).with("*")];
  std::map<std::string, std::string> last_digits;  // by all the rest of the name
  const auto decade = [](const NumberedName& name) { return name.number.substr(0, name.number.size() - 1); };
  for (const std::string& glob : globs) {
    const NumberedName name(glob);
    --missing[name.with("*")];
    if (!name.number.empty()) last_digits[name.with(decade(name) + "?")] += name.number.back();
  }
  std::vector<std::string> shorter;
  for (const std::string& glob : globs) {
    const NumberedName name(glob);
    const std::string& digits = last_digits[name.with(decade(name) + "?")];
    std::string each = digits.size() > 1 ? name.with(text("{}[{}]", decade(name), digits)) : glob;
    const auto is_family = [&](const std::string& other) {
      return NumberedName(other).with("*") == name.with("*");
    };
    if (missing.at(name.with("*")) == 0 && std::ranges::count_if(globs, is_family) > 1) each = name.with("*");
    if (std::ranges::count(shorter, each) == 0) shorter.push_back(each);
  }
  return shorter;
}

std::string name_key(std::vector<std::string> globs) {
  for (std::string& glob : globs) glob = toml_string(glob);
  if (globs.size() == 1) return text("name = {}\n", globs[0]);
  std::string line = text("name = [{}]\n", join(globs));
  if (line.size() <= kPlanColumns) return line;
  std::vector<std::string> lines = {" "};
  for (const std::string& glob : globs) {
    if (lines.back().size() > 1 && lines.back().size() + glob.size() + 2 > kPlanColumns)
      lines.emplace_back(" ");
    lines.back() += " " + glob + ",";
  }
  return text("name = [\n{}\n]\n", join(lines, "\n"));
}

// A name from a model may hold anything, and a comment ends at a line break.
std::string comment_line(std::string line) {
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return "# " + line + "\n";
}

struct RuleGroup {
  std::string settings;
  std::string label;
  std::vector<std::string> globs;
  double load = 0;
};

}  // namespace

std::string rules_text(const Menu& menu, const Sensitivity& sensitivity, const Knapsack& knapsack,
                       const Picks& picks, bool abbreviates) {
  std::vector<RuleGroup> groups;
  Choice choice;
  Index float_layers = 0;
  double whole_load = 0;
  for (std::size_t site = 0; site < picks.size(); ++site) {
    const Variant& variant = sensitivity.variants()[site][picks[site]];
    choice.push_back(variant.candidate);
    if (sensitivity.is_float(site, variant)) {
      ++float_layers;
      continue;
    }
    std::string settings = menu.sites[site].candidates[variant.candidate].settings;
    if (!variant.algorithms.is_empty()) settings += text("algorithms = {}\n", variant.algorithms.toml());
    auto group = std::ranges::find(groups, settings, &RuleGroup::settings);
    if (group == groups.end()) group = groups.insert(group, {settings, sensitivity.label(site, variant)});
    group->globs.push_back(menu.sites[site].glob);
    group->load += knapsack.load(site, picks[site]);
    whole_load += knapsack.load(site, picks[site]);
  }
  const auto layers = [](Index count) { return text("{} layer{}", count, count == 1 ? "" : "s"); };
  std::string rules;
  for (const RuleGroup& group : groups) {
    rules += "\n" + comment_line(text("{}: {}, with about {:.0f}% of the error", group.label,
                                      layers(std::ssize(group.globs)),
                                      whole_load > 0 ? 100 * group.load / whole_load : 0));
    rules +=
        "[[rule]]\n" + name_key(abbreviates ? abbreviated(group.globs, menu) : group.globs) + group.settings;
  }
  for (const std::string& settings : menu.closing_rules(choice))
    rules += "\n# This follows the layers around it.\n[[rule]]\n" + settings;
  if (float_layers > 0) rules += "\n" + comment_line(text("Left in float: {}.", layers(float_layers)));
  return rules;
}

std::string inclusion_text(const std::string& plan) {
  return text("\n# No mixture was cheaper than this built-in plan.\n[[rule]]\ninclude = {}\n",
              toml_string(plan));
}

std::string heading_text(const std::vector<std::string>& comments, const Split& split) {
  std::string heading;
  for (const std::string& comment : comments) heading += comment_line(comment);
  return text(
      "{}version = 1\n\n"
      "# How each {} batches of --calib were divided. The same ones calibrate whenever this plan is used.\n"
      "[split]\ncalibration = {}\nselection = {}\nverdict = {}\n",
      heading, split.group(), split.calibration, split.selection, split.verdict);
}

}  // namespace bitwright

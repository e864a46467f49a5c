#include "quantize/cost/costs.h"

#include <algorithm>

#include "quantize/cost/offers.h"

namespace bitwright {

Choice Menu::uniform(std::string_view label) const {
  Choice choice;
  for (const Site& site : sites) {
    const auto found = std::ranges::find(site.candidates, label, &Candidate::label);
    choice.push_back(found == site.candidates.end() ? 0 : found - site.candidates.begin());
  }
  return choice;
}

std::vector<std::string> Menu::closing_rules(const Choice& choice) const {
  std::vector<std::string> rules;
  for (const Follower& follower : followers) {
    const auto is_led = [&](const std::vector<std::size_t>& leaders) {
      return std::ranges::all_of(leaders, [&](std::size_t site) {
        return sites[site].candidates[choice[site]].label == follower.label;
      });
    };
    if (std::ranges::any_of(follower.leaders, is_led)) rules.push_back(follower.settings);
  }
  return rules;
}

std::string Menu::plan_text(const Choice& choice) const {
  std::map<std::string, std::vector<std::string>> globs_by_settings;
  for (std::size_t i = 0; i < sites.size(); ++i) {
    const Candidate& chosen = sites[i].candidates[choice[i]];
    if (!chosen.annotation.is_float())
      globs_by_settings[chosen.settings].push_back(toml_string(sites[i].glob));
  }
  std::string plan = "version = 1\n";
  for (const auto& [settings, globs] : globs_by_settings)
    plan += text("\n[[rule]]\nname = [{}]\n{}", join(globs), settings);
  for (const std::string& settings : closing_rules(choice)) plan += "\n[[rule]]\n" + settings;
  return plan;
}

double Costs::total(const Choice& choice) const {
  double sum = constant;
  for (std::size_t i = 0; i < own.size(); ++i) sum += own[i][choice[i]];
  for (const Coupling& each : couplings) {
    if (!each.stands_for_shared) sum += each.extra[choice[each.sites[0]]][choice[each.sites[1]]];
  }
  for (const SharedCost& each : shared) {
    const auto users = std::ranges::count_if(
        each.users, [&](const std::array<std::size_t, 2>& user) { return choice[user[0]] == user[1]; });
    if (users > 0) sum += each.cost - static_cast<double>(users) * each.share;
  }
  return sum;
}

}  // namespace bitwright

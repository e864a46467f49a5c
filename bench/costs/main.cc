// Prints, as JSON, what a target's cost model says of some uniform and mixed plans. bench/targets.py runs it.
//
//   bitwright_costs plans MODEL TARGET latency|size                          the plans' text
//   bitwright_costs price MODEL TARGET latency|size DATA THREADS [FILE...]   their costs
//
// Each FILE is timed straight after the pricing, while the machine is still in the same state.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <deque>
#include <random>

#include "cluster/trials.h"
#include "quantize/cost/offers.h"
#include "runtime/engine.h"
#include "runtime/load.h"

namespace bitwright {
namespace {

using NamedChoices = std::vector<std::pair<std::string, Choice>>;

// A mixed plan has one label, except at a share of the sites, which each draw one of their candidates.
NamedChoices sample_choices(const Menu& menu) {
  NamedChoices choices;
  for (const Site& site : menu.sites) {
    for (const Candidate& candidate : site.candidates) {
      if (std::ranges::count(choices, candidate.label, &NamedChoices::value_type::first) == 0)
        choices.emplace_back(candidate.label, menu.uniform(candidate.label));
    }
  }
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): both modes must draw the same plans
  for (const auto& [label, percent] : {std::pair("int8", 25U), {"int8-static", 25U}, {"float", 100U}}) {
    Choice choice = menu.uniform(label);
    for (std::size_t i = 0; i < choice.size(); ++i) {
      if (random() % 100 < percent) choice[i] = random() % menu.sites[i].candidates.size();
    }
    choices.emplace_back(percent == 100 ? "mixed" : text("mixed-{}", label), choice);
  }
  return choices;
}

// TOML's strings are also JSON's.
void print_plans(const Menu& menu) {
  std::vector<std::string> fields;
  for (const auto& [name, choice] : sample_choices(menu))
    fields.push_back(text("{}: {}", toml_string(name), toml_string(menu.plan_text(choice))));
  std::puts(text("{{{}}}", join(fields)).c_str());
}

std::vector<std::string> time_files(std::span<const std::string> files, const Workload& workload) {
  std::deque<Engine> engines;
  std::vector<const Engine*> all;
  for (const std::string& file : files)
    all.push_back(&engines.emplace_back(load_model(file).graph, workload.pool));
  std::vector<std::string> times;
  for (const double seconds : time_in_turns(all, workload.sample)) times.push_back(text("{}", seconds));
  return times;
}

void print_prices(const Target& target, const Model& model, std::span<const std::string> arguments) {
  const Data data = arguments[0].empty() ? Data::made_up() : Data::from_path(arguments[0]);
  const Batch batch = data.first(model.graph.inputs, Stacks::split);
  ThreadPool pool(std::stoi(arguments[1]));
  Ranks alone;
  Trials trials(alone);
  const Workload workload{batch.arrays, pool, {}, trials};
  const auto start = std::chrono::steady_clock::now();
  const Menu menu = target.menu(model.graph);
  const Costs costs = target.price(model, menu, workload);
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  const std::vector<std::string> measured = time_files(arguments.subspan(2), workload);

  std::vector<std::string> predicted;
  for (const auto& [name, choice] : sample_choices(menu))
    predicted.push_back(text("{}: {}", toml_string(name), costs.total(choice)));
  std::vector<std::string> fixed;
  for (std::size_t i = 0; i < menu.fixed_plans.size(); ++i)
    fixed.push_back(text("{}: {}", toml_string(menu.fixed_plans[i].name), costs.fixed_plans[i]));
  std::puts(text(R"({{"pricing_seconds": {}, "predicted": {{{}}}, "fixed": {{{}}}, "measured": [{}]}})",
                 took.count(), join(predicted), join(fixed), join(measured))
                .c_str());
}

void run(std::span<const std::string> arguments) {
  const bool lists = arguments.size() == 4 && arguments[0] == "plans";
  if (!lists && (arguments.size() < 6 || arguments[0] != "price"))
    fail("see bench/costs/main.cc for the usage");
  const Model model = load_model(arguments[1]);
  const auto target =
      make_target(arguments[2], arguments[3] == "size" ? Objective::size : Objective::latency);
  if (lists) return print_plans(target->menu(model.graph));
  print_prices(*target, model, arguments.subspan(4));
}

}  // namespace
}  // namespace bitwright

int main(int argc, char** argv) {
  try {
    bitwright::run(std::vector<std::string>(argv + 1, argv + argc));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bitwright_costs: %s\n", error.what());
    return 1;
  }
}

#include "quantize/plan/algorithm_settings.h"

#include <array>

namespace bitwright {
namespace {

struct AlgorithmKind {
  const char* name;
  bool Algorithms::* is_on;
  const char* number_key = nullptr;
  std::optional<double> Algorithms::* number = nullptr;
  double least = 0;  // of that number, which is at most 1
};

// In the order in which they are applied.
constexpr std::array<AlgorithmKind, 6> kAlgorithmKinds = {{
    {"smoothquant", &Algorithms::smoothquant, "alpha", &Algorithms::smoothquant_alpha},
    {"awq", &Algorithms::awq, "alpha", &Algorithms::awq_alpha},
    {"clip", &Algorithms::clip},
    {"weighted_scales", &Algorithms::weighted_scales},
    {"gptq", &Algorithms::gptq, "damping", &Algorithms::damping, 0.0001},
    {"bias_correction", &Algorithms::bias_correction},
}};

const AlgorithmKind& find_algorithm(const Options& entry) {
  const auto name = entry.find("name");
  if (name == entry.end()) fail("this table needs the key \"name\"");
  const std::string* const spelled = std::get_if<std::string>(&name->second);
  if (spelled == nullptr) fail("an algorithm's name must be a string in quotes");
  std::vector<std::string> names;
  for (const AlgorithmKind& kind : kAlgorithmKinds) {
    if (kind.name == *spelled) return kind;
    names.emplace_back(kind.name);
  }
  fail(R"(unknown algorithm "{}"; did you mean "{}"?)", *spelled, nearest(*spelled, names));
}

}  // namespace

void Algorithms::add(const Options& entry) {
  const AlgorithmKind& kind = find_algorithm(entry);
  if (this->*kind.is_on) fail("the algorithm \"{}\" is listed twice", kind.name);
  this->*kind.is_on = true;
  std::vector<std::string> keys = {"name"};
  if (kind.number != nullptr) keys.emplace_back(kind.number_key);
  if (kind.is_on == &Algorithms::clip) keys.emplace_back("activations");
  const OptionReader options(entry, keys);
  if (kind.number != nullptr) this->*kind.number = options.number(kind.number_key, kind.least, 1);
  clips_activations = options.flag("activations").value_or(clips_activations);
}

Algorithms Algorithms::named(const std::vector<std::string>& names) {
  Algorithms algorithms;
  for (const std::string& name : names) algorithms.add({{"name", name}});
  return algorithms;
}

std::vector<std::string> Algorithms::names() const {
  std::vector<std::string> found;
  for (const AlgorithmKind& kind : kAlgorithmKinds) {
    if (this->*kind.is_on) found.emplace_back(kind.name);
  }
  return found;
}

std::string Algorithms::toml() const {
  std::vector<std::string> entries;
  for (const AlgorithmKind& kind : kAlgorithmKinds) {
    if (!(this->*kind.is_on)) continue;
    const std::optional<double> number = kind.number != nullptr ? this->*kind.number : std::nullopt;
    std::string option = number ? text("{} = {}", kind.number_key, *number) : "";
    if (kind.is_on == &Algorithms::clip && !clips_activations) option = "activations = false";
    entries.push_back(option.empty() ? text("\"{}\"", kind.name)
                                     : text("{{ name = \"{}\", {} }}", kind.name, option));
  }
  return text("[{}]", join(entries));
}

}  // namespace bitwright

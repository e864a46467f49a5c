#include "quantize/card/card.h"

#include <algorithm>
#include <filesystem>

#include "base/letter_case.h"
#include "quantize/plan/toml_file.h"

namespace bitwright {
namespace {

// Those that name no one card.
const std::vector<std::string> kOtherTargets = {"cpu", "onnxruntime", "tenstorrent", "cadence"};
const std::vector<std::string> kCardKeys = {"architecture", "cores",      "clock_mhz",
                                            "utilization",  "memory_gib", "bandwidth_gb_s"};

toml::table card_table(const std::string& name) {
  const std::initializer_list<std::pair<std::string_view, std::string_view>> files = {
#include "builtin_devices.inc"
  };
  std::vector<std::string> names = kOtherTargets;
  for (const auto& [built_in, toml] : files) {
    if (built_in == lower_case(name)) return parse_toml(name, toml);
    names.emplace_back(built_in);
  }
  const std::filesystem::path path = name;
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored) && !path.has_extension())
    fail(R"({}: unknown target, and no file has that name; did you mean "{}"?)", name,
         nearest(lower_case(name), names));
  return read_toml(path);
}

Options card_options(const std::string& name) {
  Options options;
  for (const auto& [key, value] : card_table(name)) {
    if (key == "version") continue;
    Option& option = options[std::string(key.str())];
    if (value.is_string()) option = value.as_string()->get();
    if (value.is_integer()) option = value.as_integer()->get();
    if (value.is_floating_point()) option = value.as_floating_point()->get();
  }
  return options;
}

Card make_card(const std::string& name, const Options& options) {
  const OptionReader read(options, kCardKeys);
  for (const std::string& key : kCardKeys) {
    if (!read.has(key)) fail("a device file needs the key \"{}\"", key);
  }
  const auto number = [&](const std::string& key, double least, double most) {
    return read.number(key, least, most).value_or(least);
  };
  const bool is_wormhole = read.choice("architecture", {"wormhole", "blackhole"}) == 0U;
  return {.name = name,
          .architecture = is_wormhole ? Arithmetic::Device::wormhole : Arithmetic::Device::blackhole,
          .cores = read.integer("cores", 1, 1 << 20).value_or(1),
          .clock = number("clock_mhz", 1, 1e5) * 1e6,
          .utilization = number("utilization", 0.001, 1),
          .memory = static_cast<Index>(number("memory_gib", 0, 1e6) * 0x1p30),
          .bandwidth = number("bandwidth_gb_s", 0.001, 1e9) * 1e9};
}

}  // namespace

bool names_card(const std::string& target) {
  if (target.empty() || std::ranges::count(kOtherTargets, lower_case(target)) > 0) return false;
  const Options options = card_options(target);
  return !options.contains("candidate") &&
         std::ranges::any_of(kCardKeys, [&](const std::string& key) { return options.contains(key); });
}

Card load_card(const std::string& name_or_path) {
  const Options options = card_options(name_or_path);
  return with_context(name_or_path, [&] { return make_card(name_or_path, options); });
}

}  // namespace bitwright

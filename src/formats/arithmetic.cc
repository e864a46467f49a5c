#include "formats/arithmetic.h"

namespace bitwright {
namespace {

// In the order of their enums.
const std::vector<std::string> kDeviceNames = {"cpu", "cadence", "wormhole", "blackhole"};
const std::vector<std::string> kFidelityNames = {"lofi", "hifi2", "hifi3", "hifi4"};
const std::vector<std::string> kAccumulatorNames = {"bf16", "f32"};

}  // namespace

Arithmetic make_arithmetic(const Options& options) {
  const OptionReader read(options, {"device", "split", "fidelity", "accumulator", "k_block"});
  Arithmetic result;
  result.device = read.choice<Arithmetic::Device>("device", kDeviceNames).value_or(result.device);
  result.split = read.flag("split").value_or(false);
  if (result.split && result.device == Arithmetic::Device::cadence) fail("Cadence has no split linear layer");
  for (const char* key : {"fidelity", "accumulator", "k_block"}) {
    if (read.has(key) && !result.is_tenstorrent())
      fail(R"("{}" needs device = "wormhole" or "blackhole")", key);
  }
  result.fidelity = read.choice<Arithmetic::Fidelity>("fidelity", kFidelityNames).value_or(result.fidelity);
  result.accumulator =
      read.choice<Arithmetic::Accumulator>("accumulator", kAccumulatorNames).value_or(result.accumulator);
  result.k_block = read.integer("k_block", 1, 1 << 30).value_or(0);
  if (result.k_block % 32 != 0) fail("a K block of {} values is not whole tiles of 32", result.k_block);
  return result;
}

Options options_of(const Arithmetic& arithmetic) {
  Options options;
  if (arithmetic.device != Arithmetic::Device::cpu)
    options["device"] = kDeviceNames[static_cast<std::size_t>(arithmetic.device)];
  if (arithmetic.split) options["split"] = true;
  if (!arithmetic.is_tenstorrent()) return options;
  options["fidelity"] = kFidelityNames[static_cast<std::size_t>(arithmetic.fidelity)];
  options["accumulator"] = kAccumulatorNames[static_cast<std::size_t>(arithmetic.accumulator)];
  if (arithmetic.k_block > 0) options["k_block"] = arithmetic.k_block;
  return options;
}

}  // namespace bitwright

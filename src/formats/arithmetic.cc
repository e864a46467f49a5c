#include "formats/arithmetic.h"

#include <algorithm>

#include "formats/format.h"

namespace bitwright {
namespace {

// In the order of their enums.
const std::vector<std::string> kDeviceNames = {"cpu", "cadence", "wormhole", "blackhole"};
const std::vector<std::string> kFidelityNames = {"lofi", "hifi2", "hifi3", "hifi4"};
const std::vector<std::string> kAccumulatorNames = {"bf16", "f32"};
const std::vector<std::string> kEngineKernelNames = {"minimal_matmul", "matmul"};

const std::vector<std::string> kEngineKeys = {"fidelity",      "accumulator", "k_block", "kernel",
                                              "packer_l1_acc", "reload",      "k_chunk", "approximate"};

Index read_whole_tiles(const OptionReader& read, const std::string& key, std::string_view what) {
  const Index size = read.integer(key, 1, 1 << 30).value_or(0);
  if (size % kEngineTile != 0) {
    fail("{} of {} values is not whole tiles: \"{}\" must be a multiple of {}, such as {}", what, size, key,
         kEngineTile, round_up(size, kEngineTile));
  }
  return size;
}

void read_engine_settings(const OptionReader& read, Arithmetic& result) {
  using Kernel = Arithmetic::Kernel;
  result.fidelity = read.choice<Arithmetic::Fidelity>("fidelity", kFidelityNames).value_or(result.fidelity);
  result.accumulator =
      read.choice<Arithmetic::Accumulator>("accumulator", kAccumulatorNames).value_or(result.accumulator);
  result.k_block = read_whole_tiles(read, "k_block", "a K block");
  result.k_chunk = read_whole_tiles(read, "k_chunk", "a chunk");
  result.approximate = read.flag("approximate").value_or(false);
  result.packer_l1_acc = read.flag("packer_l1_acc").value_or(true);
  result.reloads_tf32 = read.choice("reload", {"f32", "tf32"}).value_or(0) == 1;
  // minimal_matmul never spills or reloads, so a plan that asks for either means the other kernel.
  const Kernel usual = result.packer_l1_acc && !read.has("reload") ? Kernel::minimal_matmul : Kernel::matmul;
  result.kernel = read.choice<Kernel>("kernel", kEngineKernelNames).value_or(usual);
  if (result.reloads_tf32 && (result.kernel != Kernel::matmul || !result.has_f32_accumulator()))
    fail(
        R"(reload = "tf32" needs accumulator = "f32" and kernel = "matmul"; nothing else reloads a float32)");
}

void check_engine_format(const Format& format, std::string_view part) {
  if (format.name == "bfloat2_b")
    fail("{} cannot be bfloat2_b: the matrix engine has no bfloat2_b product; the least is bfloat4_b", part);
  const std::vector<std::string> known = {"f32", "tf32", "bf16", "bfloat8_b", "bfloat4_b"};
  if (!format.name.empty() && std::ranges::count(known, format.name) == 0)
    fail("{} cannot be {} on Tenstorrent's matrix engine; use one of {}", part, format.name, join(known));
  Format plain = format.name.empty() ? format : find_format(format.name);
  plain.packer = format.packer;
  if (format != plain)
    fail("{} cannot be {} on the matrix engine: only its packer can be chosen", part, to_string(format));
}

}  // namespace

Index Arithmetic::blocks_added_in_l1(Index blocks, bool has_bias) const {
  if (kernel == Kernel::minimal_matmul) return blocks;
  if (!packer_l1_acc || blocks < 2) return 0;
  return has_bias ? blocks : blocks - 1;
}

Arithmetic make_arithmetic(const Options& options) {
  std::vector<std::string> keys = kEngineKeys;
  keys.insert(keys.end(), {"device", "split", "narrow"});
  const OptionReader read(options, keys);
  Arithmetic result;
  result.device = read.choice<Arithmetic::Device>("device", kDeviceNames).value_or(result.device);
  result.split = read.flag("split").value_or(false);
  if (result.split && result.device == Arithmetic::Device::cadence) fail("Cadence has no split linear layer");
  result.narrow = read.flag("narrow").value_or(false);
  if (result.narrow && (result.split || result.device != Arithmetic::Device::cpu))
    fail(R"("narrow" is for attention on the CPU, and goes with no other key)");
  if (result.is_tenstorrent()) {
    read_engine_settings(read, result);
    return result;
  }
  for (const std::string& key : kEngineKeys) {
    if (read.has(key)) fail(R"("{}" needs device = "wormhole" or "blackhole")", key);
  }
  return result;
}

Options options_of(const Arithmetic& arithmetic) {
  Options options;
  if (arithmetic.device != Arithmetic::Device::cpu)
    options["device"] = kDeviceNames[static_cast<std::size_t>(arithmetic.device)];
  if (arithmetic.split) options["split"] = true;
  if (arithmetic.narrow) options["narrow"] = true;
  if (!arithmetic.is_tenstorrent()) return options;
  options["fidelity"] = kFidelityNames[static_cast<std::size_t>(arithmetic.fidelity)];
  options["accumulator"] = kAccumulatorNames[static_cast<std::size_t>(arithmetic.accumulator)];
  if (arithmetic.k_block > 0) options["k_block"] = arithmetic.k_block;
  if (arithmetic.k_chunk > 0) options["k_chunk"] = arithmetic.k_chunk;
  if (arithmetic.kernel != Arithmetic::Kernel::minimal_matmul || !arithmetic.packer_l1_acc)
    options["kernel"] = kEngineKernelNames[static_cast<std::size_t>(arithmetic.kernel)];
  if (!arithmetic.packer_l1_acc) options["packer_l1_acc"] = false;
  if (arithmetic.reloads_tf32) options["reload"] = std::string("tf32");
  if (arithmetic.approximate) options["approximate"] = true;
  return options;
}

void check_narrow_format(const Arithmetic& arithmetic, const Format& activations) {
  const auto is_it = [&](const char* name) { return activations == find_format(name); };
  if (arithmetic.narrow && !is_it("bf16") && !is_it("int8") && !is_it("uint8")) {
    fail(R"(narrow attention needs activations of "bf16", or "int8" or "uint8" with per = "row"; found {})",
         to_string(activations));
  }
}

void check_engine_formats(const Arithmetic& arithmetic, const Format& weights, const Format& activations,
                          const Format& bias, const Format& outputs) {
  if (!arithmetic.is_tenstorrent()) return;
  check_engine_format(weights, "weights");
  check_engine_format(activations, "activations");
  check_engine_format(bias, "a bias");
  check_engine_format(outputs, "outputs");
  if (outputs.name == "tf32") fail("the matrix engine's results cannot be packed as tf32; use f32 or bf16");
}

}  // namespace bitwright

// The matrix engine's kernels against its reference. test_tenstorrent.py checks both against the vendor's
// vectors.
#include "kernels/gemm/engine.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/memory.h"
#include "kernels/gemm/engine_reference.h"
#include "kernels/gemm/weights.h"
#include "support.h"

namespace bitwright {
namespace {

// Each kind stresses another step: ties and cancellation, the fast path's limits, underflow, and any bits at
// all.
float engine_operand(testing::Random& random, std::int64_t kind, std::int64_t centre) {
  const auto with_exponent = [&](std::int64_t exponent) {
    const auto field = static_cast<std::uint32_t>(std::clamp<std::int64_t>(exponent, 0, 255));
    const auto rest = static_cast<std::uint32_t>(random.integer(0, UINT32_MAX));
    return std::bit_cast<float>((rest & (random.coin() ? 0x807FFFFF : 0x80600000)) | field << 23);
  };
  if (kind == 0) return random.normal();
  if (kind == 1) return std::ldexp(static_cast<float>(random.integer(-2, 2)), random.coin() ? 0 : -12);
  if (kind == 2) return random.integer(0, 7) > 0 ? 0 : with_exponent(centre + random.integer(0, 14));
  if (kind == 3) return with_exponent(centre - random.integer(0, 2));
  if (kind == 4)
    return random.integer(0, 300) > 0 ? random.normal() : with_exponent(random.integer(-40, 295));
  return with_exponent(random.integer(-5, 260));
}

std::vector<float> engine_operands(testing::Random& random, Index count) {
  const std::array<std::int64_t, 10> centres = {3, 30, 64, 67, 96, 98, 127, 175, 192, 254};
  const std::int64_t kind = random.integer(0, 5);
  const std::int64_t centre = centres[random.integer(0, centres.size() - 1)];
  std::vector<float> values(count);
  for (float& value : values) value = engine_operand(random, kind, centre);
  return values;
}

MatrixEngine any_engine(testing::Random& random) {
  Arithmetic arithmetic{.device =
                            random.coin() ? Arithmetic::Device::wormhole : Arithmetic::Device::blackhole};
  arithmetic.fidelity = static_cast<Arithmetic::Fidelity>(random.integer(0, 3));
  arithmetic.accumulator = static_cast<Arithmetic::Accumulator>(random.integer(0, 1));
  arithmetic.k_block = kEngineTile * random.integer(0, 3);
  arithmetic.kernel = static_cast<Arithmetic::Kernel>(random.integer(0, 1));
  arithmetic.packer_l1_acc = random.coin();
  arithmetic.reloads_tf32 = arithmetic.kernel == Arithmetic::Kernel::matmul && random.coin();
  Format output = find_format(random.coin() ? "f32" : random.coin() ? "bf16" : "bfloat8_b");
  output.packer = Packer::none;
  return {arithmetic, output};
}

TEST(MatrixEngine, EveryKernelEqualsTheReference) {
  testing::Random random(7);
  for (int trial = 0; trial < 600; ++trial) {
    const MatrixEngine engine = any_engine(random);
    const Index rows = random.integer(1, 6);
    const Index columns = random.integer(1, trial % 8 == 0 ? 70 : 18);
    const Index depth = random.integer(0, trial % 8 == 1 ? 600 : 130);
    const std::vector<float> x = engine_operands(random, rows * depth);
    const std::vector<float> w = engine_operands(random, depth * columns);
    const std::vector<float> bias = engine_operands(random, random.coin() ? columns : 0);
    const std::vector<float> expected = reference::engine_product(engine, x, w, bias, rows, columns);

    for (const GemmKernel* kernel : gemm_kernels()) {
      if (kernel->lane != Lane::f32) continue;
      const Index width = kernel->panel_width;
      std::vector<float> panel(kEnginePiece * width);
      const auto weights = [&](Index index, Index first, Index steps) {
        pack_float_panel(*kernel, {&w[first * columns + index * width], 1, columns},
                         std::min(width, columns - index * width), steps, panel.data());
        truncate_weights(engine.arithmetic, panel);
        return EnginePanel{panel.data()};
      };
      const Index stride = round_up(columns, 16);
      std::vector<float> sums(rows * stride, NAN);
      sum_on_engine(engine, *kernel,
                    {x.data(), depth, rows, columns, depth, weights, bias.empty() ? nullptr : bias.data(),
                     sums.data(), stride},
                    allocate(engine_scratch_bytes(*kernel, rows, stride)).get());
      for (Index i = 0; i < rows * columns; ++i) {
        ASSERT_EQ(std::bit_cast<std::uint32_t>(sums[i / columns * stride + i % columns]),
                  std::bit_cast<std::uint32_t>(expected[i]))
            << kernel->name << ", trial " << trial << ", " << spell_options(options_of(engine.arithmetic));
      }
    }
  }
}

}  // namespace
}  // namespace bitwright

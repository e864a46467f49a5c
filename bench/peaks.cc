// Prints, as JSON, this CPU's peak rates and what each GEMM kernel reaches on operands that stay in the
// cache. Rates are in Gop/s on all the threads together, and a multiply-add counts as two operations.
//
//   bitwright_peaks [THREADS]
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <functional>
#include <string>

#include "base/memory.h"
#include "base/text.h"
#include "base/thread_pool.h"
#include "kernels/gemm/weights.h"

namespace bitwright {
namespace {

struct Contender {
  std::string name;
  double operations;  // in one call
  std::function<void(int thread)> call;
  double best = 0;
};

#ifdef __x86_64__
constexpr int kRepeats = 1000;
constexpr int kChains = 12;

// A loop of registers alone, over twelve independent sums, whose number `body` sees as \n.
// Registers 12 to 15 are free for operands.
#define BITWRIGHT_PEAK_LOOP(body)                                                                        \
  [](int) {                                                                                              \
    int left = kRepeats;                                                                                 \
    asm volatile("vzeroall\n1:\n.irp n,0,1,2,3,4,5,6,7,8,9,10,11\n" body                                 \
                 "\n.endr\ndec %0\njnz 1b\nvzeroupper"                                                   \
                 : "+r"(left)                                                                            \
                 :                                                                                       \
                 : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", \
                   "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");                                \
  }

// The int8 peak without VNNI is that of the three instructions that can saturate.
std::vector<Contender> instruction_peaks() {
  const auto operations = [](int products) { return 2.0 * kRepeats * kChains * products; };
  if (active_isa() == Isa::portable) return {};
  std::vector<Contender> peaks = {
      {"fp32", operations(8), BITWRIGHT_PEAK_LOOP("vfmadd231ps %%ymm12, %%ymm13, %%ymm\\n")},
      {"int8", operations(32),
       BITWRIGHT_PEAK_LOOP("vpmaddubsw %%ymm12, %%ymm13, %%ymm15\nvpmaddwd %%ymm14, %%ymm15, %%ymm15\n"
                           "vpaddd %%ymm15, %%ymm\\n, %%ymm\\n")}};
  if (active_isa() >= Isa::avx512) {
    peaks.push_back({"fp32", operations(16), BITWRIGHT_PEAK_LOOP("vfmadd231ps %%zmm12, %%zmm13, %%zmm\\n")});
    peaks.push_back(
        {"int8", operations(64),
         BITWRIGHT_PEAK_LOOP("vpmaddubsw %%zmm12, %%zmm13, %%zmm15\nvpmaddwd %%zmm14, %%zmm15, %%zmm15\n"
                             "vpaddd %%zmm15, %%zmm\\n, %%zmm\\n")});
  }
  if (active_isa() >= Isa::avx512_bf16) {
    peaks.push_back({"bf16", operations(32), BITWRIGHT_PEAK_LOOP("vdpbf16ps %%zmm12, %%zmm13, %%zmm\\n")});
  }
  if (active_isa() >= Isa::avx512_vnni) {
    peaks.push_back({"int8", operations(64), BITWRIGHT_PEAK_LOOP("vpdpbusd %%zmm12, %%zmm13, %%zmm\\n")});
  }
  return peaks;
}
#else
std::vector<Contender> instruction_peaks() { return {}; }
#endif

Contender kernel_contender(const GemmKernel& kernel, int threads) {
  const Index rows = 4 * kernel.tile_rows;
  const Index steps = chunk_steps(kernel);
  const Index left_stride = steps * kLaneBytes + static_cast<Index>(kCacheLine);
  const Index width_bytes = kernel.panel_width * kLaneBytes;
  const Index bytes = steps * width_bytes + rows * (left_stride + width_bytes);
  const std::shared_ptr<std::byte> memory = allocate(threads * bytes);
  std::memset(memory.get(), 0, threads * bytes);
  const auto call = [=](int thread) {
    std::byte* const panel = memory.get() + thread * bytes;
    std::byte* const left = panel + steps * width_bytes;
    kernel.multiply({left, left_stride, rows, panel, kernel.panel_width, steps, left + rows * left_stride,
                     width_bytes, false});
  };
  const Index products = rows * kernel.panel_width * steps * values_per_step(kernel.lane);
  return {std::string(kernel.name), 2.0 * static_cast<double>(products), call};
}

// The contenders take turns, in bursts of about a millisecond, and each keeps its best.
void race(const std::vector<Contender*>& contenders, ThreadPool& pool) {
  constexpr int kRounds = 150;
  constexpr int kCalls = 200;
  for (int round = 0; round < kRounds; ++round) {
    for (Contender* contender : contenders) {
      const auto start = std::chrono::steady_clock::now();
      pool.run(pool.threads(), [&](Index task, int) {
        for (int i = 0; i < kCalls; ++i) contender->call(static_cast<int>(task));
      });
      const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
      contender->best =
          std::max(contender->best, contender->operations * kCalls * pool.threads() / time.count());
    }
  }
}

void report(int threads) {
  ThreadPool pool(threads);
  std::vector<Contender> peaks = instruction_peaks();
  std::vector<Contender> kernels;
  for (const GemmKernel* kernel : gemm_kernels())
    kernels.push_back(kernel_contender(*kernel, pool.threads()));
  std::vector<Contender*> all;
  for (std::vector<Contender>* list : {&peaks, &kernels}) {
    for (Contender& contender : *list) all.push_back(&contender);
  }
  race(all, pool);

  // Where we have no loop of instructions for a CPU, its best kernel stands in.
  double fp32 = 0;
  double bf16 = 0;  // stays 0 without a bf16 unit
  double int8 = 0;
  for (const Contender* contender : all) {
    double& peak = contender->name.ends_with("32") ? fp32 : contender->name.ends_with("bf16") ? bf16 : int8;
    peak = std::max(peak, contender->best);
  }
  std::vector<std::string> rates;
  rates.reserve(kernels.size());
  for (const Contender& kernel : kernels) rates.push_back(text(R"("{}": {:.1f})", kernel.name, kernel.best));
  std::puts(text(R"({{"fp32_gops": {:.1f}, "bf16_gops": {:.1f}, "int8_gops": {:.1f}, "kernels": {{{}}}}})",
                 fp32, bf16, int8, join(rates))
                .c_str());
}

}  // namespace
}  // namespace bitwright

int main(int argc, char** argv) {
  try {
    bitwright::report(argc > 1 ? std::stoi(argv[1]) : 0);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bitwright_peaks: %s\n", error.what());
    return 1;
  }
}

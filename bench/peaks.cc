// Prints, as JSON, this CPU's peak rates and what each GEMM kernel reaches on operands that stay in the
// cache. Rates are in Gop/s on all the threads together, and a multiply-add counts as two operations.
//
//   bitwright_peaks [THREADS [SECONDS]]
#include "kernels/peaks.h"

#include <chrono>
#include <cstdio>
#include <cstring>
#include <string>

#include "base/memory.h"
#include "base/text.h"
#include "kernels/gemm/weights.h"

namespace bitwright {
namespace {

TimedLoop kernel_loop(const GemmKernel& kernel, int threads) {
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
  return {2.0 * static_cast<double>(products), call};
}

// What the pool adds to a job whose tasks take a microsecond each.
double fork_and_join_microseconds(ThreadPool& pool) {
  using Clock = std::chrono::steady_clock;
  constexpr int kJobs = 200;
  const auto task = [](Index, int) {
    for (const auto end = Clock::now() + std::chrono::microseconds(1); Clock::now() < end;) {
    }
  };
  const auto best_time = [&](Index tasks) {
    std::chrono::duration<double, std::micro> best = std::chrono::hours(1);
    for (int round = 0; round < 20; ++round) {
      const auto start = Clock::now();
      for (int job = 0; job < kJobs; ++job) pool.run(tasks, task);
      best = std::min<decltype(best)>(best, Clock::now() - start);
    }
    return best.count() / kJobs;
  };
  return best_time(pool.threads()) - best_time(1);
}

void report(int threads, double seconds) {
  ThreadPool pool(threads);
  const ComputePeaks peaks = measure_compute_peaks(pool, seconds / 2);
  const std::vector<const GemmKernel*> kernels = gemm_kernels();
  std::vector<TimedLoop> loops;
  loops.reserve(kernels.size());
  for (const GemmKernel* kernel : kernels) loops.push_back(kernel_loop(*kernel, pool.threads()));
  race(loops, pool, seconds / 2);

  std::vector<std::string> rates;
  rates.reserve(kernels.size());
  for (std::size_t i = 0; i < kernels.size(); ++i) {
    rates.push_back(text(R"("{}": {:.1f})", kernels[i]->name, loops[i].best_rate / 1e9));
  }
  std::puts(text(R"({{"fp32_gops": {:.1f}, "bf16_gops": {:.1f}, "int16_gops": {:.1f}, "int8_gops": {:.1f}, )"
                 R"("fork_and_join_us": {:.2f}, "kernels": {{{}}}}})",
                 peaks.f32 / 1e9, peaks.bf16 / 1e9, peaks.int16 / 1e9, peaks.int8 / 1e9,
                 fork_and_join_microseconds(pool), join(rates))
                .c_str());
}

}  // namespace
}  // namespace bitwright

int main(int argc, char** argv) {
  try {
    bitwright::report(argc > 1 ? std::stoi(argv[1]) : 0, argc > 2 ? std::stod(argv[2]) : 2);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bitwright_peaks: %s\n", error.what());
    return 1;
  }
}

#include "kernels/peaks.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <vector>

#include "base/cpu.h"

namespace bitwright {
namespace {

constexpr int kRepeats = 1000;

struct PeakLoop {
  Isa isa;
  double ComputePeaks::* peak;
  int products;  // in one repeat
  void (*call)(int thread);
};

// Twelve independent sums of four lanes.
template <class T>
void plain_loop(int /*thread*/) {
  using Vector [[gnu::vector_size(16)]] = T;
  const volatile T unknown = 1;
  const Vector factor = Vector{} + unknown;
  Vector sums[12];
  for (Vector& sum : sums) sum = Vector{} + unknown;
  for (int i = 0; i < kRepeats; ++i) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * factor + factor;
  }
  for (const Vector& sum : sums) asm volatile("" : : "m"(sum));
}

// In these loops, `body` is repeated for each of the independent sums, whose register it sees as \n.
#ifdef __x86_64__
constexpr int kChains = 12;  // registers 12 to 15 are free for operands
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
// The fewest instructions for bytes without VNNI: two steps' products are added in 16 bits, and then widened.
#define BITWRIGHT_TWO_BYTE_STEPS(r)                                                                     \
  "vpmaddubsw " r "12," r "13," r "14\n vpmaddubsw " r "12," r "13," r "15\n vpaddw " r "14," r "15," r \
  "15\n vpmaddwd " r "12," r "15," r "15\n vpaddd " r "15," r "\\n," r "\\n"
#elif defined(__aarch64__)
constexpr int kChains = 16;  // registers 0 and 1 are the operands
#define BITWRIGHT_PEAK_LOOP(body)                                                                        \
  [](int) {                                                                                              \
    int left = kRepeats;                                                                                 \
    asm volatile(                                                                                        \
        ".irp n,0,1,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\nmovi v\\n\\().2d, 0\n.endr\n"       \
        "1:\n.irp n,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n" body                              \
        "\n.endr\nsubs %w0, %w0, 1\nb.ne 1b"                                                             \
        : "+r"(left)                                                                                     \
        :                                                                                                \
        : "cc", "v0", "v1", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", \
          "v27", "v28", "v29", "v30", "v31");                                                            \
  }
#endif

std::vector<PeakLoop> peak_loops() {
  using Peaks = ComputePeaks;
  if (active_isa() == Isa::portable) {
    return {{Isa::portable, &Peaks::f32, 12 * 4, plain_loop<float>},
            {Isa::portable, &Peaks::int16, 12 * 4, plain_loop<std::uint32_t>}};
  }
  std::vector<PeakLoop> loops = {
#ifdef __x86_64__
      {Isa::avx2, &Peaks::f32, kChains * 8, BITWRIGHT_PEAK_LOOP("vfmadd231ps %%ymm12, %%ymm13, %%ymm\\n")},
      {Isa::avx2, &Peaks::int16, kChains * 16,
       BITWRIGHT_PEAK_LOOP("vpmaddwd %%ymm12, %%ymm13, %%ymm15\nvpaddd %%ymm15, %%ymm\\n, %%ymm\\n")},
      {Isa::avx2, &Peaks::int8, kChains * 64, BITWRIGHT_PEAK_LOOP(BITWRIGHT_TWO_BYTE_STEPS("%%ymm"))},
      {Isa::avx_vnni, &Peaks::int16, kChains * 16,
       BITWRIGHT_PEAK_LOOP("%{vex%} vpdpwssd %%ymm12, %%ymm13, %%ymm\\n")},
      {Isa::avx_vnni, &Peaks::int8, kChains * 32,
       BITWRIGHT_PEAK_LOOP("%{vex%} vpdpbusd %%ymm12, %%ymm13, %%ymm\\n")},
      {Isa::avx512, &Peaks::f32, kChains * 16, BITWRIGHT_PEAK_LOOP("vfmadd231ps %%zmm12, %%zmm13, %%zmm\\n")},
      {Isa::avx512, &Peaks::int16, kChains * 32,
       BITWRIGHT_PEAK_LOOP("vpmaddwd %%zmm12, %%zmm13, %%zmm15\nvpaddd %%zmm15, %%zmm\\n, %%zmm\\n")},
      {Isa::avx512, &Peaks::int8, kChains * 128, BITWRIGHT_PEAK_LOOP(BITWRIGHT_TWO_BYTE_STEPS("%%zmm"))},
      {Isa::avx512_vnni, &Peaks::int16, kChains * 32,
       BITWRIGHT_PEAK_LOOP("vpdpwssd %%zmm12, %%zmm13, %%zmm\\n")},
      {Isa::avx512_vnni, &Peaks::int8, kChains * 64,
       BITWRIGHT_PEAK_LOOP("vpdpbusd %%zmm12, %%zmm13, %%zmm\\n")},
      // Twelve sums do not quite cover this instruction's latency, so registers 20 to 29 hold ten more.
      {Isa::avx512_bf16, &Peaks::bf16, (kChains + 10) * 32,
       BITWRIGHT_PEAK_LOOP("vdpbf16ps %%zmm12, %%zmm13, %%zmm\\n\n"
                           ".if \\n < 10\nvdpbf16ps %%zmm12, %%zmm13, %%zmm2\\n\n.endif")},
#elif defined(__aarch64__)
      // The later instructions are given by their codes, which any assembler takes: sdot and usmmla.
      {Isa::neon, &Peaks::f32, kChains * 4, BITWRIGHT_PEAK_LOOP("fmla v\\n\\().4s, v0.4s, v1.4s")},
      {Isa::neon, &Peaks::int16, kChains * 4, BITWRIGHT_PEAK_LOOP("smlal v\\n\\().4s, v0.4h, v1.4h")},
      {Isa::neon_dotprod, &Peaks::int8, kChains * 16, BITWRIGHT_PEAK_LOOP(".inst 0x4e819400 + \\n")},
      {Isa::neon_i8mm, &Peaks::int8, kChains * 32, BITWRIGHT_PEAK_LOOP(".inst 0x4e81ac00 + \\n")},
#endif
  };
  std::erase_if(loops, [](const PeakLoop& loop) { return !includes(active_isa(), loop.isa); });
  return loops;
}

}  // namespace

// All threads stop at one moment, so a thread that starts late costs only its own part.
void race(std::span<TimedLoop> loops, ThreadPool& pool, double seconds) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kBurst{1};
  constexpr int kCallsAtOnce = 2;  // between looks at the clock
  const auto end = Clock::now() + std::chrono::duration<double>(seconds);
  do {
    for (TimedLoop& loop : loops) {
      std::vector<double> calls(pool.threads());
      const auto start = Clock::now();
      pool.run(pool.threads(), [&](Index task, int thread) {
        int count = 0;
        do {
          for (int i = 0; i < kCallsAtOnce; ++i) loop.call(thread);
          count += kCallsAtOnce;
        } while (Clock::now() < start + kBurst);
        calls[task] = count;
      });
      const std::chrono::duration<double> time = Clock::now() - start;
      const double operations = loop.operations * std::reduce(calls.begin(), calls.end());
      loop.best_rate = std::max(loop.best_rate, operations / time.count());
    }
  } while (Clock::now() < end);
}

ComputePeaks measure_compute_peaks(ThreadPool& pool, double seconds) {
  const std::vector<PeakLoop> loops = peak_loops();
  std::vector<TimedLoop> timed;
  timed.reserve(loops.size());
  for (const PeakLoop& loop : loops) timed.push_back({2.0 * kRepeats * loop.products, loop.call});
  race(timed, pool, seconds);
  ComputePeaks peaks{};
  for (std::size_t i = 0; i < loops.size(); ++i) {
    peaks.*loops[i].peak = std::max(peaks.*loops[i].peak, timed[i].best_rate);
  }
  peaks.int8 = std::max(peaks.int8, peaks.int16);  // bytes can always be widened
  return peaks;
}

}  // namespace bitwright

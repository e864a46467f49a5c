#include "base/float_mode.h"

#include <cfenv>

namespace bitwright {

#ifdef __x86_64__

// The low half is MXCSR. The high half is the x87's control word, by which the C library rounds decimals.
namespace {
constexpr std::uint32_t kStandardControls = 0x037f'1f80;
constexpr std::uint32_t kFlushControls = 0x8040;  // FTZ and DAZ
constexpr std::uint32_t kStatusFlags = 0x3f;
}  // namespace

FloatMode current_float_mode() {
  std::uint16_t x87 = 0;
  asm volatile("fnstcw %0" : "=m"(x87));
  return FloatMode{std::uint32_t{x87} << 16 | (__builtin_ia32_stmxcsr() & ~kStatusFlags)};
}

void set_float_mode(FloatMode mode) {
  const auto wanted = static_cast<std::uint32_t>(mode);
  const std::uint32_t changes = wanted ^ static_cast<std::uint32_t>(current_float_mode());
  if ((changes & 0xffff) != 0) {
    __builtin_ia32_ldmxcsr((wanted & 0xffff) | (__builtin_ia32_stmxcsr() & kStatusFlags));
  }
  if (changes >> 16 != 0) {
    const auto x87 = static_cast<std::uint16_t>(wanted >> 16);
    asm volatile("fnclex\n fldcw %0" : : "m"(x87));  // a flag left set would trap once it is unmasked
  }
}

#elif defined(__aarch64__)

// FPCR, which holds no flags.
namespace {
constexpr std::uint32_t kStandardControls = 0;
constexpr std::uint32_t kFlushControls = 1U << 24;  // FZ
}  // namespace

FloatMode current_float_mode() {
  std::uint64_t controls = 0;
  asm volatile("mrs %0, fpcr" : "=r"(controls));
  return FloatMode{static_cast<std::uint32_t>(controls)};
}

void set_float_mode(FloatMode mode) {
  if (mode != current_float_mode()) asm volatile("msr fpcr, %0" : : "r"(static_cast<std::uint64_t>(mode)));
}

#else

// Standard C++ reaches only the rounding.
namespace {
constexpr std::uint32_t kStandardControls = FE_TONEAREST;
constexpr std::uint32_t kFlushControls = 0;
}  // namespace

FloatMode current_float_mode() { return FloatMode{static_cast<std::uint32_t>(std::fegetround())}; }
void set_float_mode(FloatMode mode) { std::fesetround(static_cast<int>(mode)); }

#endif

FloatMode standard_float_mode(Denormals denormals) {
  return FloatMode{kStandardControls | (denormals == Denormals::flushed ? kFlushControls : 0)};
}

}  // namespace bitwright

// The CPU's floating-point mode: how it rounds, what traps, and what becomes of denormal numbers.
//
// Each thread has its own. A ThreadPool runs a job's tasks in the mode of the job's caller.
#pragma once

#include <cstdint>

namespace bitwright {

enum class Denormals : std::uint8_t {
  kept,    ///< as IEEE 754 has it. Many CPUs take a hundred cycles or more to multiply one.
  flushed  ///< taken as zero, both as operands and as results
};

/// The control bits of the CPU's registers, without the flags that record what has happened.
enum class FloatMode : std::uint32_t {};

/// Rounds to the nearest, and traps nothing.
FloatMode standard_float_mode(Denormals denormals);

FloatMode current_float_mode();
/// Takes a few cycles if the mode is set already, and some tens if not.
void set_float_mode(FloatMode mode);

/// Sets the standard mode on this thread, and puts the old one back at the end of the scope.
class FloatScope {
 public:
  explicit FloatScope(Denormals denormals = Denormals::kept) {
    set_float_mode(standard_float_mode(denormals));
  }
  FloatScope(const FloatScope&) = delete;
  FloatScope& operator=(const FloatScope&) = delete;
  ~FloatScope() { set_float_mode(outer_); }

 private:
  FloatMode outer_ = current_float_mode();
};

}  // namespace bitwright

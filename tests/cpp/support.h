// Helpers that the C++ tests share.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "base/cpu.h"
#include "bitwright/error.h"
#include "bitwright/tensor.h"

namespace bitwright::testing {

/// Passes if `body` throws an Error whose message holds each of `fragments`.
template <class Body>
::testing::AssertionResult fails_with(const Body& body, const std::vector<std::string>& fragments) {
  try {
    body();
  } catch (const Error& error) {
    const std::string message = error.what();
    for (const std::string& fragment : fragments) {
      if (message.find(fragment) == std::string::npos) {
        return ::testing::AssertionFailure() << "\"" << fragment << "\" is not in: " << message;
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

/// The kernels of every instruction set that this CPU has, once each. The best set alone would not do, as
/// AVX-512 does not include AVX-VNNI.
template <class Kernel>
std::vector<const Kernel*> usable_kernels(std::vector<const Kernel*> (*kernels_of)(Isa)) {
  std::vector<const Kernel*> kernels;
  for (const Isa isa : usable_isas()) {
    for (const Kernel* kernel : kernels_of(isa)) {
      if (std::ranges::count(kernels, kernel) == 0) kernels.push_back(kernel);
    }
  }
  return kernels;
}

/// Seeded random numbers for property tests.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  /// From `low` to `high`, both included.
  std::int64_t integer(std::int64_t low, std::int64_t high) {
    return std::uniform_int_distribution<std::int64_t>(low, high)(engine_);
  }
  bool coin() { return integer(0, 1) == 1; }
  float normal() { return std::normal_distribution<float>()(engine_); }
  std::vector<float> normals(std::int64_t count, float deviation = 1) {
    std::vector<float> values(count);
    for (float& value : values) value = normal() * deviation;
    return values;
  }
  Tensor tensor(const Shape& shape) {
    Tensor result(DType::f32, shape);
    for (float& value : result.values<float>()) value = normal();
    return result;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace bitwright::testing

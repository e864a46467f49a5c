// What a written file does not show of torchao's histogram observer: its counts, and the range that it finds.
#include "quantize/calibrate/histogram.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "io/arrays.h"

namespace bitwright {
namespace {

Tensor observer_vector(const std::string& name) {
  const auto path = std::filesystem::path(__FILE__).parent_path() / "../data/cadence/observers.npz";
  const ArraySet arrays = open_numpy(path);
  const ArrayStream stream = arrays.at(name)();
  Tensor tensor(stream.type.dtype, stream.type.shape);
  stream.read({tensor.bytes(), tensor.byte_size()});
  return tensor;
}

HistogramObserver observe_case(const std::string& name) {
  const Tensor batches = observer_vector(name + "_batches");
  const Tensor repeats = observer_vector("large_repeats");
  const Index length = batches.shape()[1];
  HistogramObserver observer;
  for (Index start = 0; start < batches.size(); start += length) {
    std::vector<float> batch = {std::numeric_limits<float>::infinity()};  // which is dropped
    for (Index i = start; i < start + length; ++i) {
      batch.insert(batch.end(), name == "large" ? repeats.values<std::uint16_t>()[i] : 1,
                   batches.values<float>()[i]);
    }
    observer.add(batch);
    observer.add({});
  }
  return observer;
}

TEST(HistogramObserver, CountsAndRangesAreTorchaos) {
  const std::vector<std::string> cases = {"normal", "relu",     "heavy", "growing",           "positive",
                                          "tiny",   "constant", "zero",  "const_then_normal", "large"};
  for (std::size_t i = 0; i < cases.size(); ++i) {
    SCOPED_TRACE(cases[i]);
    const HistogramObserver observer = observe_case(cases[i]);
    const Tensor counts = observer_vector(cases[i] + "_histogram");
    double total = 0;
    double distance = 0;
    for (int bin = 0; bin < HistogramObserver::kBins; ++bin) {
      total += counts.values<float>()[bin];
      distance += std::abs(counts.values<float>()[bin] - observer.counts()[bin]);
    }
    EXPECT_LE(distance, 0.002 * total);
    for (const int bits : {8, 16}) {
      const Tensor ranges = observer_vector("int" + std::to_string(bits) + "_histogram_range");
      EXPECT_EQ(observer.range(bits).low, ranges.values<float>()[2 * i]);
      EXPECT_EQ(observer.range(bits).high, ranges.values<float>()[2 * i + 1]);
    }
  }
}

}  // namespace
}  // namespace bitwright

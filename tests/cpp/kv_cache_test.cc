#include <thread>

#include "runtime/engine.h"
#include "support.h"

namespace bitwright {
namespace {

constexpr Index kCachedHeads = 2;

// The query is 0, so `mean` is that of each head's tokens, which are one value each.
Graph averaging_decoder() {
  const std::vector<Dimension> cache = {{1}, {kCachedHeads}, {}, {1}};
  return {.inputs = {{"past", DType::f32, cache}, {"new", DType::f32, cache}, {"q", DType::f32, cache}},
          .outputs = {{"mean"}, {"present"}},
          .nodes = {{"Concat", {"past", "new"}, {"present"}, {{"axis", Index{2}}}},
                    {"Transpose", {"present"}, {"keys"}, {{"perm", Shape{0, 1, 3, 2}}}},
                    {"MatMul", {"q", "keys"}, {"scores"}},
                    {"Softmax", {"scores"}, {"weights"}},
                    {"MatMul", {"weights", "present"}, {"mean"}}}};
}

class KvCache : public ::testing::Test {
 protected:
  // The second head gets the negative.
  Tensor add(const Tensor& past, float value, TensorMap& outputs) const {
    const Shape token = {1, kCachedHeads, 1, 1};
    engine_.run({{"past", past},
                 {"new", Tensor::from<float>(token, {value, -value})},
                 {"q", Tensor::from<float>(token, {0, 0})}},
                outputs);
    return outputs.at("present");
  }

  Tensor add(const Tensor& past, float value) const {
    TensorMap outputs;
    return add(past, value, outputs);
  }

  Tensor one_and_two() const { return add(add(Tensor(DType::f32, {1, kCachedHeads, 0, 1}), 1), 2); }

 private:
  ThreadPool pool_{1};
  Engine engine_{averaging_decoder(), pool_};
};

std::vector<float> cached_values(const Tensor& cache) {
  const std::span<const float> values = cache.values<float>();
  return {values.begin(), values.end()};
}

TEST_F(KvCache, StaysInPlaceWhenOneMapTakesEveryRunsOutputs) {
  Tensor cache = one_and_two();
  const std::byte* const place = detail::elements_in_place(cache);
  TensorMap outputs;
  for (int token = 3; token <= 40; ++token) {
    cache = add(cache, static_cast<float>(token), outputs);
    ASSERT_EQ(detail::elements_in_place(cache), place);
    ASSERT_NEAR(outputs.at("mean").values<float>()[1], -(token + 1) / 2.0, 1e-4);
  }
}

TEST_F(KvCache, AnEditReachesItsFutureAndNotItsPast) {
  const Tensor past = one_and_two();
  Tensor present = add(past, 3);
  present.values<float>()[0] = 7;
  EXPECT_EQ(cached_values(add(present, 4)), (std::vector<float>{7, 2, 3, 4, -1, -2, -3, -4}));
  EXPECT_EQ(cached_values(past), (std::vector<float>{1, 2, -1, -2}));
}

TEST_F(KvCache, ThreadsContinueOnePastEachInTheirOwnWay) {
  for (int trial = 0; trial < 50; ++trial) {
    const Tensor past = one_and_two();
    Tensor theirs;
    std::thread other([&] { theirs = add(add(past, 5), 6); });
    const Tensor ours = add(add(past, 3), 4);
    other.join();
    ASSERT_EQ(cached_values(ours), (std::vector<float>{1, 2, 3, 4, -1, -2, -3, -4}));
    ASSERT_EQ(cached_values(theirs), (std::vector<float>{1, 2, 5, 6, -1, -2, -5, -6}));
  }
}

}  // namespace
}  // namespace bitwright

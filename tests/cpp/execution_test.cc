#include <atomic>
#include <cstdlib>
#include <new>
#include <thread>

#include "runtime/engine.h"
#include "support.h"

namespace {
std::atomic<long> allocations = 0;
}  // namespace

// Every allocation of the test program passes through these.
void* operator new(std::size_t bytes) {
  ++allocations;
  return std::malloc(bytes + 1);
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept { return operator new(bytes); }
void* operator new(std::size_t bytes, std::align_val_t alignment, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  void* memory = nullptr;
  return posix_memalign(&memory, static_cast<std::size_t>(alignment), bytes + 1) == 0 ? memory : nullptr;
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept {
  std::free(memory);
}

namespace bitwright {
namespace {

// A convolution and a pool; then shape arithmetic, a quantized linear layer, attention and a normalization.
Graph mixed_graph() {
  testing::Random random(1);
  Graph graph{.inputs = {{"x", DType::f32, {{{}, {3}, {}, {}}}}}, .outputs = {{"y"}}};
  graph.constants = {
      {"w", random.tensor({16, 3, 3, 3})},
      {"first", Constant::ints({0})},
      {"rest", Constant::ints({16, -1})},
      {"codes", Tensor::from({16, 16}, std::vector<std::uint8_t>(256, 131))},
      {"scales", random.tensor({16})},
      {"zero", Constant::scalar<std::uint8_t>(128)},
  };
  const std::map<std::string, Attribute> swap = {{"perm", Shape{0, 2, 1}}};
  graph.nodes = {
      {"Conv", {"x", "w"}, {"c"}},
      {"MaxPool", {"c"}, {"m"}, {{"kernel_shape", Shape{2, 2}}}},
      {"Shape", {"m"}, {"shape"}},
      {"Gather", {"shape", "first"}, {"batch"}},
      {"Concat", {"batch", "rest"}, {"target"}, {{"axis", Index{0}}}},
      {"Reshape", {"m", "target"}, {"flat"}},
      {"Transpose", {"flat"}, {"tokens"}, swap},
      {"Linear",
       {"tokens", "codes", "scales", "zero", "scales"},
       {"q"},
       {{"activations", "uint8"}},
       "",
       "bitwright"},
      {"MatMul", {"q", "flat"}, {"scores"}},
      {"Softmax", {"scores"}, {"p"}},
      {"MatMul", {"p", "tokens"}, {"mixed"}},
      {"Add", {"mixed", "tokens"}, {"sum"}},
      {"LayerNormalization", {"sum", "scales"}, {"y"}},
  };
  return graph;
}

std::vector<float> result_of(const Engine& engine, const Tensor& x) {
  TensorMap outputs;
  engine.run({{"x", x}}, outputs);
  const std::span<const float> values = std::as_const(outputs.at("y")).values<float>();
  return {values.begin(), values.end()};
}

TEST(Execution, ASteadyRunAllocatesNothing) {
  ThreadPool pool(2);
  const Engine engine(mixed_graph(), pool);
  testing::Random random(2);
  for (const Shape& shape : {Shape{1, 3, 9, 9}, Shape{2, 3, 20, 14}, Shape{1, 3, 5, 6}}) {
    const TensorMap inputs = {{"x", random.tensor(shape)}};
    TensorMap outputs;
    const long at_start = allocations;
    engine.run(inputs, outputs);
    const long after_first = allocations;
    ASSERT_GT(after_first, at_start);
    for (int run = 0; run < 3; ++run) engine.run(inputs, outputs);
    EXPECT_EQ(allocations, after_first);
  }
}

TEST(Execution, ChangingShapesGiveWhatAFreshEngineGives) {
  ThreadPool pool(2);
  const Engine engine(mixed_graph(), pool);
  testing::Random random(3);
  for (int run = 0; run < 30; ++run) {
    const Tensor x = random.tensor({random.integer(1, 2), 3, random.integer(4, 6), random.integer(4, 6) * 2});
    if (run % 7 == 0) {
      EXPECT_TRUE(
          testing::fails_with([&] { result_of(engine, random.tensor({1, 3, 2, 2})); }, {"larger than"}));
    }
    ASSERT_EQ(result_of(engine, x), result_of(Engine(mixed_graph(), pool), x));
  }
}

TEST(Execution, AnOutputCanComeBackAsAnInput) {
  Graph graph{.inputs = {{"x", DType::f32}}, .outputs = {{"y"}, {"z"}}};
  graph.nodes = {{"Add", {"x", "x"}, {"y"}}, {"Add", {"x", "y"}, {"z"}}};
  ThreadPool pool(1);
  const Engine engine(graph, pool);
  TensorMap outputs = {{"y", Tensor::from<float>({1}, {1})}};
  for (int run = 0; run < 3; ++run) engine.run({{"x", outputs.at("y")}}, outputs);
  EXPECT_EQ(outputs.at("y").values<float>()[0], 8);
  EXPECT_EQ(outputs.at("z").values<float>()[0], 12);
}

TEST(Execution, AResultsMemoryIsUsedAgainOnlyOnceItIsLetGo) {
  ThreadPool pool(1);
  const Engine engine({.inputs = {{"x", DType::f32}}, .outputs = {{"y"}}, .nodes = {{"Neg", {"x"}, {"y"}}}},
                      pool);
  const auto negated = [&](float value) {
    TensorMap outputs;
    engine.run({{"x", Tensor::from({50000}, std::vector(50000, value))}}, outputs);
    return outputs.at("y");
  };
  std::vector<Tensor> kept;
  for (const float value : {1.0F, 2.0F, 3.0F, 4.0F, 5.0F}) kept.push_back(negated(value));
  const std::byte* const freed = kept.back().bytes();
  kept.pop_back();
  EXPECT_EQ(negated(6).bytes(), freed);
  for (int i = 0; i < 4; ++i) EXPECT_EQ(kept[i].values<float>().back(), -1 - i);
}

TEST(Execution, SeveralThreadsShareOneEngine) {
  ThreadPool pool(2);
  const Engine engine(mixed_graph(), pool);
  const auto call = [&](std::uint64_t seed) {
    const Tensor x = testing::Random(seed).tensor({1, 3, 12, 8 + static_cast<Index>(seed)});
    const std::vector<float> expected = result_of(Engine(mixed_graph(), pool), x);
    for (int run = 0; run < 100; ++run) ASSERT_EQ(result_of(engine, x), expected);
  };
  const std::jthread other(call, 1);
  call(2);
}

}  // namespace
}  // namespace bitwright

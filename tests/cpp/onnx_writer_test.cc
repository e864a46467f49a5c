// Python reaches external data only with a model of 2 GB.
#include <unistd.h>

#include <algorithm>

#include "io/onnx.h"
#include "support.h"

namespace bitwright {
namespace {

namespace fs = std::filesystem;

TEST(OnnxWriter, PutsLargeWeightsBesideTheModelOnlyPastTheLimit) {
  testing::Random random(1);
  Model model{.opsets = {{"", 21}}, .ir_version = 10};
  model.graph.constants = {
      {"a", random.tensor({5, 301})}, {"b", random.tensor({5, 301})}, {"small", random.tensor({5, 1})}};
  model.graph.nodes = {{"Sum", {"a", "b", "small"}, {"y"}}};
  model.graph.outputs = {{"y", DType::f32}};
  const std::uint64_t weight_bytes = sizeof(float) * 5 * (301 + 301 + 1);

  const fs::path folder = fs::path(::testing::TempDir()) / text("bitwright-writer-{}", getpid());
  fs::create_directories(folder);
  for (const std::uint64_t limit : {weight_bytes, weight_bytes - 1}) {
    const fs::path path = folder / text("{}.onnx", limit);
    const std::uint64_t written = write_onnx(model, path, limit);
    const bool is_external = limit < weight_bytes;
    EXPECT_EQ(fs::exists(path.string() + ".data"), is_external);
    EXPECT_EQ(fs::file_size(path) < 1000, is_external);

    const Model back = read_onnx(path);
    EXPECT_EQ(back.file_bytes, written);
    for (const auto& [name, constant] : model.graph.constants) {
      const Tensor expected = constant.load();
      const Tensor found = back.graph.constants.at(name).load();
      EXPECT_TRUE(std::ranges::equal(found.values<float>(), expected.values<float>())) << name;
    }
    if (is_external) {  // "b" begins on the page after "a" ends
      EXPECT_EQ(fs::file_size(path.string() + ".data"), 8192 + sizeof(float) * 5 * 301);
    }
  }
  fs::remove_all(folder);
}

}  // namespace
}  // namespace bitwright

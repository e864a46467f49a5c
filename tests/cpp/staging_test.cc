// Kills at each step of replacing a file. The tests' own rename and fsync stand in front of the C library's.
#include "base/staging.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <set>

#include "base/file.h"
#include "base/function_ref.h"
#include "bitwright/detail/files.h"
#include "io/onnx.h"
#include "io/staged_model.h"
#include "support.h"

namespace {

// Only in a child: what has been flushed, and how many more flushes and renames it lives to begin.
struct Doom {
  int steps_left;
  std::set<ino_t> flushed;
};
Doom* doom = nullptr;

constexpr int kRenamedUnflushed = 7;

void count_step() {
  if (doom->steps_left-- == 0) raise(SIGKILL);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int fsync(int descriptor) {
  if (doom == nullptr) return static_cast<int>(syscall(SYS_fsync, descriptor));
  count_step();
  if (struct stat status{}; fstat(descriptor, &status) == 0) doom->flushed.insert(status.st_ino);
  return 0;
}

extern "C" int rename(const char* from, const char* to) noexcept {
  if (struct stat status{}; doom != nullptr && stat(from, &status) == 0) {
    count_step();
    if (!doom->flushed.contains(status.st_ino)) _exit(kRenamedUnflushed);
  }
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace bitwright {
namespace {

namespace fs = std::filesystem;

class Staging : public ::testing::Test {
 protected:
  Staging() { fs::create_directories(folder_); }
  ~Staging() override { fs::remove_all(folder_); }

  /// Returns whether `work` lived to its end.
  static bool survives(int steps, FunctionRef<void()> work) {
    const pid_t child = fork();
    if (child == 0) {
      doom = new Doom{steps};
      work();
      _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_TRUE(status == 0 || WIFSIGNALED(status)) << "exit status " << WEXITSTATUS(status);
    return !WIFSIGNALED(status);
  }

  std::set<std::string> entries() const {
    std::set<std::string> names;
    for (const auto& entry : fs::directory_iterator(folder_)) names.insert(entry.path().filename().string());
    return names;
  }

  // A version shows in the model's own file, and in its external data.
  void write_model(int version) const {
    Tensor weights(DType::f32, {512});
    std::ranges::fill(weights.values<float>(), static_cast<float>(version));
    Model model{.opsets = {{"", 21}}, .ir_version = 10};
    model.description = std::to_string(version);
    model.graph.constants = {{"a", weights}, {"b", weights}};
    model.graph.nodes = {{"Sum", {"a", "b"}, {"y"}}};
    model.graph.outputs = {{"y", DType::f32}};
    const StagingFolder staging(path_);
    write_onnx(model, staging.file(), 0);
    commit_model(staging);
  }

  int read_model() const {
    const Model model = read_onnx(path_);
    const int version = std::stoi(model.description);
    for (const auto& [name, constant] : model.graph.constants) {
      const Tensor weights = constant.load();
      EXPECT_EQ(std::ranges::count(weights.values<float>(), static_cast<float>(version)), 512) << name;
    }
    return version;
  }

  const fs::path folder_ = fs::path(::testing::TempDir()) / text("bitwright-staging-{}", getpid());
  const fs::path path_ = folder_ / "out";
};

TEST_F(Staging, AModelNeverGetsAnothersWeights) {
  std::set<int> versions;
  for (int steps = 0;; ++steps) {
    write_model(1);
    EXPECT_EQ(entries(), (std::set<std::string>{"out", "out.data"}));
    EXPECT_EQ(fs::hard_link_count(folder_ / "out.data"), 1);  // onnx refuses data with more
    if (survives(steps, [&] { write_model(2); })) break;
    const int version = read_model();
    versions.insert(version);
    // What one kill left may be in use when the next comes.
    survives(steps - 1, [&] { write_model(3); });
    EXPECT_TRUE((std::set{version, 3}).contains(read_model())) << steps;
  }
  EXPECT_EQ(read_model(), 2);
  EXPECT_EQ(versions, (std::set{1, 2}));
}

TEST_F(Staging, AFirstModelAppearsOnlyWithItsWeights) {
  for (int steps = 0; !survives(steps, [&] { write_model(1); }); ++steps) {
    EXPECT_TRUE(!fs::exists(path_) || read_model() == 1) << steps;
    fs::remove(path_);
    fs::remove(folder_ / "out.data");
  }
  EXPECT_EQ(read_model(), 1);
}

TEST_F(Staging, ResultsAndTextAreOldOrNew) {
  const TensorMap arrays = {{"y", testing::Random(1).tensor({4096})}};
  const std::function<void()> writers[] = {[&] { save_npz(path_, arrays); },
                                           [&] { detail::replace_file(path_, std::string(9000, 'n')); }};
  for (const auto& write : writers) {
    write();
    const std::string whole = read_file(path_);
    detail::replace_file(path_, "old");
    EXPECT_FALSE(survives(-1, [&] {  // in the middle of a write
      std::signal(SIGXFSZ, [](int) { raise(SIGKILL); });
      const rlimit limit{5000, 5000};
      setrlimit(RLIMIT_FSIZE, &limit);
      write();
    }));
    EXPECT_EQ(read_file(path_), "old");
    for (int steps = 0; !survives(steps, write); ++steps) {
      EXPECT_TRUE(read_file(path_) == "old" || read_file(path_) == whole) << steps;
      EXPECT_EQ(entries().size(), 2) << "only the last kill's folder is left";
    }
    EXPECT_EQ(read_file(path_), whole);
    EXPECT_EQ(entries(), std::set<std::string>{"out"});
  }
}

TEST_F(Staging, RemovesNothingThatIsInUseOrIsNotItsOwn) {
  const StagingFolder in_use(path_);
  OutputFile(in_use.file()).write("first");
  fs::create_directories(folder_ / ".bitwright-config" / "new");
  detail::replace_file(folder_ / "other", "second");
  in_use.commit();
  EXPECT_EQ(read_file(path_), "first");
  EXPECT_TRUE(fs::exists(folder_ / ".bitwright-config" / "new"));
}

TEST_F(Staging, KeepsThePermissionsOfWhatItReplaces) {
  detail::replace_file(path_, "old");
  const fs::perms own = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(path_, own);
  detail::replace_file(path_, "new");
  EXPECT_EQ(fs::status(path_).permissions(), own);
}

}  // namespace
}  // namespace bitwright

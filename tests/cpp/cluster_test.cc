#include <atomic>
#include <mutex>
#include <thread>
#include <utility>

#include "base/file.h"
#include "base/staging.h"
#include "cluster/checkpoint.h"
#include "cluster/trials.h"
#include "support.h"

namespace bitwright::testing {
namespace {

// Threads stand in for processes.
class ThreadRank final : public detail::Cluster {
 public:
  struct Mail {
    std::mutex mutex;
    std::vector<std::deque<Message>> boxes;
  };

  ThreadRank(Mail& mail, int rank) : mail_(mail), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(mail_.boxes.size()); }
  void send(int to, const std::string& bytes) override {
    const std::scoped_lock lock(mail_.mutex);
    mail_.boxes[to].push_back({rank_, bytes});
  }
  std::optional<Message> receive() override {
    const std::scoped_lock lock(mail_.mutex);
    std::deque<Message>& box = mail_.boxes[rank_];
    if (box.empty()) return std::nullopt;
    Message message = std::move(box.front());
    box.pop_front();
    return message;
  }

 private:
  Mail& mail_;
  int rank_;
};

void on_ranks(int count, FunctionRef<void(Ranks&)> body) {
  ThreadRank::Mail mail;
  mail.boxes.resize(count);
  std::vector<std::jthread> threads(count);
  for (int rank = 0; rank < count; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      ThreadRank cluster(mail, rank);
      Ranks ranks(&cluster, {});
      body(ranks);
    });
  }
}

Bytes trial_result(std::int64_t trial) { return Bytes(trial, static_cast<char>('a' + trial)); }

std::vector<Bytes> trial_results(std::int64_t count) {
  std::vector<Bytes> results(count);
  for (std::int64_t trial = 0; trial < count; ++trial) results[trial] = trial_result(trial);
  return results;
}

TEST(Trials, EachRunsOnceAndEveryRankGetsAllResults) {
  for (const int size : {1, 2, 5}) {
    std::atomic<int> runs = 0;
    on_ranks(size, [&](Ranks& ranks) {
      Trials trials(ranks);
      for (const int count : {0, 3, 60}) {
        std::int64_t last = -1;
        const auto run = [&](std::int64_t trial) {
          ++runs;
          EXPECT_GT(trial, std::exchange(last, trial));
          EXPECT_EQ(ranks.all_gather("alone").size(), 1U);
          return trial_result(trial);
        };
        EXPECT_EQ(trials.map("stage", count, run), trial_results(count));
      }
      const int own = ranks.rank();
      EXPECT_EQ(trials.once("timing", [&] { return to_bytes(own); }), to_bytes(0));
      EXPECT_EQ(ranks.all_gather(trial_result(own)), trial_results(size));
    });
    EXPECT_EQ(runs, 63);
  }
}

// Rank 0's first trial ends only once the other rank has run all the rest.
TEST(Trials, AFreeRankTakesOverFromABusyOne) {
  constexpr int kCount = 30;
  std::atomic<int> by_other = 0;
  on_ranks(2, [&](Ranks& ranks) {
    const bool is_first = ranks.is_first();
    Trials(ranks).map("stage", kCount, [&](std::int64_t trial) {
      if (!is_first) ++by_other;
      while (is_first && by_other < kCount - 1) std::this_thread::yield();
      return trial_result(trial);
    });
  });
  EXPECT_EQ(by_other, kCount - 1);
}

TEST(Checkpoint, ResumesFromAFileCutOrSpoiledAtAnyByte) {
  constexpr int kCount = 4;
  const StagingFolder folder(std::filesystem::temp_directory_path() / "job.checkpoint");
  const auto runs_needed = [&] {
    Checkpoint checkpoint(folder.file(), {{"model", 1}});
    Ranks ranks;
    int runs = 0;
    const auto run = [&](std::int64_t trial) {
      ++runs;
      return trial_result(trial);
    };
    EXPECT_EQ(Trials(ranks, &checkpoint).map("stage", kCount, run), trial_results(kCount));
    return runs;
  };
  const auto contents = [&] { return read_file(folder.file()); };
  ASSERT_EQ(runs_needed(), kCount);
  const Bytes whole = contents();

  int most_runs = kCount;
  for (std::size_t size = 0; size < whole.size(); ++size) {
    OutputFile(folder.file()).write(whole.substr(0, size));
    const int runs = runs_needed();
    EXPECT_LE(runs, std::exchange(most_runs, runs));
    EXPECT_EQ(contents(), whole);
    if (runs == kCount) continue;
    Bytes spoiled = whole;
    spoiled[size] ^= 0x40;
    OutputFile(folder.file()).write(spoiled);
    EXPECT_EQ(runs_needed(), runs);
  }
  EXPECT_EQ(most_runs, 1);
  EXPECT_EQ(runs_needed(), 0);
}

TEST(Checkpoint, IsRefusedWhileInUse) {
  const StagingFolder folder(std::filesystem::temp_directory_path() / "job.checkpoint");
  const Checkpoint first(folder.file(), {});
  EXPECT_TRUE(fails_with([&] { Checkpoint(folder.file(), {}); }, {"another job is using"}));
}

}  // namespace
}  // namespace bitwright::testing

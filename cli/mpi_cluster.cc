#include "mpi_cluster.h"

#ifdef BITWRIGHT_MPI

#include <fmt/core.h>
#include <mpi.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "bitwright/error.h"

namespace bitwright::cli {
namespace {

// A message travels in pieces, since MPI counts in 32 bits.
constexpr std::size_t kPieceBytes = 1 << 20;

// A rank's last word is one of the last two. Rank 0 fails with its exit status, and another with the cause.
enum class Tag : std::uint8_t { piece, last_piece, finished, failed };

template <class Condition>
void sleep_until(Condition is_met) {
  constexpr std::chrono::microseconds kStep{20};
  constexpr std::chrono::microseconds kLongest{2000};
  for (auto pause = kStep; !is_met(); pause = std::min(pause + kStep, kLongest))
    std::this_thread::sleep_for(pause);
}

int count_neighbours(int size) {
  struct Place {
    std::array<char, 256> host;
    cpu_set_t cores;
  };
  Place own{};
  gethostname(own.host.data(), own.host.size() - 1);
  sched_getaffinity(0, sizeof own.cores, &own.cores);
  std::vector<Place> places(size);
  MPI_Allgather(&own, sizeof own, MPI_BYTE, places.data(), sizeof own, MPI_BYTE, MPI_COMM_WORLD);
  return static_cast<int>(std::ranges::count_if(places, [&](const Place& each) {
    return each.host == own.host && CPU_EQUAL(&each.cores, &own.cores);
  }));
}

class MpiWorld final : public MpiCluster {
 public:
  MpiWorld() {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
    if (provided < MPI_THREAD_SERIALIZED) throw Error("this MPI library cannot be called from two threads");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
    unfinished_.resize(size_);
    neighbours_ = count_neighbours(size_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int neighbours() const override { return neighbours_; }

  void send(int to, const std::string& bytes) override {
    std::string_view rest = bytes;
    for (; rest.size() > kPieceBytes; rest.remove_prefix(kPieceBytes))
      send_piece(to, Tag::piece, rest.substr(0, kPieceBytes));
    send_piece(to, Tag::last_piece, rest);
  }

  std::optional<Message> receive() override {
    sleep_until([&] {
      take_arrivals();
      return failure_ || std::ranges::all_of(unfinished_, &std::string::empty);
    });
    throw_any_failure();
    if (arrived_.empty()) return std::nullopt;
    Message message = std::move(arrived_.front());
    arrived_.pop_front();
    return message;
  }

  void finish() override {
    if (rank_ != 0) send_piece(0, Tag::finished, {});
    sleep_until([&] {
      take_arrivals();
      return failure_ || finished_ranks_ == (rank_ == 0 ? size_ - 1 : 1);
    });
    throw_any_failure();
    for (int other = 1; rank_ == 0 && other < size_; ++other) send_piece(other, Tag::finished, {});
    MPI_Finalize();
    is_closed_ = true;
  }

  // MPI_Finalize would wait for ranks that are deep in a trial, so it is left out.
  int give_up(int status, const std::string& cause) override {
    if (std::exchange(is_closed_, true)) return status;
    if (rank_ == 0) {
      for (int other = 1; other < size_; ++other) send_piece(other, Tag::failed, std::to_string(status));
      return status;
    }
    if (!failure_) send_piece(0, Tag::failed, cause);
    sleep_until([&] {
      take_arrivals();
      return failure_.has_value();
    });
    return std::stoi(failure_.value_or(Message()).bytes);
  }

 private:
  void throw_any_failure() const {
    if (!failure_) return;
    throw Error(rank_ == 0 ? fmt::format("rank {}: {}", failure_->from, failure_->bytes)
                           : "rank 0 has failed");
  }

  // NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it knows MPI_Wait, which spins, but not MPI_Test
  void send_piece(int to, Tag tag, std::string_view piece) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Isend(piece.data(), static_cast<int>(piece.size()), MPI_BYTE, to, static_cast<int>(tag),
              MPI_COMM_WORLD, &request);
    sleep_until([&] {
      int is_sent = 0;
      MPI_Test(&request, &is_sent, MPI_STATUS_IGNORE);
      if (is_sent == 0) take_arrivals();  // the other rank may be sending too
      return is_sent != 0;
    });
  }
  // NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

  void take_arrivals() {
    // A probe that finds nothing is what makes the library look at its connections, so it takes two.
    for (int misses = 0; misses < 2;) {
      int is_waiting = 0;
      MPI_Status status;
      MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &is_waiting, &status);
      if (is_waiting != 0) take_piece(status);
      misses = is_waiting != 0 ? 0 : misses + 1;
    }
  }

  void take_piece(const MPI_Status& status) {
    int count = 0;
    MPI_Get_count(&status, MPI_BYTE, &count);
    const int from = status.MPI_SOURCE;
    std::string& bytes = unfinished_[from];
    const std::size_t start = bytes.size();
    bytes.resize(start + count);
    MPI_Recv(&bytes[start], count, MPI_BYTE, from, status.MPI_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    const auto tag = static_cast<Tag>(status.MPI_TAG);
    if (tag == Tag::piece) return;
    Message message{from, std::exchange(bytes, {})};
    if (tag == Tag::last_piece) {
      arrived_.push_back(std::move(message));
    } else if (tag == Tag::finished) {
      ++finished_ranks_;
    } else if (!failure_) {
      failure_ = std::move(message);
    }
  }

  int rank_ = 0;
  int size_ = 1;
  int neighbours_ = 1;
  std::vector<std::string> unfinished_;  // by sender: the pieces so far of a long message
  std::deque<Message> arrived_;
  int finished_ranks_ = 0;
  std::optional<Message> failure_;  // the first
  bool is_closed_ = false;
};

}  // namespace

std::unique_ptr<MpiCluster> MpiCluster::start() { return std::make_unique<MpiWorld>(); }

}  // namespace bitwright::cli

#else

std::unique_ptr<bitwright::cli::MpiCluster> bitwright::cli::MpiCluster::start() { return nullptr; }

#endif

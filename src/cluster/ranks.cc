#include "cluster/ranks.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "base/error.h"

namespace bitwright {

void Backoff::sleep() {
  // A message then waits for at most a sixteenth of the time that it was waited for.
  const auto microseconds = std::clamp<std::int64_t>(slept_microseconds_ / 16, 100, 20'000);
  std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
  slept_microseconds_ += microseconds;
}

Ranks::Ranks(detail::Cluster* cluster, std::function<void()> while_waiting)
    : cluster_(cluster != nullptr && cluster->size() > 1 ? cluster : nullptr),
      while_waiting_(std::move(while_waiting)),
      arrived_(cluster_ != nullptr ? cluster_->size() : 0) {}

std::vector<Bytes> Ranks::gather(Bytes own) {
  std::vector<Bytes> all;
  if (is_first()) {
    all.push_back(std::move(own));
    for (int other = 1; other < size(); ++other) all.push_back(await(other, Kind::gathered));
  } else {
    send(0, Kind::gathered, std::move(own));
  }
  return all;
}

Bytes Ranks::broadcast(Bytes first) {
  if (!is_first()) return await(0, Kind::broadcast);
  for (int other = 1; other < size(); ++other) send(other, Kind::broadcast, first);
  return first;
}

std::vector<Bytes> Ranks::all_gather(Bytes own) {
  std::vector<Bytes> all = gather(std::move(own));
  if (is_alone()) return all;
  return from_bytes<std::vector<Bytes>>(broadcast(to_bytes(all)));
}

void Ranks::check() {
  if (!is_alone()) sort_arrivals();
}

void Ranks::disband() {
  if (is_alone()) return;
  const bool stays = is_first();
  if (stays) {
    for (int other = 1; other < size(); ++other) await(other, Kind::finished);
  } else {
    send(0, Kind::finished, {});
  }
  std::exchange(cluster_, nullptr)->finish();
  if (!stays) throw Dismissed();
}

void Ranks::send(int to, Kind kind, Bytes bytes) {
  bytes.push_back(static_cast<char>(kind));
  cluster_->send(to, bytes);
}

void Ranks::sort_arrivals() {
  while (std::optional<detail::Cluster::Message> message = cluster_->receive())
    arrived_.at(message->from).push_back(std::move(message->bytes));
}

std::optional<Bytes> Ranks::poll(int from, Kind kind) {
  std::deque<Bytes>& queue = arrived_.at(from);
  if (queue.empty()) return std::nullopt;
  Bytes bytes = std::move(queue.front());
  queue.pop_front();
  if (bytes.back() != static_cast<char>(kind))
    fail("ranks {} and {} have fallen out of step", from, cluster_->rank());
  bytes.pop_back();
  return bytes;
}

Bytes Ranks::await(int from, Kind kind) {
  for (Backoff backoff;; backoff.sleep()) {
    if (arrived_.at(from).empty()) sort_arrivals();
    if (std::optional<Bytes> bytes = poll(from, kind)) return *std::move(bytes);
    if (while_waiting_) while_waiting_();
  }
}

}  // namespace bitwright

#include "cluster/bytes.h"

#include <array>

#include "base/error.h"

namespace bitwright {
namespace {

// For a given word this is a bijection of the state, and the reverse, so one changed word always shows.
std::uint64_t stir(std::uint64_t state, std::uint64_t word) {
  constexpr std::uint64_t kOdd = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio
  state = (state + word + 1) * kOdd;
  state = (state ^ state >> 32) * kOdd;
  return state ^ state >> 29;
}

}  // namespace

std::string_view ByteReader::next(std::size_t size) {
  if (size > rest_.size()) fail("a stored result is shorter than it should be");
  const std::string_view part = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return part;
}

Digest& Digest::add(std::span<const std::byte> part) {
  using Block = std::array<std::uint64_t, 4>;  // independent lanes keep the multiplier busy
  Block lanes{};
  const auto absorb = [&](std::size_t start, std::size_t size) {
    Block words{};
    std::memcpy(words.data(), part.data() + start, size);
    for (std::size_t i = 0; i < lanes.size(); ++i) lanes[i] = stir(lanes[i], words[i]);
  };
  std::size_t done = 0;
  for (; done + sizeof(Block) <= part.size(); done += sizeof(Block)) absorb(done, sizeof(Block));
  if (done < part.size()) absorb(done, part.size() - done);
  state_ = stir(state_, part.size());
  for (const std::uint64_t lane : lanes) state_ = stir(state_, lane);
  return *this;
}

}  // namespace bitwright

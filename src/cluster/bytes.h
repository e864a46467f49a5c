// Results as plain bytes, which can be sent to another rank or kept in a checkpoint.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace bitwright {

using Bytes = std::string;

/// Copied as it lies in memory, so it must hold no pointer.
template <class T>
concept PlainData = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T> && !std::is_array_v<T> &&
                    !std::is_convertible_v<T, std::string_view>;

/// Appends plain values, strings, and vectors of any of the three.
class ByteWriter {
 public:
  template <PlainData T>
  void put(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void put(std::string_view characters) {
    put<std::uint64_t>(characters.size());
    bytes_ += characters;
  }
  template <class T>
  void put(const std::vector<T>& values) {
    put<std::uint64_t>(values.size());
    for (const T& value : values) put(value);
  }

  Bytes take() { return std::move(bytes_); }

 private:
  Bytes bytes_;
};

/// Reads what a ByteWriter wrote, in the same order. Throws at the end of the bytes, which must outlive it.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T get() {
    T value{};
    read(value);
    return value;
  }
  bool is_done() const { return rest_.empty(); }

 private:
  template <PlainData T>
  void read(T& value) {
    std::memcpy(static_cast<void*>(&value), next(sizeof value).data(), sizeof value);
  }
  void read(std::string& characters) { characters = next(get<std::uint64_t>()); }
  template <class T>
  void read(std::vector<T>& values) {
    for (auto left = get<std::uint64_t>(); left > 0; --left) values.push_back(get<T>());
  }
  std::string_view next(std::size_t size);

  std::string_view rest_;
};

template <class... Values>
Bytes to_bytes(const Values&... values) {
  ByteWriter writer;
  (writer.put(values), ...);
  return writer.take();
}

template <class T>
T from_bytes(std::string_view bytes) {
  return ByteReader(bytes).get<T>();
}

/// A 64-bit hash of a sequence of parts. It tells accidents apart, and is no defence against forgery.
class Digest {
 public:
  Digest& add(std::span<const std::byte> part);
  Digest& add(std::string_view part) { return add(std::as_bytes(std::span(part))); }
  std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 0;
};

}  // namespace bitwright

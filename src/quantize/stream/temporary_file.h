#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace bitwright {

/// A file under TMPDIR that has no name, so that nothing is left of it however the process ends. It is made
/// when it is first written.
class TemporaryFile {
 public:
  TemporaryFile() = default;
  TemporaryFile(TemporaryFile&& other) noexcept;
  TemporaryFile& operator=(TemporaryFile&& other) noexcept;
  ~TemporaryFile();

  /// Returns where the bytes start.
  std::uint64_t append(std::span<const std::byte> bytes);
  /// Fills `bytes`, and returns where they end. Several threads may read at once.
  std::uint64_t read(std::uint64_t offset, std::span<std::byte> bytes) const;
  /// Frees the room of bytes that will not be read again, if the file system can.
  void discard(std::uint64_t offset, std::size_t count) const;

 private:
  int descriptor_ = -1;
  std::uint64_t end_ = 0;
};

}  // namespace bitwright

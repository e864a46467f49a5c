// Writing files so that a failure, a kill or a power cut leaves either the old file or the new one.
// Errors give the cause; the caller adds the path.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

namespace bitwright {

/// A hidden folder beside `destination`, in which files are written and checked under their final names
/// before they replace anything. It is removed with all that it still holds. If its process is killed first,
/// the next one that is made in the same place removes it.
class StagingFolder {
 public:
  explicit StagingFolder(const std::filesystem::path& destination);
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;
  ~StagingFolder();

  const std::filesystem::path& destination() const { return destination_; }
  /// Where to write the file that will become `destination`. Files that it refers to go beside it.
  std::filesystem::path file() const;

  /// Waits until every file is on the disk. A full disk may show only now, so of several folders, flush all
  /// before any is committed.
  void flush() const;
  /// Flushes, and moves `file()` into place.
  void commit() const;

 private:
  bool try_to_make();

  std::filesystem::path destination_;
  std::filesystem::path folder_;
  int lock_ = -1;  ///< a descriptor, whose lock says that the folder is in use
};

/// Renames a file that has been flushed. It takes the permissions of the one that it replaces.
void move_into_place(const std::filesystem::path& staged, const std::filesystem::path& target);

/// A new file, written from start to end.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view characters) { write(std::as_bytes(std::span(characters))); }
  std::uint64_t size() const { return size_; }

 private:
  int descriptor_;
  std::uint64_t size_ = 0;
};

}  // namespace bitwright

// Reading files: whole, a piece at a time, or through a memory map.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bitwright {

/// A file that is read a piece at a time, perhaps long after it was opened. It is not mapped, so it takes no
/// resident memory and cannot raise SIGBUS, and it holds no descriptor, as a model may have thousands.
/// Errors on opening give the cause, and the caller adds the path. Later ones name the file.
class SourceFile {
 public:
  explicit SourceFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  std::uint64_t size() const { return version_.size; }

  /// Throws if the file has been replaced, written to or removed since it was opened.
  void check_unchanged() const;
  /// Fills `target`, or throws as `check_unchanged` does.
  void read(std::uint64_t offset, std::span<std::byte> target) const;
  /// The same, from `pieces` pieces of one size that begin `stride` bytes apart.
  void read(std::uint64_t offset, std::span<std::byte> target, std::size_t pieces,
            std::uint64_t stride) const;

  struct Version {
    std::uint64_t device = 0;
    std::uint64_t inode = 0;
    std::uint64_t size = 0;
    std::int64_t modified = 0;  ///< nanoseconds
    std::int64_t changed = 0;   ///< the same; unlike `modified`, no program can set it back

    bool operator==(const Version&) const = default;
  };

 private:
  void require_version(const Version& found) const;

  std::filesystem::path path_;
  Version version_;
};

/// Which parts of source files some work read, so that the disk can fetch them ahead when it is done again.
class ReadLog {
 public:
  /// Calls `work`, and adds what it reads on this thread.
  template <class Work>
  void record(const Work& work) {
    const std::unique_ptr<ReadLog, void (*)(ReadLog*)> end(start(), stop);
    work();
  }
  /// Does not wait for the disk. What it fetches is not the process's memory.
  void read_ahead() const;

 private:
  friend class SourceFile;
  struct Extent {
    std::filesystem::path path;
    std::uint64_t begin;
    std::uint64_t end;
  };

  ReadLog* start();
  static void stop(ReadLog* log);
  void add(const std::filesystem::path& path, std::uint64_t begin, std::uint64_t end);

  std::vector<Extent> extents_;
};

/// A whole file, mapped read-only. Errors give the cause; the caller adds the path.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::span<const std::byte> bytes() const { return bytes_; }
  std::string_view characters() const {
    return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()};
  }

  /// Takes the pages of `part` out of resident memory. They come back if they are read again.
  void evict(std::span<const std::byte> part) const;

 private:
  std::span<const std::byte> bytes_;
};

/// Throws if `contents` is the few lines of text that a clone made without Git LFS has in a large file's
/// place.
void refuse_lfs_pointer(std::string_view contents);

/// A file's contents, or their first `most` bytes. It refuses a Git LFS pointer.
/// Errors give the cause; the caller adds the path.
std::string read_file(const std::filesystem::path& path,
                      std::uint64_t most = std::numeric_limits<std::uint64_t>::max());

}  // namespace bitwright

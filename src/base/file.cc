#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <vector>

#include "base/error.h"

namespace bitwright {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_with_errno(std::string_view action) {
  fail("cannot {}: {}", action, std::generic_category().message(errno));
}

struct ReadDescriptor {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit ReadDescriptor(const fs::path& path)
      : number(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (number < 0) fail_with_errno("open");
  }
  ReadDescriptor(const ReadDescriptor&) = delete;
  ReadDescriptor& operator=(const ReadDescriptor&) = delete;
  ~ReadDescriptor() { close(number); }
  int number;
};

SourceFile::Version version_of(const ReadDescriptor& file) {
  struct stat status{};
  if (fstat(file.number, &status) != 0) fail_with_errno("read");
  if (S_ISDIR(status.st_mode)) fail("this is a folder, not a file");
  if (!S_ISREG(status.st_mode)) fail("this is not a regular file");
  const auto nanoseconds = [](const timespec& time) {  // wraps for a date centuries away
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
  };
  return {status.st_dev, status.st_ino, static_cast<std::uint64_t>(status.st_size),
          nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
}

// Returns false if the file ends first.
bool read_fully(const ReadDescriptor& file, std::uint64_t offset, std::span<std::byte> target) {
  while (!target.empty()) {
    const ssize_t count = pread(file.number, target.data(), target.size(), static_cast<off_t>(offset));
    if (count == 0) return false;
    if (count < 0 && errno != EINTR) fail_with_errno("read");
    if (count < 0) continue;
    offset += count;
    target = target.subspan(count);
  }
  return true;
}

ReadLog*& log_of_thread() {
  thread_local ReadLog* log = nullptr;
  return log;
}

}  // namespace

ReadLog* ReadLog::start() { return log_of_thread() = this; }

void ReadLog::stop(ReadLog* /*log*/) { log_of_thread() = nullptr; }

void ReadLog::add(const fs::path& path, std::uint64_t begin, std::uint64_t end) {
  for (Extent& extent : extents_) {
    if (begin > extent.end || end < extent.begin || extent.path != path) continue;
    extent.begin = std::min(extent.begin, begin);
    extent.end = std::max(extent.end, end);
    return;
  }
  extents_.push_back({path, begin, end});
}

// Linux reads no more for one call than the device's own window.
void ReadLog::read_ahead() const {
  constexpr std::uint64_t kWindow = 1 << 19;
  for (const Extent& extent : extents_) {
    const int file = open(extent.path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return;  // reading it will say why
    for (std::uint64_t at = extent.begin; at < extent.end; at += kWindow) {
      posix_fadvise(file, static_cast<off_t>(at), static_cast<off_t>(std::min(kWindow, extent.end - at)),
                    POSIX_FADV_WILLNEED);
    }
    close(file);
  }
}

SourceFile::SourceFile(const fs::path& path) : version_(version_of(ReadDescriptor(path))) {
  path_ = fs::absolute(path);
}

void SourceFile::require_version(const Version& found) const {
  if (found == version_) return;
  const bool is_another = found.device != version_.device || found.inode != version_.inode;
  const char* const how = found.size < version_.size ? "shortened" : "changed";
  fail("the file was {} after the model was opened; open the model again", is_another ? "replaced" : how);
}

void SourceFile::check_unchanged() const { read(0, {}); }

void SourceFile::read(std::uint64_t offset, std::span<std::byte> target) const { read(offset, target, 1, 0); }

// A write sets the file's times before it changes a byte, so a check after reading covers all that was read.
void SourceFile::read(std::uint64_t offset, std::span<std::byte> target, std::size_t pieces,
                      std::uint64_t stride) const {
  with_context(path_.string(), [&] {
    const ReadDescriptor file(path_);
    const std::size_t length = target.size() / std::max<std::size_t>(pieces, 1);
    bool is_complete = true;
    for (std::size_t i = 0; i < pieces && is_complete; ++i)
      is_complete = read_fully(file, offset + i * stride, target.subspan(i * length, length));
    require_version(version_of(file));
    if (!is_complete) fail("the file ends too soon");
    if (ReadLog* const log = log_of_thread(); log != nullptr && length > 0)
      log->add(path_, offset, offset + (pieces - 1) * stride + length);
  });
}

MappedFile::MappedFile(const fs::path& path) {
  const ReadDescriptor file(path);
  const std::size_t size = version_of(file).size;
  if (size == 0) return;
  const void* const start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number, 0);
  if (start == MAP_FAILED) fail_with_errno("map");
  bytes_ = {static_cast<const std::byte*>(start), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
}

void MappedFile::evict(std::span<const std::byte> part) const {
  const std::size_t page = sysconf(_SC_PAGESIZE);
  if (part.size() < page) return;
  const std::size_t lead = (part.data() - bytes_.data()) % page;
  madvise(const_cast<std::byte*>(part.data() - lead), part.size() + lead, MADV_DONTNEED);
}

void refuse_lfs_pointer(std::string_view contents) {
  if (contents.starts_with("version https://git-lfs")) {
    fail("this is a Git LFS pointer, not the file itself; run `git lfs pull` or download the file again");
  }
}

std::string read_file(const fs::path& path, std::uint64_t most) {
  constexpr std::uint64_t kEnoughToKnowPointer = 64;
  const ReadDescriptor file(path);
  std::string contents(std::min(version_of(file).size, std::max(most, kEnoughToKnowPointer)), '\0');
  if (!read_fully(file, 0, std::as_writable_bytes(std::span(contents))))
    fail("the file was shortened while it was being read");
  refuse_lfs_pointer(contents);
  if (contents.size() > most) contents.resize(most);
  return contents;
}

}  // namespace bitwright

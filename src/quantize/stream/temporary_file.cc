#include "quantize/stream/temporary_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/function_ref.h"

namespace bitwright {
namespace {

std::string temporary_folder() {
  const char* const named = std::getenv("TMPDIR");
  return named != nullptr && *named != '\0' ? named : "/tmp";
}

[[noreturn]] void fail_on_temporary_file(std::string_view verb, int error) {
  fail("cannot {} a temporary file in {}: {}; set TMPDIR to a folder with room", verb, temporary_folder(),
       std::generic_category().message(error));
}

void transfer_all(std::string_view verb, std::size_t bytes, FunctionRef<ssize_t(std::size_t done)> step) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t moved = step(done);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) fail_on_temporary_file(verb, moved < 0 ? errno : EIO);
    done += moved;
  }
}

}  // namespace

TemporaryFile::TemporaryFile(TemporaryFile&& other) noexcept { *this = std::move(other); }

TemporaryFile& TemporaryFile::operator=(TemporaryFile&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(end_, other.end_);
  return *this;
}

TemporaryFile::~TemporaryFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::uint64_t TemporaryFile::append(std::span<const std::byte> bytes) {
  if (descriptor_ < 0) {
    std::string name = temporary_folder() + "/.bitwright-XXXXXX";
    descriptor_ = mkostemp(name.data(), O_CLOEXEC);
    if (descriptor_ < 0) fail_on_temporary_file("make", errno);
    unlink(name.c_str());
  }
  transfer_all("write", bytes.size(), [&](std::size_t done) {
    return pwrite(descriptor_, bytes.data() + done, bytes.size() - done, static_cast<off_t>(end_ + done));
  });
  return std::exchange(end_, end_ + bytes.size());
}

std::uint64_t TemporaryFile::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  transfer_all("read", bytes.size(), [&](std::size_t done) {
    return pread(descriptor_, bytes.data() + done, bytes.size() - done, static_cast<off_t>(offset + done));
  });
  return offset + bytes.size();
}

void TemporaryFile::discard(std::uint64_t offset, std::size_t count) const {
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(count));
}

}  // namespace bitwright

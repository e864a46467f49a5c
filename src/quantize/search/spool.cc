#include "quantize/search/spool.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "cluster/bytes.h"

namespace bitwright {
namespace {

std::string temporary_folder() {
  const char* const named = std::getenv("TMPDIR");
  return named != nullptr && *named != '\0' ? named : "/tmp";
}

[[noreturn]] void fail_to_spool(std::string_view action) {
  const std::string cause = std::generic_category().message(errno);
  fail("cannot {} the search's temporary file in {}: {}; set TMPDIR to a folder with room", action,
       temporary_folder(), cause);
}

}  // namespace

Spool::Spool() {
  std::string path = temporary_folder() + "/bitwright-XXXXXX";
  descriptor_ = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor_ < 0) fail_to_spool("make");
  unlink(path.c_str());
}

Spool::Spool(Spool&& other) noexcept { *this = std::move(other); }

Spool& Spool::operator=(Spool&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(offsets_, other.offsets_);
  std::swap(end_, other.end_);
  return *this;
}

Spool::~Spool() {
  if (descriptor_ >= 0) close(descriptor_);
}

// A record is the length of its header, the header, and each array's elements.
void Spool::add(const Batch& batch) {
  ByteWriter writer;
  writer.put(batch.origin);
  writer.put(batch.rows);
  for (const auto& [name, array] : batch.arrays) {
    writer.put(name);
    writer.put(array.dtype());
    writer.put(array.shape());
  }
  const Bytes header = to_bytes(writer.take());
  offsets_.push_back(end_);
  append(std::as_bytes(std::span(header)));
  for (const auto& [name, array] : batch.arrays) append({array.bytes(), array.byte_size()});
}

Batch Spool::read(Index i) const {
  std::uint64_t offset = offsets_.at(i);
  std::uint64_t length = 0;
  read_at(offset, std::as_writable_bytes(std::span(&length, 1)));
  Bytes header(length, '\0');
  read_at(offset, std::as_writable_bytes(std::span(header)));

  ByteReader reader(header);
  Batch batch;
  batch.origin = reader.get<std::string>();
  batch.rows = reader.get<Index>();
  while (!reader.is_done()) {
    Tensor& array = batch.arrays[reader.get<std::string>()];
    const auto dtype = reader.get<DType>();
    array = Tensor(dtype, reader.get<Shape>());
    read_at(offset, {array.bytes(), array.byte_size()});
  }
  return batch;
}

void Spool::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) fail_to_spool("write");
    bytes = bytes.subspan(written);
    end_ += written;
  }
}

void Spool::read_at(std::uint64_t& offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t found = pread(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (found < 0 && errno == EINTR) continue;
    if (found <= 0) fail_to_spool("read");
    bytes = bytes.subspan(found);
    offset += found;
  }
}

}  // namespace bitwright

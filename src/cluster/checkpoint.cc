#include "cluster/checkpoint.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace bitwright {
namespace {

constexpr std::string_view kCheckpointHeading = "bitwright checkpoint 1\n";
constexpr std::uint64_t kWordSize = sizeof(std::uint64_t);
// What a killed process wrote is safe at once. This bounds what a power cut can lose.
constexpr std::chrono::seconds kFlushInterval{10};

Bytes as_record(std::string_view contents) { return to_bytes(contents, Digest().add(contents).value()); }

std::uint64_t record_size(std::string_view contents) { return contents.size() + 2 * kWordSize; }

}  // namespace

Bytes identity_bytes(const JobIdentity& identity) {
  ByteWriter writer;
  for (const auto& [name, digest] : identity) {
    writer.put(name);
    writer.put(digest);
  }
  return writer.take();
}

std::vector<std::string> differing_parts(const JobIdentity& identity, std::string_view other) {
  JobIdentity unmatched = identity;
  for (ByteReader reader(other); !reader.is_done();) {
    const auto name = reader.get<std::string>();
    const auto digest = reader.get<std::uint64_t>();
    const auto [own, is_new] = unmatched.try_emplace(name, digest);
    if (!is_new && own->second == digest) unmatched.erase(own);
  }
  std::vector<std::string> names;
  for (const auto& [name, digest] : unmatched) names.push_back(name);
  return names;
}

Checkpoint::Checkpoint(const std::filesystem::path& path, const JobIdentity& identity)
    : name_(path.string()), descriptor_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666)) {
  if (descriptor_ < 0) fail_to("open");
  try {
    take_up(identity);
  } catch (...) {
    close(descriptor_);
    throw;
  }
}

Checkpoint::~Checkpoint() { close(descriptor_); }

void Checkpoint::take_up(const JobIdentity& identity) {
  // Some network file systems have no locks, which is no reason to stop.
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    fail("{}: another job is using this checkpoint", name_);
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail_to("read");
  if (!S_ISREG(status.st_mode)) fail("{}: this is not a regular file", name_);
  size_ = status.st_size;
  is_new_and_empty_ = size_ == 0;

  const Bytes opening = Bytes(kCheckpointHeading) + as_record(identity_bytes(identity));
  const Bytes found = read(0, std::min<std::uint64_t>(size_, opening.size()));
  if (!opening.starts_with(found)) {
    const std::optional<Bytes> other =
        found.starts_with(kCheckpointHeading) ? read_record(kCheckpointHeading.size()) : std::nullopt;
    if (!other) fail("{}: this is not a checkpoint; name a file that does not exist yet", name_);
    fail("{}: this checkpoint is from another job, which differs in its {}; remove it, or name another file",
         name_, join(differing_parts(identity, *other)));
  }
  if (found.size() < opening.size()) return append(std::string_view(opening).substr(found.size()));

  std::uint64_t end = opening.size();
  while (const std::optional<Bytes> contents = read_record(end)) {
    offsets_[from_bytes<Key>(*contents)] = end;
    end += record_size(*contents);
  }
  if (end < size_ && ftruncate(descriptor_, static_cast<off_t>(end)) != 0) fail_to("write");
  size_ = end;
}

std::optional<Bytes> Checkpoint::find(const Key& key) const {
  const auto found = offsets_.find(key);
  std::optional<Bytes> contents = found != offsets_.end() ? read_record(found->second) : std::nullopt;
  if (contents) contents->erase(0, sizeof(Key));
  return contents;
}

void Checkpoint::record(const Key& key, std::string_view result) {
  is_new_and_empty_ = false;
  append(as_record(to_bytes(key).append(result)));
  const auto now = std::chrono::steady_clock::now();
  if (now - flushed_at_ < kFlushInterval) return;
  if (fdatasync(descriptor_) != 0) fail_to("write");
  flushed_at_ = now;
}

void Checkpoint::remove_if_new_and_empty() const {
  if (is_new_and_empty_) unlink(name_.c_str());
}

Bytes Checkpoint::read(std::uint64_t offset, std::uint64_t size) const {
  Bytes bytes(size, '\0');
  for (std::uint64_t done = 0; done < size;) {
    const ssize_t count = pread(descriptor_, &bytes[done], size - done, static_cast<off_t>(offset + done));
    if (count == 0) fail("{}: the checkpoint was shortened while in use", name_);
    if (count < 0 && errno != EINTR) fail_to("read");
    if (count > 0) done += count;
  }
  return bytes;
}

std::optional<Bytes> Checkpoint::read_record(std::uint64_t offset) const {
  if (offset + 2 * kWordSize > size_) return std::nullopt;
  const auto length = from_bytes<std::uint64_t>(read(offset, kWordSize));
  if (length > size_ - offset - 2 * kWordSize) return std::nullopt;
  Bytes contents = read(offset + kWordSize, length);
  const auto digest = from_bytes<std::uint64_t>(read(offset + kWordSize + length, kWordSize));
  if (digest != Digest().add(contents).value()) return std::nullopt;
  return contents;
}

void Checkpoint::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(size_));
    if (count < 0 && errno != EINTR) fail_to("write");
    if (count <= 0) continue;
    bytes.remove_prefix(count);
    size_ += count;
  }
}

void Checkpoint::fail_to(std::string_view action) const {
  const std::string cause = std::generic_category().message(errno);
  fail("{}: cannot {} the checkpoint: {}", name_, action, cause);
}

}  // namespace bitwright

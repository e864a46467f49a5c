// A file of the results that a job has found so far.
#pragma once

#include <chrono>
#include <filesystem>
#include <map>
#include <optional>

#include "cluster/bytes.h"

namespace bitwright {

/// All that a job's results depend on: a digest of each part, under a name for messages, such as "model".
using JobIdentity = std::map<std::string, std::uint64_t>;

Bytes identity_bytes(const JobIdentity& identity);
/// The names of the parts in which `other`, from `identity_bytes`, differs.
std::vector<std::string> differing_parts(const JobIdentity& identity, std::string_view other);

/// The file is a line of text and then records, each a length, that many bytes, and their digest. The first
/// record is the job's identity, and each of the others a result. Records are only ever appended, so a kill
/// can spoil none but the last. Opening drops all from the first spoiled one.
class Checkpoint {
 public:
  struct Key {
    std::uint64_t question = 0;
    std::int64_t trial = 0;
    auto operator<=>(const Key&) const = default;
  };

  /// Makes the file, or takes it up again. Throws, and leaves it as it was, if it is another job's, is no
  /// checkpoint, or is in use.
  Checkpoint(const std::filesystem::path& path, const JobIdentity& identity);
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  ~Checkpoint();

  std::optional<Bytes> find(const Key& key) const;
  void record(const Key& key, std::string_view result);

  /// After bad input. The file would otherwise refuse the corrected job, with no work to show for it.
  void remove_if_new_and_empty() const;

 private:
  void take_up(const JobIdentity& identity);
  Bytes read(std::uint64_t offset, std::uint64_t size) const;
  std::optional<Bytes> read_record(std::uint64_t offset) const;
  void append(std::string_view bytes);
  [[noreturn]] void fail_to(std::string_view action) const;

  std::string name_;
  int descriptor_;
  std::uint64_t size_ = 0;
  bool is_new_and_empty_ = false;
  std::map<Key, std::uint64_t> offsets_;
  std::chrono::steady_clock::time_point flushed_at_ = std::chrono::steady_clock::now();
};

}  // namespace bitwright

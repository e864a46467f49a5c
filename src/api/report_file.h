// The HTML report of `quantize` or `compare`, from the check of its path to its place on the disk.
#pragma once

#include "api/kept_batches.h"
#include "base/staging.h"
#include "bitwright/quantize.h"

namespace bitwright {

/// With an empty path, every call does nothing.
class ReportFile {
 public:
  /// It puts nothing on the disk before `write`, so call `require_writable` before any long work.
  ReportFile(std::filesystem::path path, int threads, Progress progress)
      : path_(std::move(path)), threads_(threads), progress_(std::move(progress)) {}

  /// Layers are measured on the first few of the batches that accuracy was.
  void offer(const Batch& batch) {
    if (!path_.empty()) batches_.offer(batch);
  }
  void forget_batches() { batches_.take(); }

  /// `written` is the model as it waits to be moved into place, under its final name.
  void write(const std::filesystem::path& source, const std::filesystem::path& written, const Report& report);
  void write(const std::filesystem::path& reference, const std::filesystem::path& other,
             const Comparison& comparison);

  /// Until this, a file that was at the path is as it was.
  void commit() const;

 private:
  class Writer;

  static constexpr std::size_t kMostStudiedBatches = 16;
  static constexpr std::size_t kMostStudiedBytes = 8 << 20;

  std::filesystem::path path_;
  int threads_;
  Progress progress_;
  KeptBatches batches_{kMostStudiedBatches, kMostStudiedBytes};
  std::optional<StagingFolder> staging_;
};

}  // namespace bitwright

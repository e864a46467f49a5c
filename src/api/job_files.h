// Checking, before any long work, that a job can write its files and will replace none that it reads.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "bitwright/data.h"

namespace bitwright {

/// Files, each with its part in the job for messages, such as "the report".
class JobFiles {
 public:
  struct File {
    std::string_view part;
    std::filesystem::path path;
  };

  /// An empty path is left out.
  void add(std::string_view part, const std::filesystem::path& path);
  /// With its external data.
  void add_model(std::string_view part, const std::filesystem::path& model);
  /// With the plans that it includes. A built-in plan has no file.
  void add_plan(const std::string& plan);
  void add_data(std::string_view part, const Data& data);

  const std::vector<File>& files() const { return files_; }

 private:
  std::vector<File> files_;
};

/// Throws if two outputs are one file, or one is an input, by any link or spelling. Listing the inputs reads
/// the model, so `list_inputs` is called only if an output exists.
void require_apart(const JobFiles& outputs, FunctionRef<void(JobFiles&)> list_inputs);

/// Throws unless a file can be written at `path`, and leaves nothing there.
void require_writable(const std::filesystem::path& path);

}  // namespace bitwright

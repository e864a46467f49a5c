// Not for users: the files that `run` and `bench` read and write.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "bitwright/data.h"

namespace bitwright::detail {

/// Throws unless `output` can be written, and is none of the files that the run reads.
void check_run_output(const std::filesystem::path& output, const std::filesystem::path& model,
                      const std::string& plan, const Data& data);

/// Names files that were skipped, or were taken in an order that may surprise.
std::vector<std::string> run_data_warnings(const Data& data, const std::vector<ValueInfo>& inputs);

/// A failure or a kill leaves an existing file as it was.
void replace_file(const std::filesystem::path& path, std::string_view contents);

}  // namespace bitwright::detail

// ONNX files, in and out.
#pragma once

#include <filesystem>

#include "graph/graph.h"

namespace bitwright {

/// Maps a model and indexes it, as it stands in the file. No weight is read until it is loaded.
/// Errors give the cause; the caller adds the path.
Model read_onnx(const std::filesystem::path& path);

/// The other files that a model's weights are in.
std::vector<std::filesystem::path> external_data_files(const std::filesystem::path& path);

/// Reads a file that holds one TensorProto, as in ONNX's test_data_set_* folders, with the name stored in it.
std::pair<std::string, Tensor> read_onnx_tensor(const std::filesystem::path& path);

/// Protobuf's limit is 2 GiB; this leaves room for the rest of the model.
inline constexpr std::uint64_t kMostEmbeddedBytes = 2'000'000'000;

/// Writes an imported model, loading one weight at a time. If the weights take more than
/// `most_embedded_bytes`, the large ones go, page-aligned, to `path` + ".data". Returns the bytes written in
/// all.
std::uint64_t write_onnx(const Model& model, const std::filesystem::path& path,
                         std::uint64_t most_embedded_bytes = kMostEmbeddedBytes);

/// What `write_onnx` would return with the weights embedded. It loads none.
std::uint64_t onnx_bytes(const Model& model);

}  // namespace bitwright

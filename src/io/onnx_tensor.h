// TensorProto: its elements may be raw bytes, lists of numbers, or a range of another file.
#pragma once

#include <filesystem>
#include <map>

#include "base/file.h"
#include "graph/constant.h"

namespace bitwright::onnx {

struct NamedConstant {
  std::string name;
  Constant value;
};

/// Turns the tensors of one file into constants that read their elements only when loaded. The file is mapped
/// only while this object lives.
class TensorReader {
 public:
  explicit TensorReader(const std::filesystem::path& path);

  std::string_view file_contents() const { return mapping_.characters(); }
  /// The size of the file, and of the external data files met so far.
  std::uint64_t bytes_mapped() const;
  std::vector<std::filesystem::path> external_paths() const;

  /// `proto` lies within `file_contents()`. Throws if the data is missing or does not fit the shape.
  NamedConstant read(std::string_view proto);

  /// Says that `part` of the contents has been walked over, so that its pages need not stay resident.
  void pass(std::string_view part);

 private:
  struct Header;

  Constant read_elements(const Header& header, std::string_view proto);
  Constant read_external(const Header& header);
  Constant read_number_lists(const TensorType& type, std::string_view proto);
  Constant read_raw(const TensorType& type, std::string_view bytes) const;
  std::shared_ptr<const SourceFile> open_external(const std::string& location);

  std::filesystem::path path_;
  std::shared_ptr<const SourceFile> file_;
  MappedFile mapping_;
  std::size_t passed_bytes_ = 0;  // since the mapping's pages were last dropped
  std::map<std::string, std::shared_ptr<const SourceFile>> external_files_;
};

}  // namespace bitwright::onnx

#pragma once

#include "base/function_ref.h"
#include "bitwright/data.h"
#include "io/arrays.h"

namespace bitwright {

/// Where a Data's arrays come from, before they are fitted to a model.
class Data::Source {
 public:
  /// Returns whether to go on.
  using Visit = FunctionRef<bool(const ArraySet& arrays, const std::string& origin)>;

  static const Source& of(const Data& data) { return *data.source_; }

  virtual ~Source() = default;

  virtual void for_each(const std::vector<ValueInfo>& inputs, Visit visit) = 0;

  /// Whether `for_each` may be called only once.
  virtual bool is_consumed() const { return false; }

  /// The number of batches, for a source that knows it without opening its arrays.
  virtual std::optional<Index> known_count(const std::vector<ValueInfo>& /*inputs*/) const {
    return std::nullopt;
  }

  /// The files that it may read, in order.
  virtual std::vector<std::filesystem::path> files() const { return {}; }
  /// Names the files of a folder that look like data, but are not read for a model with these inputs.
  virtual std::vector<std::string> warnings(const std::vector<ValueInfo>& /*inputs*/) const { return {}; }
};

}  // namespace bitwright

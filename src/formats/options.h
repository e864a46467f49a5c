// Settings by name, as a plan's table, Python's keyword arguments and a file's attributes all give them.
#pragma once

#include <map>
#include <optional>
#include <variant>

#include "base/error.h"
#include "base/shape.h"

namespace bitwright {

using Option = std::variant<bool, Index, double, std::string, Shape>;
using Options = std::map<std::string, Option>;

/// One line, such as `format=mxfp4 block=[16,16] hadamard=true`. Strings must be single words.
std::string spell_options(const Options& options);
Options parse_options(std::string_view line);

/// Each getter gives nothing for an absent key, and throws for a value of another kind or out of range.
class OptionReader {
 public:
  /// Throws for a key that is not among `known`, with the nearest that is. `options` must outlive this.
  OptionReader(const Options& options, const std::vector<std::string>& known);

  bool has(const std::string& key) const { return options_.contains(key); }
  std::optional<bool> flag(const std::string& key) const;
  std::optional<Index> integer(const std::string& key, Index least, Index most) const;
  std::optional<double> number(const std::string& key, double least, double most) const;
  /// A list of integers, or one that stands for a list.
  std::optional<Shape> integers(const std::string& key) const;
  std::optional<std::string> string(const std::string& key) const;

  /// The position of the string among `names`, as a T.
  template <class T = std::size_t>
  std::optional<T> choice(const std::string& key, const std::vector<std::string>& names) const {
    return has(key) ? std::optional(static_cast<T>(position(key, names))) : std::nullopt;
  }

 private:
  template <class T>
  std::optional<T> find(const std::string& key, std::string_view expected) const;
  std::size_t position(const std::string& key, const std::vector<std::string>& names) const;

  const Options& options_;
};

}  // namespace bitwright

// What the names of a model's inputs and free axes say about them.
#pragma once

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <string>
#include <string_view>

#include "base/letter_case.h"

namespace bitwright {

/// Whether `name` contains one of the lower-case `words`, in any letter case.
inline bool mentions(const std::string& name, std::initializer_list<std::string_view> words) {
  const std::string lower = lower_case(name);
  return std::ranges::any_of(words,
                             [&](std::string_view word) { return lower.find(word) != std::string::npos; });
}

/// Whether a first axis of this name holds samples. Names that exporters generate (s77, unk__6) count, since
/// an axis that nobody named is nearly always the batch.
inline bool may_name_batch(const std::string& name) {
  const std::string lower = lower_case(name);
  const bool generated =
      lower.size() > 1 && lower[0] == 's' && std::isdigit(static_cast<unsigned char>(lower[1]));
  return generated || mentions(name, {"batch", "unk__", "dynamic", "none", "?", "-1"}) || lower.empty() ||
         lower == "n" || lower == "b" || lower == "bs";
}

}  // namespace bitwright

#pragma once

#include <string>
#include <string_view>

namespace bitwright {

/// Changes only A to Z, whatever the locale.
inline std::string lower_case(std::string_view name) {
  std::string lower(name);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

}  // namespace bitwright

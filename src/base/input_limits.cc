#include "base/input_limits.h"

#include <algorithm>

#include "base/error.h"

namespace bitwright {
namespace {

// `rest` starts with a quote. One that is never closed takes all of it.
std::size_t length_of_quotation(std::string_view rest) {
  const char quote = rest[0];
  const std::string_view mark = rest.substr(0, rest.starts_with(std::string(3, quote)) ? 3 : 1);
  std::size_t at = mark.size();
  while (at < rest.size() && !rest.substr(at).starts_with(mark))
    at += quote == '"' && rest[at] == '\\' ? 2 : 1;
  // The text between triple quotes may itself end in quotes.
  return std::min(mark.size() == 3 ? rest.find_first_not_of(quote, at) : at + 1, rest.size());
}

}  // namespace

void fail_past_limit(std::string_view what, Index limit) { fail("{} is over the limit of {}", what, limit); }

void require_possible_shape(const Shape& shape) {
  require_rank_within_limit(shape.size());
  element_count(shape);
}

void require_shallow_text(std::string_view text) {
  Index brackets = 0;
  Index key_parts = 1;
  while (!text.empty()) {
    const char next = text[0];
    std::size_t length = 1;
    if (next == '"' || next == '\'') length = length_of_quotation(text);
    if (next == '#') length = std::min(text.find('\n'), text.size());
    if (next == '[' || next == '{') ++brackets;
    if ((next == ']' || next == '}') && brackets > 0) --brackets;
    if (next == '.') ++key_parts;
    if (next == '\n' || next == '=' || next == ',') key_parts = 1;
    require_within_limit(std::max(brackets, key_parts), kMostTextDepth, "the depth of nesting");
    text.remove_prefix(length);
  }
}

}  // namespace bitwright

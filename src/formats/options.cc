#include "formats/options.h"

#include <algorithm>
#include <charconv>

namespace bitwright {
namespace {

std::string spell_option(const Option& option) {
  if (const Shape* const list = std::get_if<Shape>(&option)) {
    std::string spelled = to_string(*list);
    std::erase(spelled, ' ');
    return spelled;
  }
  if (const bool* const flag = std::get_if<bool>(&option)) return text("{}", *flag);
  if (const Index* const integer = std::get_if<Index>(&option)) return text("{}", *integer);
  if (const double* const number = std::get_if<double>(&option)) return text("{}", *number);
  return std::get<std::string>(option);
}

template <class Number>
std::optional<Number> number_in_word(std::string_view word) {
  Number number{};
  const auto [end, error] = std::from_chars(word.begin(), word.end(), number);
  return error == std::errc() && end == word.end() ? std::optional(number) : std::nullopt;
}

// Removes the text up to the separator, and the separator, from `rest`.
std::string_view take_until(char separator, std::string_view& rest) {
  const std::string_view part = rest.substr(0, rest.find(separator));
  rest.remove_prefix(std::min(part.size() + 1, rest.size()));
  return part;
}

Option parse_option(std::string_view word) {
  if (word == "true" || word == "false") return word == "true";
  if (const std::optional<Index> integer = number_in_word<Index>(word)) return *integer;
  if (const std::optional<double> number = number_in_word<double>(word)) return *number;
  if (!word.starts_with('[') || !word.ends_with(']')) return std::string(word);
  Shape list;
  for (std::string_view rest = word.substr(1, word.size() - 2); !rest.empty();) {
    const std::optional<Index> entry = number_in_word<Index>(take_until(',', rest));
    if (!entry) fail("\"{}\" is not a list of integers", word);
    list.push_back(*entry);
  }
  return list;
}

}  // namespace

std::string spell_options(const Options& options) {
  std::vector<std::string> words;
  for (const auto& [key, option] : options) words.push_back(key + "=" + spell_option(option));
  return join(words, " ");
}

Options parse_options(std::string_view line) {
  Options options;
  while (!line.empty()) {
    std::string_view word = take_until(' ', line);
    if (word.find('=') == std::string_view::npos) fail("\"{}\" is not of the form key=value", word);
    const std::string key(take_until('=', word));
    if (!options.emplace(key, parse_option(word)).second) fail("\"{}\" is given twice", key);
  }
  return options;
}

OptionReader::OptionReader(const Options& options, const std::vector<std::string>& known)
    : options_(options) {
  for (const auto& [key, option] : options) {
    if (std::ranges::count(known, key) == 0)
      fail(R"(unknown key "{}"; did you mean "{}"?)", key, nearest(key, known));
  }
}

template <class T>
std::optional<T> OptionReader::find(const std::string& key, std::string_view expected) const {
  if (!has(key)) return std::nullopt;
  const T* const value = std::get_if<T>(&options_.at(key));
  if (value == nullptr) fail("\"{}\" must be {}", key, expected);
  return *value;
}

std::optional<bool> OptionReader::flag(const std::string& key) const {
  return find<bool>(key, "true or false");
}

std::optional<Index> OptionReader::integer(const std::string& key, Index least, Index most) const {
  const std::string expected = text("an integer from {} to {}", least, most);
  const std::optional<Index> value = find<Index>(key, expected);
  if (value && (*value < least || *value > most)) fail("\"{}\" must be {}", key, expected);
  return value;
}

std::optional<double> OptionReader::number(const std::string& key, double least, double most) const {
  const std::string expected = text("a number from {} to {}", least, most);
  const Index* const whole = has(key) ? std::get_if<Index>(&options_.at(key)) : nullptr;
  const std::optional<double> value =
      whole != nullptr ? static_cast<double>(*whole) : find<double>(key, expected);
  if (value && !(*value >= least && *value <= most)) fail("\"{}\" must be {}", key, expected);
  return value;
}

std::optional<Shape> OptionReader::integers(const std::string& key) const {
  const Index* const one = has(key) ? std::get_if<Index>(&options_.at(key)) : nullptr;
  return one != nullptr ? Shape{*one} : find<Shape>(key, "an integer or a list of integers");
}

std::optional<std::string> OptionReader::string(const std::string& key) const {
  return find<std::string>(key, "a string in quotes");
}

std::size_t OptionReader::position(const std::string& key, const std::vector<std::string>& names) const {
  const std::string name = string(key).value_or("");
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) fail(R"(unknown {} "{}"; did you mean "{}"?)", key, name, nearest(name, names));
  return found - names.begin();
}

}  // namespace bitwright

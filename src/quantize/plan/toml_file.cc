#include "quantize/plan/toml_file.h"

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/input_limits.h"
#include "base/letter_case.h"

namespace bitwright {
namespace {

// An algorithm's name is one of ours.
bool holds_users_words(std::string_view key, std::string_view table) {
  return (key == "name" && table != "algorithms") || key == "include" || key == "label" || key == "unit";
}

// `node` is the value of `parent`, or an entry of it. Nodes are moved, as a copy would lose its line.
void fold_letter_case(const std::string& file, toml::node& node, std::string_view parent) {
  if (auto* const string = node.as_string()) string->get() = lower_case(string->get());
  if (toml::array* const array = node.as_array()) {
    for (toml::node& entry : *array) fold_letter_case(file, entry, parent);
  }
  toml::table* const table = node.as_table();
  if (table == nullptr) return;
  std::vector<toml::key> keys;
  for (const auto& [key, value] : *table) keys.push_back(key);
  for (const toml::key& key : keys) {
    const std::string lower = lower_case(key.str());
    toml::node& value = *table->get(key.str());
    if (!holds_users_words(lower, parent)) fold_letter_case(file, value, lower);
    if (lower == key.str()) continue;
    if (table->contains(lower)) {
      fail(R"({}: "{}" is also spelled in another letter case; use "{}" throughout)",
           place_in(file, key.source()), key.str(), lower);
    }
    value.visit([&](auto& typed) { table->insert(toml::key(lower, key.source()), std::move(typed)); });
    table->erase(key.str());
  }
}

void check_version(const std::string& file, const toml::table& root) {
  const toml::node* const node = root.get("version");
  if (node == nullptr) return;
  const std::int64_t version = node->value_exact<std::int64_t>().value_or(0);
  const std::string place = place_in(file, node->source());
  if (version < 1) fail("{}: this is not a version; write version = 1", place);
  if (version > 1)
    fail("{}: its version is {}, and this bitwright reads up to version = 1; install a newer one", place,
         version);
}

}  // namespace

toml::table parse_toml(const std::string& file, std::string_view contents) {
  // Windows PowerShell's `>` writes it.
  if (contents.starts_with("\xFF\xFE") || contents.starts_with("\xFE\xFF") ||
      contents.substr(0, 2).find('\0') != std::string_view::npos)
    fail("{}: this file is in UTF-16 or UTF-32, or is not text; save it as UTF-8, which TOML requires", file);
  with_context(file, [&] {
    require_within_limit(contents.size(), kMostTomlBytes, "the size in bytes");
    require_shallow_text(contents);  // the parser recurses on the parts of a dotted key
  });
  try {
    toml::table root = toml::parse(contents);
    fold_letter_case(file, root, "");
    check_version(file, root);
    return root;
  } catch (const toml::parse_error& error) {
    fail("{}: not valid TOML: {}", place_in(file, error.source()), error.description());
  }
}

toml::table read_toml(const std::filesystem::path& path) {
  return parse_toml(path.string(),
                    with_context(path.string(), [&] { return read_file(path, kMostTomlBytes + 1); }));
}

std::string place_in(const std::string& file, const toml::source_region& region) {
  return text("{}:{}", file, region.begin.line);
}

void require_known_keys(const std::string& file, const toml::table& table,
                        const std::vector<std::string>& known) {
  for (const auto& [key, value] : table) {
    if (std::ranges::count(known, key.str()) > 0) continue;
    fail(R"({}: unknown key "{}"; did you mean "{}"?)", place_in(file, key.source()), key.str(),
         nearest(key.str(), known));
  }
}

}  // namespace bitwright

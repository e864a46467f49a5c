// The TOML of plans, targets and devices. Errors give the file and the line.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "quantize/plan/toml_library.h"

namespace bitwright {

/// Letter case means nothing in our own words, so keys and strings come in lower case. The user's words stay
/// as they are: the values of `name`, `include`, `label` and `unit`. A `version` other than 1 is refused.
/// `file` is for errors.
toml::table parse_toml(const std::string& file, std::string_view contents);
toml::table read_toml(const std::filesystem::path& path);

/// Such as "mine.toml:12".
std::string place_in(const std::string& file, const toml::source_region& region);

/// Throws for any other key, with the nearest spelling among `known`.
void require_known_keys(const std::string& file, const toml::table& table,
                        const std::vector<std::string>& known);

}  // namespace bitwright

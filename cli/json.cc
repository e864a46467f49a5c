#include "json.h"

#include <algorithm>
#include <cstdio>
#include <limits>
#include <nlohmann/json.hpp>

namespace bitwright::cli {

Json::Json() : value_(std::make_shared<nlohmann::ordered_json>()) {}

Json::Json(const std::string& text) : Json() { *value_ = text; }

Json::Json(double number) : Json() {
  *value_ = std::clamp(number, std::numeric_limits<double>::lowest(), std::numeric_limits<double>::max());
}

Json Json::integer(std::int64_t number) {
  Json result;
  *result.value_ = number;
  return result;
}

Json Json::boolean(bool value) {
  Json result;
  *result.value_ = value;
  return result;
}

Json Json::array(const std::vector<Json>& values) {
  Json result;
  *result.value_ = nlohmann::ordered_json::array();
  for (const Json& value : values) result.value_->push_back(*value.value_);
  return result;
}

Json Json::object(const Fields& fields) {
  Json result;
  *result.value_ = nlohmann::ordered_json::object();
  for (const auto& [name, value] : fields) (*result.value_)[name] = *value.value_;
  return result;
}

Json Json::with(const std::string& name, const Json& value) const {
  Json result;
  *result.value_ = *value_;
  (*result.value_)[name] = *value.value_;
  return result;
}

void Json::print() const {
  std::puts(value_->dump(2, ' ', false, nlohmann::ordered_json::error_handler_t::replace).c_str());
}

}  // namespace bitwright::cli

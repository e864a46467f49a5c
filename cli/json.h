// Results as JSON. The JSON library is slow to compile, so only json.cc includes it.
#pragma once

#include <concepts>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bitwright/bitwright.h"

namespace bitwright::cli {

class Json {
 public:
  Json();  ///< null
  Json(const std::string& text);
  /// JSON has no infinity, so that becomes the largest double, which compares as it should. NaN becomes null.
  Json(double number);
  Json(std::integral auto number) : Json(integer(number)) {}
  template <class T>
  Json(const std::optional<T>& value) : Json(value ? Json(*value) : Json()) {}
  template <class T>
  Json(const std::vector<T>& values) : Json(array(std::vector<Json>(values.begin(), values.end()))) {}

  Json(const Accuracy& accuracy);
  Json(const LayerPlan& layer);
  Json(const LayerRole& layer);
  Json(const NodePlan& node);
  Json(const Dimension& axis);
  Json(const ValueInfo& value);
  Json(const TensorMap& arrays);  ///< their names, types and shapes

  using Fields = std::vector<std::pair<std::string, Json>>;
  static Json object(const Fields& fields);
  static Json boolean(bool value);

  /// To standard output. Bytes that are not UTF-8 become U+FFFD.
  void print() const;

 private:
  static Json integer(std::int64_t number);
  static Json array(const std::vector<Json>& values);

  std::shared_ptr<nlohmann::ordered_json> value_;
};

}  // namespace bitwright::cli

// Results as JSON. The JSON library is slow to compile, so only json.cc includes it.
#pragma once

#include <concepts>
#include <map>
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
  Json(std::integral auto number)
      : Json(std::same_as<decltype(number), bool> ? boolean(number) : integer(number)) {}
  template <class T>
  Json(const std::optional<T>& value) : Json(value ? Json(*value) : Json()) {}
  template <class T>
  Json(const std::vector<T>& values) : Json(array(std::vector<Json>(values.begin(), values.end()))) {}
  template <class T>
  Json(const std::map<std::string, T>& values) : Json(object(Fields(values.begin(), values.end()))) {}

  // The library's records, in json_records.cc.
  Json(const Accuracy& accuracy);
  Json(const Comparison& comparison);
  Json(const FormatEffect& effect);
  Json(const FormatInfo& format);
  Json(const LayerPlan& layer);
  Json(const LayerRole& layer);
  Json(const LayerSensitivity& layer);
  Json(const MemoryStats& stats);
  Json(const ModelSummary& model);
  Json(const NodePlan& node);
  Json(const PlanInfo& plan);
  Json(const PlanPoint& point);
  Json(const Report& report);
  Json(const SearchReport& search);
  Json(const TenstorrentEstimate& estimate);
  Json(const TenstorrentReport& report);
  Json(const TtnnSettings& settings);
  Json(const Verdict& verdict);
  Json(const BudgetNotMet& refusal);
  Json(const Dimension& axis);
  Json(const ValueInfo& value);
  Json(const TensorMap& arrays);  ///< a list of their names, types and shapes

  using Fields = std::vector<std::pair<std::string, Json>>;
  static Json object(const Fields& fields);
  /// This object, with one more field.
  Json with(const std::string& name, const Json& value) const;

  /// To standard output. Bytes that are not UTF-8 become U+FFFD.
  void print() const;

 private:
  static Json boolean(bool value);
  static Json integer(std::int64_t number);
  static Json array(const std::vector<Json>& values);

  std::shared_ptr<nlohmann::ordered_json> value_;
};

}  // namespace bitwright::cli

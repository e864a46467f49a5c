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

Json::Json(const Accuracy& accuracy)
    : Json(object({{"name", accuracy.name},
                   {"sqnr", accuracy.sqnr},
                   {"cosine", accuracy.cosine},
                   {"pcc", accuracy.pcc},
                   {"gain", accuracy.gain},
                   {"max_error", accuracy.max_error},
                   {"top1", accuracy.top1}})) {}

Json::Json(const LayerPlan& layer)
    : Json(object({{"name", layer.name},
                   {"pattern", layer.pattern},
                   {"rule", layer.rule},
                   {"weights", layer.weights},
                   {"activations", layer.activations},
                   {"outputs", layer.outputs},
                   {"weight_count", layer.weight_count},
                   {"reason", layer.reason}})) {}

Json::Json(const LayerRole& layer)
    : Json(
          object({{"name", layer.name}, {"role", layer.role}, {"fused", Json()}, {"reason", layer.reason}})) {
  if (layer.fused) (*value_)["fused"] = *layer.fused;
}

Json::Json(const NodePlan& node)
    : Json(object({{"name", node.name},
                   {"op", node.op},
                   {"pattern", node.pattern},
                   {"rule", node.rule},
                   {"reason", node.reason}})) {}

Json::Json(const Dimension& axis)
    : Json(axis.size || axis.name.empty() ? Json(axis.size) : Json(axis.name)) {}

Json::Json(const ValueInfo& value)
    : Json(object(
          {{"name", value.name}, {"dtype", std::string(dtype_name(value.dtype))}, {"shape", value.shape}})) {}

Json::Json(const TensorMap& arrays) {
  std::vector<Json> values;
  for (const auto& [name, tensor] : arrays) {
    values.push_back(object(
        {{"name", name}, {"dtype", std::string(dtype_name(tensor.dtype()))}, {"shape", tensor.shape()}}));
  }
  *this = array(values);
}

void Json::print() const {
  std::puts(value_->dump(2, ' ', false, nlohmann::ordered_json::error_handler_t::replace).c_str());
}

}  // namespace bitwright::cli

// Recovering PyTorch's module paths from what exporters leave of them.
#include <algorithm>

#include "quantize/layers/layers.h"
#include "rewrite/simplify.h"

namespace bitwright {
namespace {

std::vector<std::string> split(const std::string& whole, char separator) {
  std::vector<std::string> parts(1);
  for (const char c : whole) {
    if (c == separator) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

std::string metadata(const Node& node, const std::string& key) {
  const auto found = node.metadata.find(key);
  return found == node.metadata.end() ? "" : found->second;
}

// The newer exporter lists the enclosing modules, and then the operation: "['', 'a', 'a.b', 'linear_3']".
std::string path_from_metadata(const Node& node) {
  const std::vector<std::string> parts = split(metadata(node, "pkg.torch.onnx.name_scopes"), '\'');
  return parts.size() >= 5 ? parts[parts.size() - 4] : "";
}

// It folds a batch normalization into the layer before it, and gives the result the normalization's scopes.
bool has_scopes_of_batch_norm(const Node& node) {
  const std::vector<std::string> parts = split(metadata(node, "pkg.torch.onnx.name_scopes"), '\'');
  return parts.size() >= 5 && parts[parts.size() - 2].starts_with("_native_batch_norm");
}

// The older one names a node "/layer1/layer1.0/conv1/Conv": a child of a list repeats the list's name.
std::string path_from_scope(const Node& node) {
  if (!node.name.starts_with('/')) return {};
  const std::vector<std::string> parts = split(node.name, '/');
  std::vector<std::string> path;
  for (std::size_t i = 1; i + 1 < parts.size(); ++i) {
    if (!path.empty() && parts[i].starts_with(path.back() + ".")) path.pop_back();
    path.push_back(parts[i]);
  }
  return join(path, ".");
}

std::string owner_of(const std::string& parameter, std::string_view suffix) {
  return parameter.ends_with(suffix) ? parameter.substr(0, parameter.size() - suffix.size()) : "";
}

// An attention has no parameters, so it takes the module around the layer that made its values.
std::string parent_of_projection(const Editor& editor, const std::string& values) {
  constexpr std::size_t kMostVisited = 32;
  std::vector<const Node*> nodes = {editor.producer(values)};
  for (std::size_t i = 0; i < std::min(nodes.size(), kMostVisited); ++i) {
    if (nodes[i] == nullptr) continue;
    for (const std::string& input : nodes[i]->inputs) {
      const std::string owner = owner_of(input, ".bias") + owner_of(input, ".weight");
      const std::size_t dot = owner.rfind('.');
      if (editor.constant(input) != nullptr && dot != std::string::npos) return owner.substr(0, dot);
      if (!nodes[i]->is("MatMul") && !nodes[i]->is("Gemm")) nodes.push_back(editor.producer(input));
    }
  }
  return "";
}

}  // namespace

std::string module_path(const Node& node) {
  if (node.metadata.contains(kLayerNamesKey)) return split(metadata(node, kLayerNamesKey), '\n')[0];
  const std::string path = path_from_metadata(node);
  return path.empty() ? path_from_scope(node) : path;
}

void name_layer(const Editor& editor, Layer& layer) {
  const Node& first = *editor.producer(layer.nodes[0]);
  const std::string weight = layer.weights.empty() ? "" : layer.weights[0].edge.value;
  const std::string source_weight = metadata(first, kSourceWeightKey);
  const std::string bias = layer.bias ? layer.bias->edge.value : "";
  // The best evidence comes first. A weight or a bias with several readers is named after only one of them.
  const bool owns_weight = editor.sole_reader(weight) != nullptr;
  const std::string module = path_from_metadata(first);
  std::vector<std::string>& names = layer.aliases;
  names = {has_scopes_of_batch_norm(first) ? "" : module,
           owns_weight ? owner_of(weight, ".weight") : "",
           path_from_scope(first),
           editor.sole_reader(bias) != nullptr ? owner_of(bias, ".bias") : "",
           owns_weight ? owner_of(source_weight, ".weight") : "",
           module,
           layer.attention ? parent_of_projection(editor, layer.attention->v) : "",
           first.name,
           layer.output,
           source_weight,
           bias};
  for (const std::string& id : layer.nodes) names.push_back(editor.producer(id)->name);
  for (const Weight& each : layer.weights) names.push_back(each.edge.value);
  const std::vector<std::string> earlier = split(metadata(first, kLayerNamesKey), '\n');
  names.insert(names.begin(), earlier.begin(), earlier.end());
  std::erase(names, "");
  layer.name = names[0];
}

}  // namespace bitwright

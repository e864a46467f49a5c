#include "quantize/export/layer_edits.h"

#include <algorithm>

namespace bitwright {

void connect_edge(Editor& editor, const Edge& edge, const std::string& value) {
  editor.set_input(*editor.producer(edge.node), edge.input, value);
}

std::string rename_exact_result(Editor& editor, const std::string& value) {
  const Node& producer = *editor.producer(value);
  Node renamed = producer;
  std::string exact = editor.fresh_name(value + "_exact");
  std::ranges::replace(renamed.outputs, value, exact);
  editor.replace(producer, std::move(renamed));
  return exact;
}

}  // namespace bitwright

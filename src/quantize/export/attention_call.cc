#include "quantize/export/attention_call.h"

#include "runtime/lower/calls.h"

namespace bitwright {

Node attention_call(Editor& editor, const Layer& layer) {
  const AttentionMatch& match = layer.attention.value();
  const Node& softmax = *editor.producer(layer.nodes[0]);
  std::string scale = editor.add_constant(layer.output + "_scale", Constant::scalar(match.scale));
  for (const std::string& factor : match.factors) scale = editor.add(scale, "Mul", {scale, factor});
  Node call{"Attention",    {match.q, match.k, match.v, scale},
            {layer.output}, {},
            softmax.name,   std::string(kFileDomain)};
  call.metadata = softmax.metadata;
  if (match.selection) {
    call.inputs.insert(call.inputs.end(), {match.selection->condition, match.selection->fill});
    if (match.selection->keeps_where_true) call.attributes["keeps_where_true"] = Index{1};
    if (match.selects_first) call.attributes["selects_first"] = Index{1};
  }
  if (!match.masks.empty()) call.inputs.resize(kCallMasks);
  call.inputs.insert(call.inputs.end(), match.masks.begin(), match.masks.end());
  if (match.zero_nan_rows) call.attributes["zero_nan_rows"] = Index{1};
  return call;
}

}  // namespace bitwright

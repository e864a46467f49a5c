// The steps of import, in the order in which rewrite/import/import.cc takes them.
#pragma once

#include <unordered_map>

#include "graph/graph.h"

namespace bitwright::importing {

/// A string attribute: why import could not bring the node into our form.
inline constexpr const char* kRefusalKey = "bitwright.unsupported";
/// Node metadata, from inlining to upgrading: the opset of the function that the node came from.
inline constexpr const char* kOpsetKey = "bitwright.opset";
/// Node metadata, until `upgrade_softmaxes`: the node works on all the axes from its `axis` on.
inline constexpr const char* kFlattensKey = "bitwright.flattens";

/// An attribute of Attention, from upgrading to expanding: its mask is broadcast, and never padded.
inline constexpr const char* kBroadcastsMaskKey = "bitwright.broadcasts_mask";

/// Checks that each value is defined once in its graph and that each one read is defined, and sorts the
/// nodes. Every definition in the tree gets the name that `rename` gives it, outer graphs first.
void resolve_names(Graph& graph, FunctionRef<std::string(const std::string&)> rename);
/// `resolve_names`, changing only the names that an earlier definition has taken.
void make_names_unique(Graph& graph);

using Renames = std::unordered_map<std::string, std::string>;
/// Has the nodes and outputs of a tree of graphs read other values.
void rename_reads(Graph& graph, const Renames& renames);

/// Replaces calls of model-local functions with their bodies, and drops the functions that are then unused.
void inline_functions(Model& model);

/// Gives standard operators of `opset` their form from opset 21, but for the three below.
void upgrade_operators(Graph& graph, Index opset);
/// Softmax, LogSoftmax and Hardmax. They come last, when the most is known about ranks.
void upgrade_softmaxes(Graph& graph);

/// Has every operator compute in float32 where the model had it compute in float16 or bfloat16.
void widen_half_precision(Graph& graph);

/// Spells out the operators of `rewritten_ops()`.
void expand_operators(Graph& graph);

}  // namespace bitwright::importing

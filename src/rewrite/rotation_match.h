// Finding rotary position embeddings (RoPE), in the many ways that models and exporters spell them.
#pragma once

#include "kernels/vector/rotate.h"
#include "rewrite/channels.h"

namespace bitwright {

/// y = x * cos + turned(x) * sin on the first `width` channels of each head; the others are copied.
struct RotationMatch {
  std::string x;  ///< [..., size]
  Index rank = 0;
  Index size = 0;
  Index width = 0;
  Pairing pairing = Pairing::halves;
  bool x_is_paired = false;  ///< the graph has it only as [..., size / 2, 2]

  std::string cos;  ///< broadcast against the channels that turn
  std::string sin;
  bool tables_by_pair = false;  ///< they have one entry for each pair, and not for each channel

  const Node* last = nullptr;
  bool result_is_paired = false;  ///< `last` gives y as [..., size / 2, 2]
  Shape result_order;             ///< if not empty, `last` gives y transposed in this order
};

/// In the graph's order. Their nodes may have other readers.
std::vector<RotationMatch> find_rotations(Editor& editor, const KnownTypes& types);

/// Adds what a replacement for a match needs.
class RotationEditor {
 public:
  RotationEditor(Editor& editor, const KnownTypes& types) : editor_(editor), channels_(editor, types) {}

  /// x as [..., size].
  std::string input(const RotationMatch& found);
  /// The match's `cos` or `sin` as [..., width], for channels that lie as `pairing` says. Rotations that
  /// share a table share this too.
  std::string table(const RotationMatch& found, const std::string& name, Pairing pairing);
  /// Replaces the match with `result`, a node that has no outputs yet and gives y as [..., size].
  void replace(const RotationMatch& found, Node result);

 private:
  Editor& editor_;
  Channels channels_;
  std::map<std::pair<std::string, Shape>, std::string> tables_;  // by source, and the entries taken from it
};

/// For each of `width` channels that lie as neighbours, its place among channels that lie as halves.
Shape places_in_halves(Index width);

}  // namespace bitwright

// What a plan's [prepare] table does to the float graph before any rule is matched. None of it changes the
// mathematics; docs/transformers.md describes each key.
#pragma once

#include "formats/options.h"
#include "graph/graph.h"

namespace bitwright {

struct Preparation {
  enum class Rope : std::uint8_t { keep, pairs, matrix };

  Rope rope = Rope::keep;
  bool interleave_gate = false;
  Index pad_sequences = 1;  ///< to a multiple of this
};

/// Throws for an unknown key or a bad value.
Preparation make_preparation(const Options& options);

/// Takes a simplified graph, and leaves one. Returns a warning for each kind of thing that had to stay.
std::vector<std::string> apply_preparation(Graph& graph, const Preparation& preparation);

}  // namespace bitwright

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace bitwright {

/// One layer's settings, in ttnn's own terms. Types are spelled as in ttnn: "bfloat16", "bfloat8_b" and so
/// on.
struct TtnnSettings {
  std::string role;                         ///< empty if it has none
  std::optional<std::string> weight_dtype;  ///< absent for attention
  std::optional<std::string> bias_dtype;
  std::string activation_dtype;
  std::string output_dtype;
  std::string math_fidelity;  ///< "LoFi", "HiFi2", "HiFi3" or "HiFi4"
  bool fp32_dest_acc_en = false;
  bool packer_l1_acc = false;
  std::optional<std::int64_t> k_block_tiles;  ///< ttnn's `K_block_size` or `in0_block_w`; absent for all of K
  std::optional<std::int64_t> k_chunk_size;   ///< attention's; absent for all the keys
  std::string emulation;                      ///< how bitwright computes it: "exact" or "approximate"
};

/// What a layer, or a whole model, is estimated to cost on a card. Nothing here was measured.
struct TenstorrentEstimate {
  std::string name;  ///< the layer's, or the device's
  std::int64_t cycles = 0;
  std::int64_t bytes_moved = 0;  ///< operands and result, once each
  std::int64_t weight_bytes = 0;
  std::int64_t allocated_bytes = 0;  ///< all the model's weights, and a layer's operands and result
  std::int64_t free_bytes = 0;       ///< negative if the model does not fit
};

/// What a plan that uses Tenstorrent's matrix engine means for a card.
struct TenstorrentReport {
  std::vector<std::string> notes;                ///< what is exact, approximate and estimated, and on what
  std::map<std::string, TtnnSettings> settings;  ///< by PyTorch module name
  TenstorrentEstimate estimate;                  ///< the layers' sums, and their peak of memory
  std::vector<TenstorrentEstimate> layer_estimates;  ///< in the model's order
};

}  // namespace bitwright

// What a plan means for a Tenstorrent card, as `inspect` and `quantize` show it.
#pragma once

#include "bitwright/tenstorrent.h"

namespace bitwright::cli {

void print_card_layers(const TenstorrentReport& report);
/// The whole model's estimate, and the notes.
void print_card_summary(const TenstorrentReport& report);

}  // namespace bitwright::cli

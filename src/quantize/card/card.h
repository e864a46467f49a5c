// The figures of a Tenstorrent device, from a data file (docs/tenstorrent.md).
#pragma once

#include "formats/arithmetic.h"

namespace bitwright {

struct Card {
  std::string name;
  Arithmetic::Device architecture = Arithmetic::Device::blackhole;
  Index cores = 1;
  double clock = 1;        ///< cycles a second
  double utilization = 1;  ///< the share of the cores' peak that a large product reaches
  Index memory = 0;        ///< bytes
  double bandwidth = 1;    ///< of the memory, in bytes a second
};

/// Whether a target is a card, by name or by file. Throws if it is no target's name and no file's.
bool names_card(const std::string& target);

/// A file of devices/, by its name, or else the user's own file.
Card load_card(const std::string& name_or_path);

}  // namespace bitwright

// The HTML report. Its figures go in as JSON, which the script in page/ draws.
#pragma once

#include "report/distributions.h"

namespace bitwright {

struct PageContents {
  bool is_comparison = false;  ///< of two given models; `report` then has only what a Comparison has
  Report report;
  int threads = 0;
  std::vector<LayerPlan> layers;
  Index studied_samples = 0;
  ModelFigures reference;  ///< these all follow `layers`
  ModelFigures measured;
  std::vector<ModelFigures> fixed_plans;  ///< for a job that searched nothing
  std::vector<LayerDistributions> distributions;
  std::vector<std::string> notes;  ///< on what could not be measured
};

/// One self-contained file. Any text may be in `contents`; bytes that are not UTF-8 become U+FFFD.
std::string render_page(const PageContents& contents);

}  // namespace bitwright

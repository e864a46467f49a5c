#include "quantize/search/divided_samples.h"

#include "quantize/calibrate/calibrate.h"
#include "quantize/stream/accuracy.h"

namespace bitwright {

DividedSamples::DividedSamples(const Data& calib, const std::optional<Data>& eval,
                               const std::vector<ValueInfo>& inputs, const Split& split,
                               const Progress& progress) {
  Index read = 0;
  const auto keep = [&](const Batch& batch, std::optional<Split::Use> use) {
    check_sample(batch);
    if (use) {
      spools_.at(static_cast<std::size_t>(*use)).add(batch);
      sample_counts_.at(static_cast<std::size_t>(*use)) += bitwright::sample_count(inputs, batch);
    }
    ++read;
    if (progress) progress("reading samples", read, 0);
  };
  calib.for_each(inputs, [&](const Batch& batch) {
    const Split::Use use = split.use_of(read);
    keep(batch, eval && use == Split::Use::verdict ? std::nullopt : std::optional(use));
  });
  if (eval) eval->for_each(inputs, [&](const Batch& batch) { keep(batch, Split::Use::verdict); });
}

Samples DividedSamples::stream(Split::Use use) const {
  return [&spool = batches(use)](Stacks /*stacks*/, FunctionRef<void(const Batch&)> visit) {
    for (Index i = 0; i < spool.size(); ++i) visit(spool.read(i));
  };
}

}  // namespace bitwright

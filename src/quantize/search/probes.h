// Running the float model with one layer quantized, from the activations that are kept just before it.
#pragma once

#include "quantize/search/job.h"
#include "quantize/search/segments.h"

namespace bitwright {

/// What one quantized layer does.
struct Effect {
  double local = 0;           ///< noise over signal, at its own result
  double at_outputs = 0;      ///< the same, at the worst of the watched outputs
  std::vector<double> noise;  ///< by criterion; empty if only `local` was measured
};

class Prober {
 public:
  /// Estimates in multiply-adds, for one typical batch.
  struct Work {
    double rows = 0;  ///< the layer's tokens or output pixels
    double layer = 0;
    double downstream = 0;
    double building = 0;
  };

  explicit Prober(const SearchJob& job);

  const Work& work(std::size_t site) const { return works_[site]; }
  double forward_work() const { return forward_work_; }

  /// How many of the selection samples a layer's own error is measured on, and its effect on the outputs.
  /// Every layer sees the same ones, so that a hard sample does not make one look worse than another.
  void use_samples(Index local, Index at_outputs);

  /// Visiting sites in rising order costs one run of the float model in all.
  Effect measure_locally(std::size_t site, const Annotation& annotation);
  Effect measure(std::size_t site, const Annotation& annotation);

  /// Frees the float engines and the kept activations. They come back if they are needed.
  void release();

 private:
  void estimate_work();
  void move_to(Segments::Span span);
  Spool advanced(const Spool& states, Segments::Span span);
  std::unique_ptr<const Engine> engine_for(std::size_t site, const Annotation& annotation);
  double local_noise(const Engine& engine, Segments::Span span) const;

  const SearchJob& job_;
  Segments segments_;
  std::vector<Work> works_;
  double forward_work_ = 0;
  Index local_samples_ = 1;
  Index samples_ = 1;
  std::optional<Segments::Span> span_;
  Spool before_;  // each sample's float state at the beginning of `span_`
  Spool after_;   // and at its end
};

}  // namespace bitwright

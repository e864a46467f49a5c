#include "quantize/search/probes.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace bitwright {
namespace {

// Rough prices, in the multiply-adds that a GEMM does in the same time.
constexpr double kWorkPerSegment = 1e5;
constexpr double kWorkPerElement = 30;
constexpr double kWorkPerWeightRead = 10;
constexpr double kWorkPerEngine = 3e7;
constexpr double kWorkPerJudgedElement = 300;
constexpr Index kUsualSumLength = 256;

// Each site's layer, with the nodes of all its candidates.
std::vector<Layer> widest_layers(const Menu& menu) {
  std::vector<Layer> layers;
  for (const Site& site : menu.sites) {
    Layer& layer = layers.emplace_back();
    for (const Candidate& candidate : site.candidates)
      std::ranges::copy(candidate.annotation.layer.nodes, std::back_inserter(layer.nodes));
  }
  return layers;
}

Prober::Work layer_work(const Layer& layer, double results) {
  const auto weights = static_cast<double>(layer.weight_count());
  Prober::Work work{.building = kWorkPerEngine + kWorkPerWeight * weights};
  if (layer.weights.empty()) {
    work.layer = results * static_cast<double>(layer.sum_length.value_or(kUsualSumLength));
  } else if (layer.kernel != Layer::Kernel::lookup) {
    work.rows = results / static_cast<double>(layer.weights[0].layout.rows());
    work.layer = weights * (work.rows + kWorkPerWeightRead);
  }
  return work;
}

}  // namespace

Prober::Prober(const SearchJob& job)
    : job_(job), segments_(job.source.graph, widest_layers(job.menu), job.watched_outputs(), job.pool) {
  estimate_work();
}

void Prober::estimate_work() {
  const Batch sample = job_.samples.typical();
  TensorMap state = segments_.start(sample.arrays);
  std::vector<double> results;  // by segment: how many elements it makes
  std::vector<double> works;
  for (std::size_t segment = 0; segment < segments_.size(); ++segment) {
    job_.rounds.tick();
    const TensorMap before = state;
    with_context(sample.origin, [&] { segments_.run({segment, segment + 1}, state); });
    results.push_back(0);
    for (const auto& [name, value] : state)
      results.back() += before.contains(name) ? 0 : static_cast<double>(value.size());
    works.push_back(kWorkPerSegment + kWorkPerElement * results.back());
  }
  works.push_back(0);
  for (const auto& [name, output] : state)
    works.back() += kWorkPerJudgedElement * static_cast<double>(output.size());

  for (std::size_t site = 0; site < job_.menu.sites.size(); ++site) {
    const std::size_t last = segments_.span_of(site).end - 1;
    works[last] += works_.emplace_back(layer_work(job_.menu.sites[site].layer(), results[last])).layer;
  }
  const auto sum = [&](std::size_t begin, std::size_t end) {
    const auto part = std::span(works).subspan(begin, end - begin);
    return std::accumulate(part.begin(), part.end(), 0.0);
  };
  for (std::size_t site = 0; site < works_.size(); ++site) {
    const Segments::Span span = segments_.span_of(site);
    works_[site].layer = sum(span.begin, span.end);
    works_[site].downstream = sum(span.end, works.size());
  }
  forward_work_ = sum(0, works.size());
}

void Prober::use_samples(Index local, Index at_outputs) {
  local_samples_ = local;
  samples_ = at_outputs;
  span_.reset();
}

void Prober::release() {
  segments_.release();
  span_.reset();
  before_ = {};
  after_ = {};
}

Spool Prober::advanced(const Spool& states, Segments::Span span) {
  Spool later;
  for (Index i = 0; i < states.size(); ++i) {
    job_.rounds.tick();
    Batch state = states.read(i);
    with_context(state.origin, [&] { segments_.run(span, state.arrays); });
    later.add(state);
  }
  return later;
}

void Prober::move_to(Segments::Span span) {
  if (span_ && span_->begin == span.begin && span_->end == span.end) return;
  std::size_t reached = span_ ? span_->end : 0;
  if (!span_ || reached > span.begin) {
    reached = 0;
    after_ = {};
    for (Index i = 0; i < samples_; ++i) {
      Batch sample = job_.samples.batch(i);
      sample.arrays = segments_.start(sample.arrays);
      after_.add(sample);
    }
  }
  before_ = reached == span.begin ? std::move(after_) : advanced(after_, {reached, span.begin});
  after_ = advanced(before_, span);
  span_ = span;
}

std::unique_ptr<const Engine> Prober::engine_for(std::size_t site, const Annotation& annotation) {
  const Segments::Span span = segments_.span_of(site);
  move_to(span);
  return with_context(text("layer \"{}\"", annotation.layer.name), [&] {
    return job_.quantized_engine(segments_.cut(span, before_.read(0).arrays), {.layers = {annotation}});
  });
}

double Prober::local_noise(const Engine& engine, Segments::Span span) const {
  Criterion at_results;
  for (const ValueInfo& output : engine.outputs()) at_results.watched.push_back(output.name);
  Tally tally;
  for (Index i = 0; i < local_samples_; ++i) {
    job_.rounds.tick();
    TensorMap state = before_.read(i).arrays;
    segments_.run_instead(engine, span, state);
    tally.add(at_results.measure_noise(after_.read(i).arrays, state));
  }
  return noise_to_signal(tally);
}

Effect Prober::measure_locally(std::size_t site, const Annotation& annotation) {
  return {local_noise(*engine_for(site, annotation), segments_.span_of(site))};
}

Effect Prober::measure(std::size_t site, const Annotation& annotation) {
  const std::unique_ptr<const Engine> engine = engine_for(site, annotation);
  const Segments::Span span = segments_.span_of(site);
  const std::vector<Criterion>& criteria = job_.criteria;
  std::vector<Tally> tallies(criteria.size());
  for (Index i = 0; i < samples_; ++i) {
    job_.rounds.tick();
    TensorMap state = before_.read(i).arrays;
    segments_.run_instead(*engine, span, state);
    segments_.run({span.end, segments_.size()}, state);
    const TensorMap reference = job_.samples.reference(i);
    for (std::size_t k = 0; k < criteria.size(); ++k)
      tallies[k].add(criteria[k].measure_noise(reference, state));
  }
  Effect effect{local_noise(*engine, span)};
  for (std::size_t k = 0; k < criteria.size(); ++k) {
    effect.at_outputs = std::max(effect.at_outputs, noise_to_signal(tallies[k]));
    effect.noise.push_back(criteria[k].noise(tallies[k]));
  }
  return effect;
}

}  // namespace bitwright

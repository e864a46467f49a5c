#include "quantize/search/whole_runs.h"

#include <algorithm>

#include "quantize/stream/accuracy.h"

namespace bitwright {
namespace {

struct AnnotatedPlan {
  Graph graph;
  Annotations annotations;
};

AnnotatedPlan annotated_plan(const Graph& source, const std::string& toml) {
  const Plan plan = parse_plan("searched", toml);
  AnnotatedPlan result{source};
  apply_preparation(result.graph, plan.preparation);
  result.annotations = annotate(result.graph, plan, true);
  return result;
}

// For each batch, its number of samples and a Tally for each criterion.
Bytes tally_batches(const SearchJob& job, const Engine& engine, Index begin, Index end) {
  ByteWriter writer;
  TensorMap found;
  for (Index i = begin; i < end; ++i) {
    job.rounds.tick();
    const Batch batch = job.samples.batch(i);
    with_context(batch.origin + ": a quantized model fails", [&] { engine.run(batch.arrays, found); });
    const TensorMap reference = job.samples.reference(i);
    writer.put(sample_count(engine.inputs(), batch));
    for (const Criterion& criterion : job.criteria) writer.put(criterion.measure(reference, found));
  }
  return writer.take();
}

}  // namespace

double building_work(const SearchJob& job) {
  constexpr double kWorkPerNode = 3e6;
  double work = kWorkPerNode * static_cast<double>(job.source.graph.nodes.size());
  for (const Site& site : job.menu.sites)
    work += kWorkPerWeight * static_cast<double>(site.layer().weight_count());
  return work;
}

std::vector<WholeRun> run_whole_plans(const SearchJob& job, std::string_view stage,
                                      const std::vector<std::string>& plans, Index batches,
                                      double batch_work) {
  if (plans.empty()) return {};
  std::vector<AnnotatedPlan> annotated;
  std::vector<Annotation> layers;
  std::vector<WholeRun> runs;
  for (const std::string& plan : plans) {
    const std::vector<Annotation>& own =
        annotated.emplace_back(annotated_plan(job.source.graph, plan)).annotations.layers;
    std::ranges::copy(own, std::back_inserter(layers));
    runs.push_back({.evidence = std::vector<Evidence>(job.criteria.size()),
                    .is_float = std::ranges::all_of(own, &Annotation::is_float)});
  }
  job.tuner.gather(layers);
  job.samples.prepare(batches, job.rounds);

  // A plan's batches are divided into pieces only as far as that is worth another rank's building its engine.
  const double building = building_work(job);
  const double running = batch_work * static_cast<double>(batches);
  const Index pieces = std::clamp<Index>(static_cast<Index>(running / building / 4), 1, batches);
  const std::vector<double> works(plans.size() * pieces, (building + running) / static_cast<double>(pieces));
  std::unique_ptr<const Engine> engine;
  Index built = -1;
  const std::vector<Bytes> results = job.rounds.run(stage, works, [&](Index trial) {
    const Index plan = trial / pieces;
    const Index piece = trial % pieces;
    if (std::exchange(built, plan) != plan) {
      engine.reset();
      engine = job.quantized_engine(annotated[plan].graph, annotated[plan].annotations);
    }
    return tally_batches(job, *engine, batches * piece / pieces, batches * (piece + 1) / pieces);
  });

  for (std::size_t trial = 0; trial < results.size(); ++trial) {
    WholeRun& run = runs[trial / pieces];
    for (ByteReader reader(results[trial]); !reader.is_done();) {
      run.samples += reader.get<Index>();
      for (Evidence& evidence : run.evidence) evidence.add(reader.get<Tally>());
    }
  }
  return runs;
}

std::vector<double> time_whole_plans(const SearchJob& job, const std::vector<std::string>& plans) {
  const Bytes seconds = job.rounds.trials().once("timing the best plans", [&] {
    std::vector<std::unique_ptr<const Engine>> owned;
    std::vector<const Engine*> engines;
    for (const std::string& plan : plans) {
      AnnotatedPlan annotated = annotated_plan(job.source.graph, plan);
      owned.push_back(job.quantized_engine(std::move(annotated.graph), std::move(annotated.annotations)));
      engines.push_back(owned.back().get());
    }
    return to_bytes(time_in_turns(engines, job.samples.typical().arrays));
  });
  return ByteReader(seconds).get<std::vector<double>>();
}

}  // namespace bitwright

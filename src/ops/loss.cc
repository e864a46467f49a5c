// Classification losses, which some exported models keep as an output.
#include <cmath>

#include "ops/operands.h"
#include "ops/registry.h"

namespace bitwright {
namespace {

enum class Reduction : std::uint8_t { mean, sum, none };

/// NegativeLogLikelihoodLoss or, `from_scores`, SoftmaxCrossEntropyLoss, which takes a log-softmax first.
class Loss final : public Op {
 public:
  Loss(Attributes& attributes, bool from_scores)
      : from_scores_(from_scores),
        reduction_(enum_attribute<Reduction>(attributes, "reduction", {"mean", "sum", "none"})),
        ignored_(attributes.find<Index>("ignore_index")) {}

  template <class T>
  static void log_softmax(ThreadPool& pool, const AxisSplit& classes, const T* x, T* y) {
    for_each_item(pool, classes.lanes(), grain_for(8 * classes.size), [&](Index lane, int /*thread*/) {
      const Index begin = classes.lane_start(lane);
      const Index end = begin + classes.size * classes.inner;
      Index top = begin;
      for (Index i = begin; i < end; i += classes.inner) top = x[i] > x[top] ? i : top;
      double others = 0;  // summed without the top class's 1, which would swamp a small loss
      for (Index i = begin; i < end; i += classes.inner) others += i == top ? 0 : std::exp(x[i] - x[top]);
      const double log_total = std::log1p(others);
      for (Index i = begin; i < end; i += classes.inner) y[i] = static_cast<T>(x[i] - x[top] - log_total);
    });
  }

  template <class T>
  void score(const Call& call, const AxisSplit& classes, const T* log_probabilities) const {
    const IndexReader labels(call, kLabels);
    double total = 0;
    double total_weight = 0;
    for (Index lane = 0; lane < classes.lanes(); ++lane) {
      const Index label = labels[lane];
      T loss = 0;
      if (label != ignored_) {
        if (label < 0 || label >= classes.size) fail_on_index(label, classes.size);
        const T weight = call.in(kWeights) != nullptr ? call.in<T>(kWeights)[label] : 1;
        loss = -weight * log_probabilities[classes.lane_start(lane) + label * classes.inner];
        total_weight += weight;
      }
      total += loss;
      if (reduction_ == Reduction::none) call.out<T>()[lane] = loss;
    }
    if (reduction_ != Reduction::none) {
      *call.out<T>() = static_cast<T>(reduction_ == Reduction::mean ? total / total_weight : total);
    }
  }

  Prepared prepare(Inputs& in) const override {
    require_least_rank(in, 0, 2);
    const AxisSplit classes(in.shape(0), 1);
    Shape samples = in.shape(0);
    samples.erase(samples.begin() + 1);
    IndexReader::require(in, kLabels);
    require_shape(in, kLabels, samples);
    in.require_dtype(kWeights, in.dtype(0));
    require_shape(in, kWeights, {classes.size});
    std::vector<TensorType> outputs = {{in.dtype(0), reduction_ == Reduction::none ? samples : Shape()}};
    if (from_scores_) outputs.push_back(in.type(0));
    return dispatch(FloatTypes{}, in.dtype(0), [&]<class T>(T) -> Prepared {
      return {outputs, [this, classes](const Call& call) {
                if (from_scores_) log_softmax(call.pool, classes, call.in<T>(0), call.out<T>(1));
                score(call, classes, from_scores_ ? call.out<T>(1) : call.in<T>(0));
              }};
    });
  }

 private:
  static constexpr std::size_t kLabels = 1;
  static constexpr std::size_t kWeights = 2;

  bool from_scores_;
  Reduction reduction_;
  std::optional<Index> ignored_;
};

}  // namespace

std::vector<OpDef> loss_ops() {
  return {
      {"NegativeLogLikelihoodLoss", make<Loss, false>, 2, 3},
      {"SoftmaxCrossEntropyLoss", make<Loss, true>, 2, 3},
  };
}

}  // namespace bitwright

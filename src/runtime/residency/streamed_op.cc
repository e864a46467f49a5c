#include "runtime/residency/streamed_op.h"

#include <algorithm>

#include "base/memory.h"
#include "graph/editor.h"
#include "runtime/execute/program.h"

namespace bitwright {
namespace {

// Rewrites a tree of graphs for `stream_weights`.
class WeightStreamer {
 public:
  WeightStreamer(const Graph& root, Residency& residency) : residency_(residency), names_(root) {
    for_each_graph(root, [&](const Graph& graph) {
      for (const Node& node : graph.nodes) {
        for (const std::string& input : node.inputs) {
          if (const Constant* const constant = large_constant(graph, input)) ++readers_[constant->identity()];
        }
      }
    });
  }

  void stream(Graph& graph) {
    const int number = graphs_++;
    for (Node& node : std::exchange(graph.nodes, {})) {
      if (has_subgraph(node)) {
        for (std::string& input : node.inputs) copy_if_large(graph, number, input);
        edit_subgraphs(node, [&](Graph& subgraph) { stream(subgraph); });
        graph.nodes.push_back(std::move(node));
      } else {
        add(graph, number, std::move(node));
      }
    }
    for (ValueInfo& output : graph.outputs) copy_if_large(graph, number, output.name);
    std::set<std::string> read;
    for (const Node& node : graph.nodes) {
      for (const std::string& value : values_read(node)) read.insert(value);
    }
    for (const ValueInfo& output : graph.outputs) read.insert(output.name);
    std::erase_if(graph.constants, [&](const auto& named) { return !read.contains(named.first); });
  }

 private:
  static const Constant* large_constant(const Graph& graph, const std::string& name) {
    const auto found = graph.constants.find(name);
    const bool is_large =
        found != graph.constants.end() && constant_bytes(found->second) >= kLeastEvictedBytes;
    return is_large ? &found->second : nullptr;
  }

  void add(Graph& graph, int number, Node node) {
    std::vector<BoundConstant> bound;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      if (const Constant* const constant = large_constant(graph, node.inputs[i]))
        bound.push_back({i, *constant, std::max<std::size_t>(readers_[constant->identity()], 1)});
    }
    if (!bound.empty() || packs_weights(node)) {
      StepWeights& step =
          with_context(describe(node), [&]() -> StepWeights& { return residency_.add(node, bound, number); });
      for (const BoundConstant& each : bound) node.inputs[each.input].clear();
      if (!bound.empty()) node.attributes[kHasHiddenInputs] = Index{1};
      give_op(node,
              [&residency = residency_, &step] { return std::make_unique<StreamedOp>(residency, step); });
    }
    graph.nodes.push_back(std::move(node));
  }

  // Control flow and a graph's outputs hold on to their values, so they get a copy among the activations.
  void copy_if_large(Graph& graph, int number, std::string& value) {
    if (large_constant(graph, value) == nullptr) return;
    const std::string copy = names_.fresh(value + "_loaded");
    add(graph, number, {"Identity", {value}, {copy}});
    graph.nodes.back().domain = kRuntimeDomain;  // or it would count as settled, and the copy would stay
    value = copy;
  }

  Residency& residency_;
  NameSource names_;
  std::unordered_map<const void*, std::size_t> readers_;
  int graphs_ = 0;
};

// An operator that one thread makes for `Program` to take, or the error that making it gave.
struct PreloadedOp {
  Node node;
  std::unique_ptr<Op> op;
  std::exception_ptr failure;
};

void list_packing_steps(Graph& graph, std::vector<std::shared_ptr<PreloadedOp>>& ops) {
  for (Node& node : graph.nodes) {
    edit_subgraphs(node, [&](Graph& subgraph) { list_packing_steps(subgraph, ops); });
    if (!packs_weights(node)) continue;
    give_op(node, [made = ops.emplace_back(std::make_shared<PreloadedOp>(PreloadedOp{node}))] {
      if (made->failure) std::rethrow_exception(made->failure);
      return std::move(made->op);
    });
  }
}

}  // namespace

// What one preparation of the step keeps. The bands of a RowChain run it on several threads at once.
struct StreamedOp::Use {
  std::mutex mutex;
  std::weak_ptr<LoadedStep::Binding> binding;
  std::size_t scratch_bytes = 0;  // that the execution provides
  Buffer more_scratch;
};

Prepared StreamedOp::prepare(Inputs& in) const {
  const auto use = std::make_shared<Use>();
  if (step_.by_rows) return prepare_table(in, use);

  const std::shared_ptr<LoadedStep> loaded = residency_.acquire(step_, in.context().pool);
  const std::shared_ptr<LoadedStep::Binding> binding = loaded->bind(use, in.tensors(), in.context());
  use->binding = binding;
  for (const std::size_t input : binding->values_used) {
    if (in.has(input)) in.value(input);
  }
  Prepared prepared = binding->prepared;
  if (prepared.lent) in.state() = std::pair(use, loaded);  // the results lie in their memory
  use->scratch_bytes = prepared.scratch_bytes;
  if (prepared.lent || (prepared.is_view() && in.has(0))) return prepared;
  prepared.run = [this, use](const Call& call) { run(use, call, residency_.acquire(step_, call.pool)); };
  return prepared;
}

// A table is used if it is in memory, but is never loaded for a run.
Prepared StreamedOp::prepare_table(Inputs& in, const std::shared_ptr<Use>& use) const {
  Prepared prepared = step_.by_rows->prepare(in);
  prepared.run = [this, use, read_rows = std::move(prepared.run)](const Call& call) {
    const std::shared_ptr<LoadedStep> loaded = Residency::find(step_);
    loaded ? run(use, call, loaded) : read_rows(call);
  };
  return prepared;
}

void StreamedOp::run(const std::shared_ptr<Use>& use, const Call& call,
                     const std::shared_ptr<LoadedStep>& loaded) const {
  std::unique_lock lock(use->mutex);
  std::shared_ptr<LoadedStep::Binding> binding = use->binding.lock();
  if (!binding || binding->step != loaded.get())
    use->binding = binding = loaded->bind(use, call.inputs, {call.pool, call.watcher});
  lock.unlock();
  const Prepared& prepared = binding->prepared;
  Call bound = call;
  if (!step_.constants.empty()) bound.inputs = binding->inputs;
  if (prepared.scratch_bytes > use->scratch_bytes)
    bound.scratch = use->more_scratch.reserve(prepared.scratch_bytes);
  if (prepared.is_view()) {  // of a constant, which may be gone before the view is read
    std::copy_n(bound.in(0), bound.inputs[0]->byte_size(), bound.out());
  } else {
    prepared.run(bound);
  }
  residency_.passed(step_);
}

void stream_weights(Graph& graph, Residency& residency) { WeightStreamer(graph, residency).stream(graph); }

PreloadedWeights::PreloadedWeights(Graph& graph, ThreadPool& pool) {
  std::vector<std::shared_ptr<PreloadedOp>> ops;
  list_packing_steps(graph, ops);
  std::vector<Constant> large;
  for_each_graph(graph, [&](const Graph& each) {
    for (const auto& [name, constant] : each.constants) {
      if (constant_bytes(constant) >= kLeastEvictedBytes) large.push_back(constant);
    }
  });
  constants.resize(large.size());
  count = std::ssize(ops) + std::ssize(large);
  pool.run(count, [&](Index task, int) {
    if (task < std::ssize(large)) {
      constants[task] = large[task].load();
      return;
    }
    PreloadedOp& made = *ops[task - large.size()];
    try {
      made.op = make_step_op(made.node);
    } catch (const Error&) {
      made.failure = std::current_exception();
    }
  });
}

}  // namespace bitwright

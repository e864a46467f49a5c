#include "runtime/residency/residency.h"

#include <algorithm>
#include <condition_variable>

#include "base/at_scope_end.h"
#include "base/float_mode.h"
#include "base/fork.h"

namespace bitwright {
namespace {

// How often runs look at what the rest of the process has come to hold.
constexpr std::chrono::milliseconds kMeasuringInterval{20};
constexpr std::uint64_t kAllMemory = std::uint64_t{1} << 60;

std::uint64_t left_of(std::uint64_t whole, std::uint64_t taken) { return whole - std::min(whole, taken); }

// A watcher may run another engine, which must not wait for the run that called it.
int& turns_of_thread() {
  thread_local int turns = 0;
  return turns;
}

// A constant that several steps read is freed only with the last of them, so each counts its share.
StepFootprint measured_footprint(const StepWeights& step, MemoryMeter& meter) {
  StepFootprint footprint{meter.held(), meter.peak()};
  std::uint64_t whole = 0;
  std::uint64_t shares = 0;
  for (const BoundConstant& bound : step.constants) {
    whole += constant_bytes(bound.constant);
    shares += constant_bytes(bound.constant) / bound.readers;
  }
  footprint = {left_of(footprint.held, whole) + shares, std::max(footprint.peak, whole)};
  const bool packs_when_prepared = step.node.is("LSTM") || step.node.is("GRU") || step.node.is("RNN");
  // When a shape changes, the old packed copy lasts until the new one is made.
  if (packs_when_prepared) footprint.peak = std::max(footprint.peak, 3 * whole);
  return footprint;
}

}  // namespace

// The limit is the process's, so there is one of these.
class Residency::Registry final : public Evictor {
 public:
  Registry() {
    set_evictor(*this);
    lock_during_forks(mutex, [] { registry().forget_other_threads(); });
  }

  bool evict(std::uint64_t bytes) override {
    Garbage garbage;
    const std::scoped_lock lock(mutex);
    for (std::uint64_t freed = 0; freed < bytes;) {
      const std::uint64_t more = evict_one(garbage);
      if (more == 0) break;
      freed += more;
    }
    return !garbage.empty();
  }

  std::uint64_t evictable_bytes() override {
    const std::scoped_lock lock(mutex);
    std::uint64_t total = 0;
    for (const Residency* engine : engines) {
      for (const auto& step : engine->steps_) total += step->loaded ? step->footprint.held : 0;
    }
    return total;
  }

  std::uint64_t working_bytes() override {
    const std::scoped_lock lock(mutex);
    std::uint64_t most = 0;
    for (const Residency* engine : engines) most = std::max(most, engine->working_bytes());
    return most;
  }

  std::mutex mutex;
  /// The one that ran last comes first. Where engines take turns, it is the one that is needed latest.
  std::vector<Residency*> engines;

  struct Queue {
    std::condition_variable moved;
    std::uint64_t arrived = 0;
    std::uint64_t admitted = 0;
    int turns = 0;
    std::uint64_t promised = 0;              ///< to those turns
    std::atomic<std::uint64_t> loading = 0;  ///< the peaks of the steps that are being loaded
  };
  std::unique_ptr<Queue> queue = std::make_unique<Queue>();

 private:
  // Returns 0 if nothing is left. Activations cost less to make again than weights, but in an idle engine
  // they are needed sooner.
  std::uint64_t evict_one(Garbage& garbage) {
    for (const bool is_running : {false, true}) {
      for (const bool takes_weights : {!is_running, is_running}) {
        for (Residency* engine : engines) {
          if ((engine->turns_ > 0) != is_running) continue;
          const std::uint64_t freed =
              takes_weights ? engine->evict_step(garbage) : engine->evict_parked(garbage);
          if (freed > 0) return freed;
        }
      }
    }
    return 0;
  }

  // In the child of a fork. The old queue may have waiters that no longer exist, so it cannot be destroyed.
  void forget_other_threads() {
    if (turns_of_thread() > 0) return;
    std::ignore = queue.release();
    queue = std::make_unique<Queue>();
    for (Residency* engine : engines) engine->turns_ = 0;
  }
};

Residency::Registry& Residency::registry() {
  static Registry& only = *new Registry;  // sessions may outlive static objects
  return only;
}

Residency::Residency(std::shared_ptr<MemoryAccount> account) : account_(std::move(account)) {
  const std::scoped_lock lock(registry().mutex);
  registry().engines.push_back(this);
}

Residency::~Residency() {
  const std::scoped_lock lock(registry().mutex);
  std::erase(registry().engines, this);
}

StepWeights& Residency::add(Node node, std::vector<BoundConstant> constants, int graph) {
  auto step = std::make_unique<StepWeights>(std::move(node), std::move(constants), graph);
  const std::scoped_lock lock(registry().mutex);
  step->position = steps_.size();
  return *steps_.emplace_back(std::move(step));
}

Residency::Turn::Turn(Residency& residency, Company company)
    : residency_(residency), limit_(residency.account_->limit) {
  std::unique_lock lock(registry().mutex);
  Registry::Queue& queue = *registry().queue;
  if (turns_of_thread()++ == 0) {
    const std::uint64_t ticket = queue.arrived++;
    queue.moved.wait(lock, [&] {
      promised_ = company == Company::none ? kAllMemory : residency.working_bytes();
      const std::uint64_t wanted = residency.fixed_bytes_ + queue.promised + promised_ + kMemoryHeadroom;
      return ticket == queue.admitted && (queue.turns == 0 || wanted <= memory_limit());
    });
    ++queue.admitted;
    queue.moved.notify_all();
  }
  ++queue.turns;
  queue.promised += promised_;
  ++residency.turns_;
  std::vector<Residency*>& engines = registry().engines;
  const auto place = std::ranges::find(engines, &residency);
  std::rotate(engines.begin(), place, place + 1);
}

Residency::Turn::~Turn() {
  const std::scoped_lock lock(registry().mutex);
  Registry::Queue& queue = *registry().queue;
  --turns_of_thread();
  --queue.turns;
  queue.promised -= promised_;
  if (--residency_.turns_ == 0) {
    residency_.next_ = 0;
    residency_.last_graph_ = 0;
  }
  queue.moved.notify_all();
}

void Residency::follow_process() {
  std::unique_lock lock(registry().mutex);
  const auto now = std::chrono::steady_clock::now();
  if (registry().queue->turns > 1 || now < measured_at_ + kMeasuringInterval) return;
  measured_at_ = now;
  lock.unlock();
  fixed_bytes_ = fixed_memory();
  make_room(0);
}

void Residency::measure_steps() {
  if (is_measured_) return;
  std::map<std::string, StepFootprint> kinds;
  for (const auto& each : steps_) {
    StepWeights& step = *each;
    if (step.by_rows) {
      kinds[step.kind] = {step.stored_bytes,
                          3 * step.stored_bytes};  // only `fill` loads it, if there is room
    } else if (!kinds.contains(step.kind)) {
      next_ = step.position;
      make_room(std::max(4 * step.stored_bytes, largest_peak_.load()));
      MemoryMeter meter;
      const auto loaded = with_context(describe(step.node), [&] { return load(step); });
      const StepFootprint& found = kinds[step.kind] = measured_footprint(step, meter);
      if (found.peak > largest_peak_) largest_step_ = describe(step.node);
      largest_peak_ = std::max(largest_peak_.load(), found.peak);
    }
    const std::scoped_lock lock(registry().mutex);
    step.footprint = kinds[step.kind];
  }
  next_ = 0;
  is_measured_ = true;
}

void Residency::require_room(std::uint64_t activations, std::string_view which_inputs,
                             std::uint64_t opening_bytes) {
  MemoryAccount& account = *account_;
  std::uint64_t process = 0;
  std::uint64_t needed = 0;
  for (const bool exactly : {false, true}) {
    fixed_bytes_ = fixed_memory(exactly);
    process = std::min(fixed_bytes_.load(), account.process_bytes.load());
    needed = std::max(opening_bytes, process + largest_peak_ + activations) + kMemoryHeadroom;
    if (needed > account.limit) continue;
    account.process_bytes = process;
    return;
  }
  std::string reason = text("the process holds {}", memory_size_text(process));
  if (largest_peak_ > 0)
    reason += text(", loading {} takes {}", largest_step_, memory_size_text(largest_peak_));
  reason += text(", and activations take {} for {}", memory_size_text(activations), which_inputs);
  if (opening_bytes + kMemoryHeadroom == needed) reason = "reading the model and applying its plan take that";
  refuse_memory_limit(account.limit, needed, reason);
}

void Residency::expect_activations(std::uint64_t bytes) {
  activations_ = std::max(activations_.load(), bytes);
}

std::uint64_t Residency::room_for_activations() const {
  return left_of(account_->limit, fixed_bytes_ + largest_peak_ + kMemoryHeadroom);
}

bool Residency::has_ample_room() const {
  const std::scoped_lock lock(registry().mutex);
  std::uint64_t held = 0;
  for (const auto& step : steps_) {
    if (!step->loaded && !step->by_rows && step->graph == 0) return false;
    held += step->loaded ? step->footprint.held : 0;
  }
  return held + 2 * activations_ <= room_for_activations();
}

// Tables come last, since they lose least by staying on the disk.
void Residency::fill(ThreadPool& pool) {
  std::uint64_t room = left_of(room_for_activations(), activations_);
  std::vector<StepWeights*> chosen;
  for (const bool are_tables : {false, true}) {
    for (const auto& step : steps_) {
      if (static_cast<bool>(step->by_rows) != are_tables) continue;
      if (step->footprint.held > room || step->footprint.peak > room + largest_peak_) continue;
      room -= step->footprint.held;
      if (!find(*step)) chosen.push_back(step.get());
    }
  }
  for (std::span<StepWeights* const> rest = chosen; !rest.empty();) {
    std::uint64_t spare = room + largest_peak_;
    for (const StepWeights* step : rest) spare += step->footprint.held;
    std::size_t count = 0;
    while (count < rest.size() && (count == 0 || rest[count]->footprint.peak <= spare))
      spare = left_of(spare, rest[count++]->footprint.peak);
    load_together(rest.first(count), pool);
    rest = rest.subspan(count);
  }
}

std::shared_ptr<LoadedStep> Residency::acquire(StepWeights& step, ThreadPool& pool) {
  next_.store(step.position, std::memory_order_relaxed);
  std::unique_lock lock(registry().mutex);
  last_graph_ = step.graph;
  if (step.loaded) return step.loaded;

  // The steps after this one use room that no run was promised, so they are for a run that is alone.
  Registry::Queue& queue = *registry().queue;
  const std::uint64_t spare =
      queue.turns == 1 ? left_of(room_for_activations() + largest_peak_, activations_) : 0;
  const std::vector<StepWeights*> steps = missing_from(step, pool.threads(), spare);
  const std::uint64_t borrowed = steps.size() > 1 ? kAllMemory : 0;
  queue.promised += borrowed;
  lock.unlock();
  const AtScopeEnd repayment([&] {
    const std::scoped_lock relock(registry().mutex);
    queue.promised -= borrowed;
    queue.moved.notify_all();
  });
  read_ahead(*steps.back());
  return load_together(steps, pool);
}

std::shared_ptr<LoadedStep> Residency::find(const StepWeights& step) {
  const std::scoped_lock lock(registry().mutex);
  return step.loaded;
}

std::int64_t Residency::loaded_steps() const {
  const std::scoped_lock lock(registry().mutex);
  return std::ranges::count_if(steps_, [](const auto& step) { return step->loaded != nullptr; });
}

void Residency::park(std::shared_ptr<void> execution) {
  const std::scoped_lock lock(registry().mutex);
  parked_.push_back(std::move(execution));
}

std::shared_ptr<void> Residency::unpark() {
  const std::scoped_lock lock(registry().mutex);
  if (parked_.empty()) return nullptr;
  std::shared_ptr<void> execution = std::move(parked_.back());
  parked_.pop_back();
  return execution;
}

std::shared_ptr<LoadedStep> Residency::load(StepWeights& step) {
  const std::scoped_lock only_loader(step.loading);
  if (std::shared_ptr<LoadedStep> loaded = find(step)) return loaded;
  const FloatScope as_on_loading(Denormals::kept);
  ReadLog reads;
  std::shared_ptr<LoadedStep> loaded;
  reads.record([&] { loaded = std::make_shared<LoadedStep>(step.node, step.constants); });
  const std::scoped_lock lock(registry().mutex);
  if (step.reads) {
    ++account_->reloads;
  } else {
    step.reads = std::move(reads);
  }
  return step.loaded = loaded;
}

// Returns the first.
std::shared_ptr<LoadedStep> Residency::load_together(std::span<StepWeights* const> steps, ThreadPool& pool) {
  std::uint64_t peak = 0;
  for (const StepWeights* step : steps) peak += step->footprint.peak;
  std::atomic<std::uint64_t>& loading = registry().queue->loading;
  const AtScopeEnd repayment([&] { loading -= peak; });
  make_room(loading += peak);
  const std::uint64_t limit = memory_limit();
  std::shared_ptr<LoadedStep> first;
  pool.run(std::ssize(steps), [&](Index i, int) {
    const ThreadMemoryLimit on_this_thread(limit);
    std::shared_ptr<LoadedStep> loaded = load(*steps[i]);
    if (i == 0) first = std::move(loaded);
  });
  return first;
}

// A subgraph may never run, so the list ends with the graph.
std::vector<StepWeights*> Residency::missing_from(StepWeights& first, std::size_t most, std::uint64_t room) {
  std::vector<StepWeights*> missing = {&first};
  room = left_of(room, first.footprint.peak);
  for (std::size_t i = first.position + 1; i < steps_.size() && missing.size() < most; ++i) {
    StepWeights& step = *steps_[i];
    if (step.loaded || step.by_rows) continue;
    if (step.graph != first.graph || step.footprint.peak > room) break;
    room -= step.footprint.peak;
    missing.push_back(&step);
  }
  return missing;
}

// Has the disk fetch the next missing step while those up to `last` are loaded and run.
void Residency::read_ahead(const StepWeights& last) {
  std::unique_lock lock(registry().mutex);
  const auto is_missing = [](const auto& step) { return !step->loaded && !step->by_rows; };
  const auto next =
      std::ranges::find_if(steps_.begin() + static_cast<Index>(last.position) + 1, steps_.end(), is_missing);
  if (next == steps_.end()) return;
  const std::optional<ReadLog>& reads = (*next)->reads;  // which is set only once
  if (!reads) return;
  lock.unlock();
  reads->read_ahead();
}

// A subgraph may be the body of a loop, so while it runs its steps count as nearer than all others.
StepWeights* Residency::needed_latest() {
  const std::size_t next = next_ % std::max<std::size_t>(steps_.size(), 1);
  const auto rank = [&](const StepWeights& step) {
    return std::tuple(step.by_rows != nullptr, last_graph_ != 0 && step.graph != last_graph_,
                      (step.position + steps_.size() - next) % steps_.size());
  };
  StepWeights* latest = nullptr;
  for (const auto& step : steps_) {
    const bool is_unused = step->loaded.use_count() == 1;
    if (is_unused && (latest == nullptr || rank(*step) > rank(*latest))) latest = step.get();
  }
  return latest;
}

// These two return at least 1 if they found something.
std::uint64_t Residency::evict_step(Garbage& garbage) {
  StepWeights* const step = needed_latest();
  if (step == nullptr) return 0;
  garbage.push_back(std::move(step->loaded));
  ++account_->evictions;
  return std::max<std::uint64_t>({step->footprint.held, step->stored_bytes / 8, 1});
}

std::uint64_t Residency::evict_parked(Garbage& garbage) {
  if (parked_.empty()) return 0;
  garbage.push_back(std::move(parked_.back()));
  parked_.pop_back();
  return kAllMemory;  // its size is not known, so the caller must measure again
}

}  // namespace bitwright

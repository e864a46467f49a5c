// The progress line, and stopping cleanly at a signal.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "bitwright/quantize.h"

namespace bitwright::cli {

/// Thrown after a signal, so that destructors remove what was half written.
struct Interrupted {};

/// From now on SIGINT, SIGTERM and SIGHUP only make the next ProgressLine::update throw. Called by commands
/// before they start to write; a second signal ends the process at once.
void defer_signals();

/// If a signal was deferred, ends the process by it, as the shell expects.
void raise_deferred_signal();

/// One line on standard error, drawn only if that is a terminal, and erased at the end. A search shows its
/// time left there, and elsewhere writes a plain line now and then, for a log.
class ProgressLine {
 public:
  /// A silent one draws nothing, but still stops at a signal.
  explicit ProgressLine(bool is_silent = false) : is_silent_(is_silent) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { erase(); }

  void update(std::string_view stage, std::int64_t done, std::int64_t total);
  void erase();

  Progress callback() {
    return
        [this](std::string_view stage, std::int64_t done, std::int64_t total) { update(stage, done, total); };
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::string line(std::string_view stage, std::int64_t done, std::int64_t total) const;

  bool is_silent_;
  std::string stage_;  ///< empty while nothing is drawn
  Clock::time_point drawn_at_ = Clock::now();
  std::optional<Clock::time_point> search_started_at_;
  double searched_ = 0;  ///< the share of the search that is done
};

}  // namespace bitwright::cli

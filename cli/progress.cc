#include "progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>

namespace bitwright::cli {
namespace {

constexpr const char* kClearLine = "\r\x1b[K";

// It counts through the whole of a search, while other stages come and go.
constexpr std::string_view kSearchStage = "searching";

std::atomic<int> deferred_signal = 0;

std::string progress_bar(double share) {
  constexpr int kBarWidth = 24;
  return fmt::format("[{:<{}}]", std::string(static_cast<std::size_t>(share * kBarWidth), '#'), kBarWidth);
}

std::string time_left_text(double seconds) {
  if (seconds < 100) return fmt::format(", about {:.0f} s left", std::max(seconds, 1.0));
  if (seconds < 6000) return fmt::format(", about {:.0f} min left", seconds / 60);
  return fmt::format(", about {:.1f} h left", seconds / 3600);
}

}  // namespace

void defer_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;  // as under nohup
    action.sa_handler = [](int received) { deferred_signal = received; };
    action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
    sigaction(number, &action, nullptr);
  }
}

void raise_deferred_signal() {
  if (deferred_signal != 0) std::raise(deferred_signal);
}

void ProgressLine::update(std::string_view stage, std::int64_t done, std::int64_t total) {
  if (deferred_signal != 0) throw Interrupted();
  if (is_silent_) return;
  const Clock::time_point now = Clock::now();
  if (stage == kSearchStage && total > 0) {
    searched_ = static_cast<double>(done) / static_cast<double>(total);
    if (!search_started_at_ || done == 0) search_started_at_ = now;
  }
  const bool is_searching = searched_ > 0 && searched_ < 1;
  if (is_searching) stage = kSearchStage;

  static const bool on_terminal = isatty(STDERR_FILENO) == 1;
  if (!on_terminal) {
    if (!is_searching || now - drawn_at_ < std::chrono::seconds(10)) return;
    fmt::print(stderr, "{}\n", line(stage, done, total));
  } else {
    if (stage == kSearchStage && !is_searching) return;
    if (stage == stage_ && now - drawn_at_ < std::chrono::milliseconds(100)) return;
    stage_ = stage;
    fmt::print(stderr, "{}{}", kClearLine, line(stage, done, total));
  }
  drawn_at_ = now;
}

std::string ProgressLine::line(std::string_view stage, std::int64_t done, std::int64_t total) const {
  if (stage == kSearchStage && search_started_at_) {
    const double spent = std::chrono::duration<double>(Clock::now() - *search_started_at_).count();
    const std::string left = searched_ < 0.03 ? "" : time_left_text(spent * (1 - searched_) / searched_);
    return fmt::format("{} {} {:.0f}%{}", stage, progress_bar(searched_), 100 * searched_, left);
  }
  if (total <= 0) return fmt::format("{} {}", stage, done > 0 ? std::to_string(done) : "");
  const double share = static_cast<double>(std::min(done, total)) / static_cast<double>(total);
  return fmt::format("{} {} {}/{}", stage, progress_bar(share), done, total);
}

void ProgressLine::erase() {
  if (!stage_.empty()) std::fputs(kClearLine, stderr);
  stage_.clear();
}

}  // namespace bitwright::cli

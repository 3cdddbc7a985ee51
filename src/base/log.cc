#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

namespace ckpt {
namespace {

// Apart from spdlog's registry, which the host program may use, and never destroyed, because
// background threads can outlive main().
spdlog::logger& logger() {
  static spdlog::logger* const instance = [] {
    auto* made = new spdlog::logger("ckpt", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern("%Y-%m-%d %H:%M:%S ckpt %l: %v");
    return made;
  }();
  return *instance;
}

void log(spdlog::level::level_enum level, std::string_view message) {
  logger().log(level, spdlog::string_view_t(message.data(), message.size()));
}

}  // namespace

void log_info(std::string_view message) { log(spdlog::level::info, message); }

void log_warning(std::string_view message) { log(spdlog::level::warn, message); }

void log_refusal(std::string_view what, std::string_view why) {
  using std::chrono::steady_clock;
  constexpr int kMostInASecond = 50;
  static std::mutex mutex;
  static steady_clock::time_point second_began;
  static int count = 0;
  const std::lock_guard lock(mutex);
  if (steady_clock::now() > second_began + std::chrono::seconds(1)) {
    if (count > kMostInASecond) log_warning(fmt::format("refused {} more", count - kMostInASecond));
    second_began = steady_clock::now();
    count = 0;
  }
  if (++count <= kMostInASecond) log_warning(fmt::format("refused {}: {}", what, why));
}

}  // namespace ckpt

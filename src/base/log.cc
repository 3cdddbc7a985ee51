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

}  // namespace ckpt

#include "base/log.h"

#include <fmt/chrono.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <unistd.h>

#include <atomic>

#include "base/status.h"
#include "base/text.h"

namespace ckpt {
namespace {

// Apart from spdlog's registry, which the host program may use, and never destroyed, because
// background threads can outlive main().
struct Loggers {
  Loggers() {
    stamped.set_pattern("%Y-%m-%d %H:%M:%S ckpt %l: %v");
    bare.set_pattern("%v");
  }

  static spdlog::sink_ptr sink() { return std::make_shared<spdlog::sinks::stderr_sink_mt>(); }

  spdlog::logger stamped{"ckpt", sink()};
  spdlog::logger bare{"ckpt", sink()};
  const Result<LogFormat> asked = log_format_in_environment();
  std::atomic<LogFormat> format{asked ? *asked : LogFormat::kText};
  std::atomic<bool> must_complain{!asked};
};

Loggers& loggers() {
  static auto* const instance = new Loggers();
  return *instance;
}

void write_line(spdlog::logger& logger, spdlog::level::level_enum level, std::string_view line) {
  logger.log(level, spdlog::string_view_t(line.data(), line.size()));
}

std::string json_record(spdlog::level::level_enum level, std::string_view message) {
  const auto now = std::chrono::floor<std::chrono::milliseconds>(std::chrono::system_clock::now());
  const std::int64_t millis = now.time_since_epoch().count();
  return fmt::format(
      R"({{"time":"{:%Y-%m-%dT%H:%M:%S}.{:03}Z","level":"{}","pid":{},"message":{}}})",
      fmt::gmtime(static_cast<std::time_t>(millis / 1000)), millis % 1000,
      spdlog::level::to_string_view(level), getpid(), json_string(printable_lines(message)));
}

void log(spdlog::level::level_enum level, std::string_view message) {
  Loggers& all = loggers();
  if (all.must_complain.exchange(false))
    write_line(all.stamped, spdlog::level::warn, all.asked.error().message);
  if (all.format == LogFormat::kText) return write_line(all.stamped, level, message);
  write_line(all.bare, level, json_record(level, message));
}

}  // namespace

Result<LogFormat> parse_log_format(std::string_view name) {
  if (name == "text") return LogFormat::kText;
  if (name == "json") return LogFormat::kJson;
  return fail(Code::kInvalid, "{} is neither 'text' nor 'json'", in_quotes(name));
}

Result<LogFormat> log_format_in_environment() {
  const char* name = std::getenv("CKPT_LOG_FORMAT");
  if (name == nullptr || *name == '\0') return LogFormat::kText;
  const Result<LogFormat> format = parse_log_format(name);
  if (!format) return with_context("CKPT_LOG_FORMAT", format.error());
  return *format;
}

void set_log_format(LogFormat format) {
  loggers().format = format;
  loggers().must_complain = false;
}

void log_info(std::string_view message) { log(spdlog::level::info, message); }

void log_warning(std::string_view message) { log(spdlog::level::warn, message); }

void log_fatal(std::string_view program, std::string_view message) {
  const std::string line = fmt::format("{}: {}", program, message);
  const bool plain = loggers().format == LogFormat::kText;
  write_line(loggers().bare, spdlog::level::err,
             plain ? line : json_record(spdlog::level::err, line));
}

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

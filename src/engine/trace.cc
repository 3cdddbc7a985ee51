#include "engine/trace.h"

#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>

#include "base/random.h"
#include "base/text.h"

namespace ckpt::engine {
namespace {

constexpr std::size_t kMostSpans = 32768;
constexpr Millis kTraceWrittenWithin{10000};
// By kind. Each has a row of its own.
constexpr std::array kSpanNames = {"stall",         "fence",        "copy",        "write",
                                   "commit memory", "commit peers", "commit disk", "commit store"};

// Whether the placeholder was there.
bool fill_in(std::string& pattern, std::string_view placeholder, std::uint64_t number) {
  const bool found = pattern.find(placeholder) != std::string::npos;
  for (std::size_t at = 0; (at = pattern.find(placeholder, at)) != std::string::npos;)
    pattern.replace(at, placeholder.size(), std::to_string(number));
  return found;
}

Status replace_file(const std::string& path, const std::string& content) {
  std::error_code ignored;
  if (std::filesystem::is_other(path, ignored))
    return fail(Code::kInvalid, "{} is not a plain file", printable(path));
  const std::string draft = fmt::format("{}.{:x}.tmp", path, random_number());
  std::ofstream file(draft);
  file << content;
  file.close();
  if (file && std::rename(draft.c_str(), path.c_str()) == 0) return {};
  const Error error = system_error(errno, "write", path);
  unlink(draft.c_str());
  return error;
}

class TracedSink final : public Sink {
 public:
  TracedSink(std::shared_ptr<Sink> sink, std::shared_ptr<Trace> trace, Level level)
      : sink_(std::move(sink)), trace_(std::move(trace)), level_(level) {}

  Result<codec::PartRecord> write(Sequence sequence, Snapshot& snapshot,
                                  FlushSignals& signals) override {
    const Time began = Clock::now();
    Result<codec::PartRecord> record = sink_->write(sequence, snapshot, signals);
    trace_->add(Trace::Kind::kWrite, sequence, began);
    return record;
  }
  void committed(Sequence sequence) override {
    trace_->commit(level_, sequence);
    sink_->committed(sequence);
  }

  Status admit(std::uint64_t bytes) override { return sink_->admit(bytes); }
  Result<std::shared_ptr<std::byte>> prepare(const Booking& booking, const Snapshot::Order& order,
                                             Workers& workers) override {
    return sink_->prepare(booking, order, workers);
  }
  void release() override { sink_->release(); }
  [[nodiscard]] std::string target(Sequence sequence) const override {
    return sink_->target(sequence);
  }
  [[nodiscard]] const char* place() const override { return sink_->place(); }
  void set_layout(const std::vector<std::uint8_t>& bytes) override { sink_->set_layout(bytes); }
  void failed(Sequence sequence) override { sink_->failed(sequence); }

 private:
  std::shared_ptr<Sink> sink_;
  std::shared_ptr<Trace> trace_;
  Level level_;
};

}  // namespace

std::shared_ptr<Trace> Trace::from_environment(const std::string& root, std::uint64_t attempt,
                                               const Options& options) {
  const char* named = std::getenv("CKPT_TRACE");
  if (named == nullptr || *named == '\0') return nullptr;
  std::string pattern = named;
  fill_in(pattern, "{attempt}", attempt);
  fill_in(pattern, "{pid}", static_cast<std::uint64_t>(getpid()));
  const bool has_rank = fill_in(pattern, "{rank}", static_cast<std::uint64_t>(options.rank));
  std::error_code ignored;
  std::filesystem::path path = std::filesystem::absolute(pattern, ignored);
  if (!has_rank && options.world_size > 1)
    path.replace_extension(fmt::format(".rank{}{}", options.rank, path.extension().native()));
  return std::make_shared<Trace>(
      path, fmt::format("rank {} of {}, attempt {}", options.rank, root, attempt), options.rank);
}

Trace::Trace(std::string path, std::string title, int rank)
    : path_(std::move(path)), title_(std::move(title)), rank_(rank) {}

void Trace::begin(Sequence sequence, Step step, Time began) {
  const std::lock_guard lock(mutex_);
  if (starts_.size() == kMostSpans) starts_.erase(starts_.begin());
  starts_[sequence] = {step, began};
}

void Trace::append(Kind kind, Sequence sequence, Time began, Time ended) {
  const auto start = starts_.find(sequence);
  if (start == starts_.end()) return;
  if (spans_.size() == kMostSpans) spans_.pop_front();
  const auto [step, saved] = start->second;
  spans_.push_back({kind, std::max(began, saved), ended, step, saved});
}

void Trace::add(Kind kind, Sequence sequence, Time began) {
  const std::lock_guard lock(mutex_);
  append(kind, sequence, began, Clock::now());
}

void Trace::fence(Sequence sequence, Time began) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(fenced_, sequence) != sequence)
    append(Kind::kFence, sequence, began, Clock::now());
}

void Trace::commit(Level level, Sequence sequence) {
  const std::lock_guard lock(mutex_);
  Commit& last = commits_[level];
  if (sequence <= last.sequence) return;
  const Time now = Clock::now();
  append(static_cast<Kind>(static_cast<int>(Kind::kCommit) + static_cast<int>(level)), sequence,
         last.time, now);
  last = {sequence, now};
}

std::string Trace::text() {
  std::unique_lock lock(mutex_);
  const std::deque<Span> spans = spans_;
  lock.unlock();
  // By the wall clock, so that the files of several machines fit together.
  const auto offset =
      std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
  const auto micros = [offset](Time time) {
    return std::chrono::floor<std::chrono::microseconds>(time.time_since_epoch() + offset).count();
  };
  const auto label = [this](const char* what, std::size_t row, std::string_view name) {
    return fmt::format(R"({{"ph":"M","name":"{}","pid":{},"tid":{},"args":{{"name":{}}}}})", what,
                       rank_, row, json_string(printable_lines(name)));
  };
  std::string out = "{\"traceEvents\":[\n" + label("process_name", 0, title_);
  for (std::size_t kind = 0; kind < kSpanNames.size(); ++kind)
    out += ",\n" + label("thread_name", kind + 1, kSpanNames[kind]);
  for (const Span& span : spans) {
    const auto kind = static_cast<std::size_t>(span.kind);
    out += ",\n" + fmt::format(R"({{"ph":"X","cat":"ckpt","name":"{}","pid":{},"tid":{},"ts":{},)"
                               R"("dur":{},"args":{{"step":{},"since_save_us":{}}}}})",
                               kSpanNames[kind], rank_, kind + 1, micros(span.began),
                               micros(span.ended) - micros(span.began), span.step,
                               micros(span.ended) - micros(span.saved));
  }
  return out + "\n]}\n";
}

Status Trace::write() {
  return with_deadline(kTraceWrittenWithin, "writing " + printable(path_),
                       [path = path_, content = text()] { return replace_file(path, content); });
}

std::shared_ptr<Sink> traced(std::shared_ptr<Sink> sink, std::shared_ptr<Trace> trace,
                             Level level) {
  if (!trace) return sink;
  return std::make_shared<TracedSink>(std::move(sink), std::move(trace), level);
}

}  // namespace ckpt::engine

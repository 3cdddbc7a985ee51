#include "command.h"

#include <sstream>

#include "ckpt/source.h"
#include "cli/commands.h"
#include "net/address.h"
#include "trainer.h"

namespace ckpt::drill {
namespace {

constexpr Millis kLookEvery{20};
// A command that trains for less runs in slices until the fault, which could otherwise miss it.
constexpr double kBriefSeconds = 3;
constexpr Millis kSlice{2};

std::string with_root(std::string word, const std::string& root) {
  constexpr std::string_view kMark = "{root}";
  for (std::size_t at = 0; (at = word.find(kMark, at)) != std::string::npos; at += root.size())
    word.replace(at, kMark.size(), root);
  return word;
}

}  // namespace

Result<std::string> difference_between(const Recipe& recipe, const Unbroken& right,
                                       const Unbroken& other, std::uint64_t& bytes) {
  if (right.last != other.last)
    return fmt::format("it ends at step {} in place of {}", other.last, right.last);
  const cli::Arguments arguments{.root = right.root,
                                 .selection = {.exclude = recipe.excluded},
                                 .comparison = {.other = other.root}};
  CKPT_LET(const cli::Report found, cli::diff(arguments));
  CKPT_LET(const cli::Report content,
           cli::inspect({.root = other.root, .selection = arguments.selection}));
  bytes += content.json["bytes"].get<std::uint64_t>();
  Words names;
  for (const auto& [name, how] : found.json["different"].items()) names.push_back(in_quotes(name));
  for (const char* side : {"only_in_a", "only_in_b"}) {
    for (const cli::Json& name : found.json[side])
      names.push_back(in_quotes(name.get<std::string>()));
  }
  if (names.empty()) return std::string();
  return fmt::format("step {} differs in {}", other.last, names_text(names));
}

Status Command::spawn_all() {
  CKPT_LET(master_, Port::reserve());
  journal_ = stage_.folder() / fmt::format("restores-{}", launches_++);
  Words words;
  for (const std::string& word : recipe_.words) words.push_back(with_root(word, site_.root()));
  for (std::size_t rank = 0; rank < nodes_.size(); ++rank) {
    const std::string& node = nodes_[rank];
    const cli::Surroundings surroundings{
        .variables = {{"CKPT_AGENT", site_.socket_of(node)},
                      {"CKPT_COORDINATOR", site_.coordinators()},
                      {kRootVariable, site_.root()},
                      {"CKPT_DRILL_JOURNAL", journal_},
                      {"RANK", std::to_string(rank)},
                      {"WORLD_SIZE", std::to_string(nodes_.size())},
                      {"LOCAL_RANK", "0"},
                      {"MASTER_ADDR", net::kLoopback},
                      {"MASTER_PORT", std::to_string(ntohs(master_->endpoint.address.sin_port))}}};
    CKPT_LET(processes_.emplace_back(),
             stage_.spawn("the command on " + node, node + "-command", words, surroundings));
    stage_.note(node, Kind::kNote, "the command is started");
  }
  expect_failure();  // has_ended sees to it
  return {};
}

Status Command::observe() {
  const std::optional<proto::OverviewT> overview = site_.ask();
  if (!overview || overview->runs.empty()) return {};
  const fs::path ours = site_.root();
  for (const auto& run : overview->runs) {
    std::error_code ignored;
    const fs::path root = fs::weakly_canonical(run->run->root, ignored);
    if (std::ranges::mismatch(ours, root).in1 != ours.end()) {
      return fail(Code::kInvalid, "the command opens {}; it must save under ${}, or {{root}}",
                  printable(run->run->root), kRootVariable);
    }
    if (!own_.root.empty() && own_.root != root)
      return fail(Code::kInvalid, "the command opens more than one run");
    own_.root = root;
  }
  const proto::StandingT& standing = *overview->runs[0]->standing;
  const proto::RungT& newest = cluster::rung(standing, Level::kMemory);
  if (newest.reached.attempt == 0) return {};
  if (!training_since_) training_since_ = stage_.now();
  if (std::exchange(own_.last, newest.step) != newest.step)
    own_.training_seconds = stage_.now() - *training_since_;
  for (const Level level : cluster::kLevels) {
    const proto::RungT& rung = cluster::rung(standing, level);
    if (rung.reached.attempt == 0 || rung.step <= acknowledged(level)) continue;
    for (const std::string& node : nodes_) acknowledge(node, level, rung.step);
  }
  return {};
}

Result<bool> Command::has_ended() {
  bool all = true;
  for (Process* process : processes_) {
    if (process->child.exit_code().value_or(0) != 0) return process->obituary();
    all = all && !process->running();
  }
  return all;
}

Result<bool> Command::follow_to(Step step, Level level) {
  const bool is_brief = unbroken_.training_seconds < kBriefSeconds;
  const auto signal_all = [&](int number) {
    for (Process* process : processes_) process->child.signal_family(number);
  };
  bool ended = false;
  const auto probe = [&]() -> Result<bool> {
    std::error_code ignored;
    const bool slices = is_brief && fs::exists(site_.root(), ignored);
    if (slices) signal_all(SIGSTOP);
    const Status observed = observe();
    // Once the step is made, the agents need no more of the command for a while.
    if (slices && trained_ >= step && acknowledged(level) < step)
      std::this_thread::sleep_for(kLookEvery);
    if (slices) signal_all(SIGCONT);
    CKPT_TRY(observed);
    CKPT_LET(ended, has_ended());
    return ended || acknowledged(level) >= step;
  };
  CKPT_TRY(
      stage_.await(fmt::format("step {} to reach the level '{}'", step, cluster::name_of(level)),
                   probe, is_brief ? kSlice : kLookEvery));
  return !ended;
}

Status Command::await_before_fault(Step step, Level level) {
  CKPT_LET(const bool is_running, follow_to(step, level));
  if (is_running) return {};
  return fail(
      Code::kInvalid,
      "the fault did not fire: the command ended before step {} was seen at the level '{}'; "
      "let it save more steps",
      step, cluster::name_of(level));
}

Status Command::secure(Level level) { return await_before_fault(1, level); }

Status Command::run_to_fault(Level /*level*/, Level follow) {
  const Step tenth = unbroken_.last / 10;
  return await_before_fault(std::max<Step>(stage_.pick(tenth, 4 * tenth), 1), follow);
}

Status Command::await_progress(Level level) {
  CKPT_TRY(observe());
  CKPT_TRY(follow_to(std::min(trained_ + 1, unbroken_.last), level));
  return {};
}

std::optional<Resumption> Command::read_journal() const {
  std::istringstream journal(content_of(journal_));
  Step step = 0;
  std::size_t level = 0;
  bool lost = false;
  if (!(journal >> step >> level >> lost) || level >= cluster::kLevels.size()) return std::nullopt;
  return Resumption{.step = step, .level = cluster::kLevels[level], .command_heard_of_loss = lost};
}

Result<Resumption> Command::await_restore() {
  // A command that saves without having restored is found out when it ends.
  const auto probe = [&]() -> Result<bool> {
    CKPT_LET(const bool ended, has_ended());
    return ended || read_journal();
  };
  CKPT_TRY(stage_.await("the command to restore", probe));
  if (std::optional<Resumption> resumed = read_journal()) return *std::move(resumed);
  return fail(Code::kMismatch,
              "the command started afresh: it ran to its end and restored nothing");
}

Result<Unbroken> Command::run_to_end() {
  const auto probe = [&]() -> Result<bool> {
    CKPT_LET(const bool ended, has_ended());
    CKPT_TRY(observe());
    return ended;
  };
  CKPT_TRY(stage_.await("the command to end", probe, kLookEvery));
  if (own_.root.empty())
    return fail(Code::kInvalid, "the command ended, and had opened no run through CKPT_AGENT");
  // If it resumed at its last step, it has saved nothing, and has not waited for the store.
  const auto is_stored = [&] {
    const Result<Source> stored = Source::open(own_.root);
    return stored && stored->step() == unbroken_.last;
  };
  if (const auto resumed = read_journal(); resumed && resumed->step == unbroken_.last)
    CKPT_TRY(stage_.await("the agents to store the last step", is_stored, kLookEvery));
  CKPT_LET(const Source source, Source::open(own_.root));
  own_.last = source.step();
  return own_;
}

Status Command::finish() {
  CKPT_LET(const Unbroken end, run_to_end());
  CKPT_LET(const std::string difference,
           difference_between(recipe_, unbroken_, end, stage_.outcome().bytes_compared));
  differs_ = !difference.empty();
  if (differs_)
    return fail(Code::kMismatch, "the command does not end as an unbroken run does: {}",
                difference);
  stage_.note("store", Kind::kNote, fmt::format("step {} equals an unbroken run's", end.last));
  return {};
}

}  // namespace ckpt::drill

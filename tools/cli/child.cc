#include "child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <fstream>

#include "base/descriptor.h"

namespace ckpt::cli {
namespace {

std::set<pid_t> child_ids() {
  std::ifstream list("/proc/thread-self/children");
  return {std::istream_iterator<pid_t>(list), {}};
}

}  // namespace

Status Child::start() {
  std::vector<char*> argv;
  argv.reserve(words_.size() + 1);
  for (std::string& word : words_) argv.push_back(word.data());
  argv.push_back(nullptr);
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return system_error(errno, "start", words_[0]);
  const Descriptor reading(ends[0]);
  Descriptor writing(ends[1]);
  const pid_t parent = getpid();
  const pid_t id = fork();
  if (id < 0) return system_error(errno, "start", words_[0]);
  if (id == 0) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    if (daemon_) setsid();
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && getppid() == parent) execvp(argv[0], argv.data());
    const int error = errno;
    _exit(write(writing.get(), &error, sizeof error) > 0 ? 127 : 126);
  }
  id_ = id;
  started_ = Clock::now();
  writing = Descriptor();
  int error = 0;
  if (read(reading.get(), &error, sizeof error) <= 0) return {};
  return system_error(error, "start", words_[0]);
}

std::optional<int> Child::exit_code() {
  if (int status = 0; id_ != 0 && waitpid(id_, &status, WNOHANG) == id_) {
    id_ = 0;
    exit_code_ = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  }
  return id_ == 0 ? std::optional(exit_code_) : std::nullopt;
}

void Child::signal(int number) {
  if (!exit_code()) kill(id_, number);
}

int Child::stop(Millis patience) {
  for (const int number : {SIGTERM, SIGKILL}) {
    signal(number);
    for (const Time deadline = Clock::now() + patience; !exit_code() && Clock::now() < deadline;)
      std::this_thread::sleep_for(Millis(5));
  }
  return exit_code().value_or(128 + SIGKILL);
}

Orphans::Orphans() : inherited_(child_ids()) { prctl(PR_SET_CHILD_SUBREAPER, 1); }

std::set<pid_t> Orphans::running(const std::set<pid_t>& own) const {
  std::set<pid_t> ids = child_ids();
  std::erase_if(ids, [&](pid_t id) {
    return own.contains(id) || inherited_.contains(id) || waitpid(id, nullptr, WNOHANG) != 0;
  });
  return ids;
}

void Orphans::stop(const std::set<pid_t>& own, Millis patience) const {
  for (const int number : {SIGTERM, SIGKILL}) {
    std::set<pid_t> told;
    for (const Time deadline = Clock::now() + patience; Clock::now() < deadline;) {
      // One that has just been reaped may have left its own children, so it looks twice.
      std::set<pid_t> ids = running(own);
      if (ids.empty()) ids = running(own);
      if (ids.empty()) return;
      for (const pid_t id : ids) {
        if (told.insert(id).second) kill(id, number);
      }
      std::this_thread::sleep_for(Millis(5));
    }
  }
}

}  // namespace ckpt::cli

#include "child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "base/descriptor.h"

namespace ckpt::cli {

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

}  // namespace ckpt::cli

// A process that `ckpt run` starts.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/thread.h"

namespace ckpt::cli {

// It gets SIGTERM if this process dies. Its words go to it as they are, through no shell.
class Child {
 public:
  // A daemon has a process group of its own, so that the terminal's signals reach the command
  // first.
  Child(std::vector<std::string> words, bool daemon) : words_(std::move(words)), daemon_(daemon) {}
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() { stop(Millis(5000)); }

  Status start();
  // Nothing while it runs. 128 and the number, if a signal ended it.
  std::optional<int> exit_code();
  void signal(int number);
  // SIGTERM, and SIGKILL after `patience`. Gives its exit code.
  int stop(Millis patience);
  [[nodiscard]] Time started() const { return started_; }

 private:
  std::vector<std::string> words_;
  bool daemon_;
  pid_t id_ = 0;  // 0 once it is reaped
  int exit_code_ = 0;
  Time started_;
};

}  // namespace ckpt::cli

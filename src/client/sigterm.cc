#include "client/sigterm.h"

#include <semaphore.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <map>

namespace ckpt::client {
namespace {

// The handler may touch only `previous`, `process`, `ending` and `raised`.
struct Watch {
  struct sigaction previous {};
  std::atomic<pid_t> process{0};
  std::atomic<bool> ending{false};
  sem_t raised{};

  std::mutex mutex;
  std::map<const engine::Session*, std::weak_ptr<engine::Session>> sessions;
  bool installed = false;
};

// Never destroyed. A forked child makes its own.
std::atomic<Watch*> the_watch{nullptr};

bool is_default(const struct sigaction& action) { return action.sa_handler == SIG_DFL; }

void die() {
  std::ignore = std::signal(SIGTERM, SIG_DFL);
  kill(getpid(), SIGTERM);
}

void handle(int number, siginfo_t* info, void* context) {
  Watch& watch = *the_watch.load();
  const int saved_errno = errno;
  const struct sigaction& previous = watch.previous;
  if (watch.process == getpid()) {
    if (is_default(previous)) watch.ending = true;
    sem_post(&watch.raised);
  } else if (is_default(previous)) {
    die();
  }
  errno = saved_errno;
  if (is_default(previous) || previous.sa_handler == SIG_IGN) return;
  if ((previous.sa_flags & SA_SIGINFO) != 0) {
    previous.sa_sigaction(number, info, context);
  } else {
    previous.sa_handler(number);
  }
}

void serve(Watch& watch) {
  while (true) {
    if (sem_wait(&watch.raised) != 0) continue;
    const Time since = Clock::now();
    const bool ending = watch.ending;
    std::vector<std::shared_ptr<engine::Session>> sessions;
    {
      const std::lock_guard lock(watch.mutex);
      for (const auto& [address, session] : watch.sessions) sessions.push_back(session.lock());
    }
    for (const auto& session : sessions) {
      if (session) session->drain(since, ending);
    }
    if (!ending) continue;
    die();
    // The first process of a container ignores signals that it has no handler for.
    std::this_thread::sleep_for(std::chrono::seconds(1));
    _exit(128 + SIGTERM);
  }
}

Watch& current_watch() {
  static std::mutex creation;
  const std::lock_guard lock(creation);
  Watch* watch = the_watch;
  if (watch != nullptr && watch->process == getpid()) return *watch;
  auto* fresh = new Watch();
  if (watch != nullptr) {
    fresh->previous = watch->previous;
    fresh->installed = watch->installed;
  }
  fresh->process = getpid();
  sem_init(&fresh->raised, 0, 0);
  the_watch = fresh;
  const Thread forever("ckpt-sigterm", [fresh] { serve(*fresh); });
  return *fresh;
}

bool is_handling() {
  struct sigaction now {};
  sigaction(SIGTERM, nullptr, &now);
  return now.sa_sigaction == handle;
}

}  // namespace

void watch_sigterm(const std::shared_ptr<engine::Session>& session) {
  Watch& watch = current_watch();
  const std::lock_guard lock(watch.mutex);
  watch.sessions[session.get()] = session;
  // A handler that was put over ours may call ours, so ours cannot call it in turn.
  if (watch.installed) return;
  sigaction(SIGTERM, nullptr, &watch.previous);
  struct sigaction action {};
  action.sa_sigaction = handle;
  // A program's own handler may count on calls being interrupted.
  action.sa_flags =
      SA_SIGINFO | (is_default(watch.previous) ? SA_RESTART : watch.previous.sa_flags & SA_RESTART);
  sigaction(SIGTERM, &action, nullptr);
  watch.installed = true;
}

void unwatch_sigterm(const engine::Session& session) {
  Watch* watch = the_watch;
  if (watch == nullptr || watch->process != getpid()) return;
  stay_if_ending();
  const std::lock_guard lock(watch->mutex);
  if (watch->sessions.erase(&session) == 0 || !watch->sessions.empty()) return;
  if (is_handling()) sigaction(SIGTERM, &watch->previous, nullptr);
  watch->installed = false;
}

void stay_if_ending() {
  const Watch* watch = the_watch;
  while (watch != nullptr && watch->process == getpid() && watch->ending) {
    std::this_thread::sleep_for(Millis(50));
  }
}

}  // namespace ckpt::client

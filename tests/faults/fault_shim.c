// Preloaded into a trainer or a daemon. It logs the file operations under one directory, and makes
// a chosen one fail, wait or kill the process. A trainer sets it up through the fault_ functions.
// A daemon gets that directory in FAULT_ROOT, and in FAULT_DESK a folder for three files: the log
// "calls", "release", and "armed", which holds "nth action glob" for as long as that applies.
#define _GNU_SOURCE
#undef _FILE_OFFSET_BITS
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

// A positive action is an errno.
enum { KILL = -1, PAUSE = -2 };

static char root[PATH_MAX], pattern[PATH_MAX], gate[PATH_MAX];
static int log_file = -1, action, nth;
static atomic_int armed, matches, postponed;

void fault_watch(const char* directory, int log) {
  snprintf(root, sizeof root, "%s", directory);
  log_file = log;
}

// Strikes the nth call whose "operation path" matches `glob`, or for 0 every one. A paused call
// goes on once the file `release` exists.
void fault_arm(const char* glob, int which, int what, const char* release) {
  snprintf(pattern, sizeof pattern, "%s", glob);
  snprintf(gate, sizeof gate, "%s", release);
  nth = which;
  action = what;
  matches = 0;
  armed = 1;
}

void fault_disarm(void) { armed = 0; }

// A trainer that has set a fault going must live to tell the test so.
void fault_postpone(int is_postponed) { postponed = is_postponed; }

void fault_await_turn(void) {
  while (postponed) usleep(1000);
}

static const char* desk;

static int open_on_desk(const char* name, int flags) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", desk, name);
  return (int)syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, 0600);
}

__attribute__((constructor)) static void watch_from_environment(void) {
  const char* directory = getenv("FAULT_ROOT");
  desk = directory ? getenv("FAULT_DESK") : NULL;
  if (desk) fault_watch(directory, open_on_desk("calls", O_WRONLY | O_CREAT | O_APPEND));
}

static void arm_from_desk(void) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static char last[512];
  char line[sizeof last] = "", glob[sizeof last], release[PATH_MAX];
  pthread_mutex_lock(&mutex);
  const int file = open_on_desk("armed", O_RDONLY);
  if (file >= 0 && read(file, line, sizeof line - 1) < 0) abort();
  if (file >= 0) close(file);
  if (strcmp(line, last) != 0) {
    strcpy(last, line);
    fault_disarm();
    int which = 0, what = 0;
    snprintf(release, sizeof release, "%s/release", desk);
    if (sscanf(line, "%d %d %[^\n]", &which, &what, glob) == 3)
      fault_arm(glob, which, what, release);
  }
  pthread_mutex_unlock(&mutex);
}

// As container runtimes do. Gives the errno that setting up a ring now meets.
int fault_refuse_uring(void) {
  struct sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog program = {sizeof filter / sizeof filter[0], filter};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
      prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) {
    return 0;
  }
  return syscall(SYS_io_uring_setup, 1, NULL) < 0 ? errno : 0;
}

// True, with errno set, if the call is to fail.
static int strikes(const char* operation, const char* path) {
  const size_t length = strlen(root);
  if (log_file < 0 || strncmp(path, root, length) != 0) return 0;
  if (path[length] != '/' && path[length] != '\0') return 0;
  if (desk) arm_from_desk();
  char call[PATH_MAX + 32];
  snprintf(call, sizeof call, "%s .%s", operation, path + length);
  const int fires = armed && fnmatch(pattern, call, 0) == 0 && (++matches == nth || nth == 0);
  const int what = action;
  dprintf(log_file, "%s %s\n", fires ? "fired" : "passed", call);
  if (!fires) return 0;
  if (what > 0) {
    errno = what;
    return 1;
  }
  if (what == KILL) {
    fault_await_turn();
    kill(getpid(), SIGKILL);
  }
  while (what == KILL || access(gate, F_OK) != 0) usleep(5000);
  return 0;
}

static int strikes_file(const char* operation, int file) {
  char link[32], path[PATH_MAX] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  return readlink(link, path, sizeof path - 1) > 0 && strikes(operation, path);
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

#define WRAP(name, parameters, arguments, struck) \
  int name parameters { return (struck) ? -1 : REAL(name) arguments; }

WRAP(fsync, (int file), (file), strikes_file("fsync", file))
WRAP(rename, (const char* from, const char* to), (from, to), strikes("rename", to))
WRAP(unlink, (const char* path), (path), strikes("unlink", path))

// These have a second name each, for programs built with 64-bit offsets.
#define WRAP_SIZED(suffix)                                                                        \
  WRAP(fallocate##suffix, (int file, int mode, off_t at, off_t size), (file, mode, at, size),     \
       strikes_file("fallocate", file))                                                           \
  WRAP(ftruncate##suffix, (int file, off_t size), (file, size), strikes_file("ftruncate", file))  \
  ssize_t pwrite##suffix(int file, const void* data, size_t size, off_t at) {                     \
    const char* operation = REAL(fcntl)(file, F_GETFL) & O_DIRECT ? "pwrite-direct" : "pwrite";   \
    return strikes_file(operation, file) ? -1 : REAL(pwrite##suffix)(file, data, size, at);       \
  }                                                                                               \
  int open##suffix(const char* path, int flags, ...) {                                            \
    va_list rest;                                                                                 \
    va_start(rest, flags);                                                                        \
    const int mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0; \
    va_end(rest);                                                                                 \
    return flags & O_CREAT && strikes("create", path) ? -1                                        \
                                                      : REAL(open##suffix)(path, flags, mode);    \
  }                                                                                               \
  int fcntl##suffix(int file, int command, ...) {                                                 \
    va_list rest;                                                                                 \
    va_start(rest, command);                                                                      \
    const long argument = va_arg(rest, long);                                                     \
    va_end(rest);                                                                                 \
    if (command == F_SETFL && argument & O_DIRECT && strikes_file("go-direct", file)) return -1;  \
    return REAL(fcntl##suffix)(file, command, argument);                                          \
  }

WRAP_SIZED()
WRAP_SIZED(64)

// Preloaded into a trainer. It strikes in the middle of what the trainer sends, which no call of
// the library gives a test the chance to do.
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

// EXCHANGE is any long send, and SNAPSHOT one that holds the marker. VOTE is just after the first
// send to the coordinator that follows a long one.
enum { NOWHERE, EXCHANGE, SNAPSHOT, VOTE };
// A positive action is a signal.
enum { HOLD = -1, FLIP = -2 };
enum { LONG_SEND = 4096 };

void fault_await_turn(void);  // of the fault shim

static const char marker[] = "ballast!";
static atomic_int point, action, journal, port, fired, exchanged;
static atomic_long allowance;

// The fault comes when `bytes` of that kind have passed. One that holds does so until disarmed.
void wire_arm(int where, int what, long bytes, int coordinator_port, int log) {
  point = NOWHERE;
  action = what;
  allowance = bytes;
  port = coordinator_port;
  journal = log;
  fired = exchanged = 0;
  point = where;
}

void wire_disarm(void) { point = NOWHERE; }

static void strike(void) {
  if (action > 0) fault_await_turn();
  if (!atomic_exchange(&fired, 1)) {
    dprintf(journal, "{\"what\": \"fired\"}\n");
    if (action > 0) kill(getpid(), action);
  }
  if (action != HOLD) wire_disarm();
  while (point != NOWHERE && fired) usleep(5000);
}

static int leads_to_coordinator(int socket) {
  struct sockaddr_in peer = {0};
  socklen_t size = sizeof peer;
  return getpeername(socket, (struct sockaddr*)&peer, &size) == 0 && ntohs(peer.sin_port) == port;
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

ssize_t send(int socket, const void* data, size_t size, int flags) {
  static __typeof__(&send) _Atomic real;
  if (!real) real = REAL(send);
  const int where = point;
  if (where == VOTE) {
    const int is_vote = exchanged && leads_to_coordinator(socket);
    if (size >= LONG_SEND) exchanged = 1;
    const ssize_t sent = real(socket, data, size, flags);
    if (is_vote) strike();
    return sent;
  }
  const int counts = (where == EXCHANGE && size >= LONG_SEND) ||
                     (where == SNAPSHOT && memmem(data, size, marker, strlen(marker)));
  if (!counts) return real(socket, data, size, flags);
  const long left = allowance;
  if (left > 0) {
    const ssize_t sent = real(socket, data, size < (size_t)left ? size : (size_t)left, flags);
    if (sent > 0) allowance -= sent;
    return sent;
  }
  strike();
  const char flipped = (char)(*(const char*)data ^ 4);
  return action == FLIP ? real(socket, &flipped, 1, flags) : real(socket, data, size, flags);
}

// While a fault is armed, a gathering send is a short write of its first part.
ssize_t sendmsg(int socket, const struct msghdr* message, int flags) {
  const int plain = !message->msg_name && message->msg_controllen == 0;
  for (size_t index = 0; point != NOWHERE && plain && index < message->msg_iovlen; ++index) {
    const struct iovec part = message->msg_iov[index];
    if (part.iov_len > 0) return send(socket, part.iov_base, part.iov_len, flags);
  }
  return REAL(sendmsg)(socket, message, flags);
}

// What the ZeroMQ sockets have in common. These use the C calls, which report by value: the
// wrapper throws on an interruption.
#pragma once

#include <string>
#include <string_view>
#include <vector>
#include <zmq.hpp>

#include "base/thread.h"

namespace ckpt::net {

inline constexpr std::size_t kMostPerPoll = 4096;

void configure(zmq::socket_t& socket, int queued_messages, std::uint64_t max_bytes);
// One message, or nothing. `source` gets the descriptor that it came through.
std::vector<std::string> receive(zmq::socket_t& socket, int* source = nullptr);
bool send_frames(zmq::socket_t& socket, std::initializer_list<std::string_view> frames);

// Admits one CURVE client key to the servers of a context. Without it, CURVE would admit any.
class Doorman {
 public:
  // The key is its 32 bytes.
  Doorman(zmq::context_t& context, std::string admitted_key);
  // Gives the addresses of those that it refused.
  std::vector<std::string> answer();
  zmq::socket_t& socket() { return socket_; }

 private:
  zmq::socket_t socket_;
  std::string admitted_key_;
};

// Connection events of a socket, which must outlive this.
class Monitor {
 public:
  Monitor(zmq::context_t& context, zmq::socket_t& watched, int events);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  // An event with nobody to take it would block ZeroMQ's thread.
  ~Monitor() { zmq_socket_monitor(watched_.handle(), nullptr, 0); }

  // The next event's ZMQ_EVENT_ number, or 0.
  int next();
  zmq::socket_t& socket() { return socket_; }

 private:
  zmq::socket_t& watched_;
  zmq::socket_t socket_;
};

inline zmq_pollitem_t input_of(zmq::socket_t& socket) {
  return {socket.handle(), -1, ZMQ_POLLIN, 0};
}
// Waits for any of the items, or for the descriptor `wake` unless it is negative.
void wait_for_input(std::vector<zmq_pollitem_t> items, int wake, Millis timeout);

}  // namespace ckpt::net

#include "net/link.h"

#include <charconv>
#include <zmq.hpp>

#include "base/sizes.h"
#include "base/status.h"

namespace ckpt::net {
namespace {

constexpr int kQueuedMessages = 1 << 16;
constexpr std::size_t kMostPerPoll = 4096;
constexpr const char* kAuthEndpoint = "inproc://zeromq.zap.01";
constexpr const char* kMonitorEndpoint = "inproc://monitor";

void configure(zmq::socket_t& socket) {
  socket.set(zmq::sockopt::linger, 0);
  socket.set(zmq::sockopt::sndhwm, kQueuedMessages);
  socket.set(zmq::sockopt::rcvhwm, kQueuedMessages);
  socket.set(zmq::sockopt::maxmsgsize, static_cast<std::int64_t>(kMaxFrameBytes));
}

// These three use the C calls, which report by value: the wrapper throws on an interruption.
std::vector<std::string> receive(zmq::socket_t& socket) {
  std::vector<std::string> frames;
  for (zmq::message_t frame; zmq_msg_recv(frame.handle(), socket.handle(), ZMQ_DONTWAIT) >= 0;) {
    frames.push_back(frame.to_string());  // a copy, and so aligned
    if (!frame.more()) break;
  }
  return frames;
}

bool send_frames(zmq::socket_t& socket, std::initializer_list<std::string_view> frames) {
  std::size_t left = frames.size();
  for (const std::string_view frame : frames) {
    const int more = --left > 0 ? ZMQ_SNDMORE : 0;
    if (zmq_send(socket.handle(), frame.data(), frame.size(), ZMQ_DONTWAIT | more) < 0)
      return false;
  }
  return true;
}

void wait_for_input(zmq::socket_t& first, zmq::socket_t& second, int wake, Millis timeout) {
  std::array<zmq_pollitem_t, 3> items{{{first.handle(), -1, ZMQ_POLLIN, 0},
                                       {second.handle(), -1, ZMQ_POLLIN, 0},
                                       {nullptr, wake, ZMQ_POLLIN, 0}}};
  zmq_poll(items.data(), wake < 0 ? 2 : 3, timeout.count());
}

class HubLink final : public Link {
 public:
  HubLink(const std::string& address, int world_size, Invitation& invitation)
      : world_size_(world_size) {
    Invitation::Key secret{};
    if (zmq_curve_keypair(invitation.hub_public.data(), secret.data()) != 0 ||
        zmq_curve_keypair(invitation.guest_public.data(), invitation.guest_secret.data()) != 0) {
      throw zmq::error_t();
    }
    zmq_z85_decode(reinterpret_cast<std::uint8_t*>(guest_key_.data()),
                   invitation.guest_public.data());
    // Without this handler, CURVE would let any key in.
    configure(auth_);
    auth_.bind(kAuthEndpoint);
    configure(socket_);
    socket_.set(zmq::sockopt::router_mandatory, true);
    socket_.set(zmq::sockopt::backlog, std::max(world_size, 128));
    socket_.set(zmq::sockopt::curve_server, true);
    socket_.set(zmq::sockopt::curve_secretkey, secret.data());
    socket_.set(zmq::sockopt::zap_domain, "ckpt");
    socket_.bind("tcp://" + address + ":*");
    socket_.get(zmq::sockopt::last_endpoint)
        .copy(invitation.endpoint.data(), invitation.endpoint.size() - 1);
  }

  bool send(int rank, const std::string& bytes) override {
    return send_frames(socket_, {std::to_string(rank), bytes});
  }

  std::vector<Arrival> poll(int wake, Millis timeout) override {
    wait_for_input(socket_, auth_, wake, timeout);
    answer_auth_requests();
    std::vector<Arrival> arrivals;
    for (std::size_t i = 0; i < kMostPerPoll; ++i) {
      std::vector<std::string> frames = receive(socket_);
      if (frames.empty()) break;
      int rank = 0;
      std::from_chars(frames[0].data(), frames[0].data() + frames[0].size(), rank);
      if (frames.size() == 2 && rank > 0 && rank < world_size_) {
        arrivals.push_back({rank, std::move(frames[1])});
      }
    }
    return arrivals;
  }

 private:
  // A request is: version, id, domain, address, identity, mechanism, key.
  void answer_auth_requests() {
    for (std::size_t i = 0; i < kMostPerPoll; ++i) {
      const std::vector<std::string> request = receive(auth_);
      if (request.size() < 2) return;
      const bool invited = request.size() == 7 && request[5] == "CURVE" && request[6] == guest_key_;
      send_frames(auth_, {"1.0", request[1], invited ? "200" : "400", "", "", ""});
    }
  }

  int world_size_;
  std::string guest_key_ = std::string(32, '\0');
  zmq::context_t context_;
  zmq::socket_t auth_{context_, zmq::socket_type::rep};
  zmq::socket_t socket_{context_, zmq::socket_type::router};
};

class GuestLink final : public Link {
 public:
  GuestLink(const Invitation& invitation, int rank) {
    configure(socket_);
    socket_.set(zmq::sockopt::linger, 500);  // so that a last Bye gets out
    socket_.set(zmq::sockopt::routing_id, std::to_string(rank));
    // A new connection would hide messages lost with the old one.
    socket_.set(zmq::sockopt::reconnect_ivl, -1);
    socket_.set(zmq::sockopt::curve_serverkey, invitation.hub_public.data());
    socket_.set(zmq::sockopt::curve_publickey, invitation.guest_public.data());
    socket_.set(zmq::sockopt::curve_secretkey, invitation.guest_secret.data());
    if (zmq_socket_monitor(socket_.handle(), kMonitorEndpoint,
                           ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_CLOSED) != 0) {
      throw zmq::error_t();
    }
    configure(monitor_);
    monitor_.connect(kMonitorEndpoint);
    socket_.connect(invitation.endpoint.data());
  }
  GuestLink(const GuestLink&) = delete;
  GuestLink& operator=(const GuestLink&) = delete;
  // An event with nobody to take it would block ZeroMQ's thread.
  ~GuestLink() override { zmq_socket_monitor(socket_.handle(), nullptr, 0); }

  bool send(int /*rank*/, const std::string& bytes) override {
    return send_frames(socket_, {bytes});
  }

  std::vector<Arrival> poll(int wake, Millis timeout) override {
    wait_for_input(socket_, monitor_, wake, timeout);
    const bool lost = !receive(monitor_).empty();
    std::vector<Arrival> arrivals;
    // What the hub sent before it went comes first.
    while (lost || arrivals.size() < kMostPerPoll) {
      std::vector<std::string> frames = receive(socket_);
      if (frames.empty()) break;
      arrivals.push_back({0, std::move(frames[0])});
    }
    if (lost) arrivals.push_back({0, std::nullopt});
    return arrivals;
  }

 private:
  zmq::context_t context_;
  zmq::socket_t monitor_{context_, zmq::socket_type::pair};
  zmq::socket_t socket_{context_, zmq::socket_type::dealer};
};

}  // namespace

Result<Hub> listen(const std::string& address, int world_size) {
  try {
    Hub hub;
    hub.link = std::make_unique<HubLink>(address, world_size, hub.invitation);
    return hub;
  } catch (const zmq::error_t& error) {
    return fail(Code::kIo, "cannot listen on {}: {}", address, error.what());
  }
}

Result<std::unique_ptr<Link>> connect(const Invitation& invitation, int rank) {
  try {
    return std::unique_ptr<Link>(std::make_unique<GuestLink>(invitation, rank));
  } catch (const zmq::error_t& error) {
    return fail(Code::kIo, "cannot connect to rank 0 at {}: {}", invitation.endpoint.data(),
                error.what());
  }
}

}  // namespace ckpt::net

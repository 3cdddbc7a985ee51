// TCP addresses of the daemons.
#pragma once

#include <netinet/in.h>

#include <string>

#include "ckpt/result.h"

namespace ckpt::net {

struct Endpoint {
  sockaddr_in address{};

  // HOST:PORT, where the host is an IPv4 address or a name that has one.
  static Result<Endpoint> parse(const std::string& text);
  [[nodiscard]] std::string host() const;
  [[nodiscard]] std::string text() const;
  [[nodiscard]] bool is_loopback() const;
  // This machine's address on the way there, with port 0. Sends nothing.
  [[nodiscard]] Result<Endpoint> near_end() const;
  [[nodiscard]] const sockaddr* raw() const { return reinterpret_cast<const sockaddr*>(&address); }
};

// Of a socket. Zeros if it has none.
Endpoint own_endpoint(int socket);
Endpoint peer_endpoint(int socket);

// Whether the other end of a loopback connection belongs to this process's user.
bool is_own_user(int socket);

}  // namespace ckpt::net

// The secret that a cluster's daemons and commands share.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "ckpt/result.h"
#include "net/endpoint.h"

namespace ckpt::net {

using Secret = std::array<unsigned char, 32>;

Secret random_secret();

class Key {
 public:
  // Writes a new key, which only this user can read. Never overwrites.
  static Status generate(const std::string& path);
  // Gives nothing for an empty path. Refuses a file that other users can read.
  static Result<std::optional<Key>> load(const std::string& path);

  // HMAC-SHA256 of the label. Each use of the key has a label of its own.
  [[nodiscard]] Secret derive(std::string_view label) const;

 private:
  Secret secret_{};
};

// Without a key, only loopback will do.
Status check_may_listen(const Endpoint& endpoint, const std::optional<Key>& key);

}  // namespace ckpt::net

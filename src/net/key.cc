#include "net/key.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <sys/stat.h>

#include <charconv>

#include "base/descriptor.h"
#include "base/status.h"
#include "base/text.h"

namespace ckpt::net {
namespace {

constexpr std::string_view kPrefix = "ckpt-key-1:";

std::string text_of(const Secret& secret) {
  return fmt::format("{}{:02x}", kPrefix, fmt::join(secret, ""));
}

}  // namespace

Secret random_secret() {
  Secret secret{};
  if (RAND_bytes(secret.data(), secret.size()) != 1) std::abort();  // going on would be unsafe
  return secret;
}

Status Key::generate(const std::string& path) {
  const std::string text = text_of(random_secret()) + "\n";
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) return system_error(errno, "create", path);
  errno = ENOSPC;  // for a short write
  if (write(file.get(), text.data(), text.size()) == std::ssize(text) && fsync(file.get()) == 0) {
    return {};
  }
  const Error error = system_error(errno, "write", path);
  unlink(path.c_str());
  return error;
}

Result<std::optional<Key>> Key::load(const std::string& path) {
  if (path.empty()) return std::optional<Key>();
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat found {};
  std::string text(256, '\0');
  const ssize_t size =
      file && fstat(file.get(), &found) == 0 ? read(file.get(), text.data(), text.size()) : -1;
  if (size < 0) return system_error(errno, "read the key", path);
  text.resize(static_cast<std::size_t>(size));
  text.erase(text.find_last_not_of(" \r\n") + 1);

  Key key;
  std::size_t at = kPrefix.size();
  for (unsigned char& byte : key.secret_) {
    if (at + 2 <= text.size()) std::from_chars(&text[at], &text[at + 2], byte, 16);
    at += 2;
  }
  if (text != text_of(key.secret_)) {
    return fail(Code::kInvalid, "{} is not a key; make one with `ckpt keygen`", printable(path));
  }
  if ((found.st_mode & S_IRWXO) != 0) {
    return fail(Code::kInvalid, "the key {} is open to all users; give it the mode 600",
                printable(path));
  }
  return std::optional(key);
}

Secret Key::derive(std::string_view label) const {
  Secret out{};
  if (HMAC(EVP_sha256(), secret_.data(), secret_.size(),
           reinterpret_cast<const unsigned char*>(label.data()), label.size(), out.data(),
           nullptr) == nullptr) {
    std::abort();  // likewise
  }
  return out;
}

Status check_may_listen(const Endpoint& endpoint, const std::optional<Key>& key) {
  if (key || endpoint.is_loopback()) return {};
  return fail(Code::kInvalid,
              "listening on {} needs --key; without one, only loopback is allowed. Make a key with "
              "`ckpt keygen`",
              endpoint.host());
}

}  // namespace ckpt::net

#include "net/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/stat.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <optional>

#include "base/descriptor.h"
#include "base/status.h"
#include "base/text.h"

namespace ckpt::net {
namespace {

using Address = std::optional<sockaddr_in>;

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

sockaddr_in as_ipv4(const sockaddr* address) {
  sockaddr_in copy{};
  std::memcpy(&copy, address, sizeof copy);
  return copy;
}

Address resolve(const char* name) {
  addrinfo hints{};
  hints.ai_family = AF_INET;
  addrinfo* found = nullptr;
  if (name == nullptr || getaddrinfo(name, "9", &hints, &found) != 0) return std::nullopt;
  const sockaddr_in address = as_ipv4(found->ai_addr);
  freeaddrinfo(found);
  return address;
}

// Connecting a datagram socket only looks up the route.
Address leading_to(const Address& target) {
  const Descriptor probe(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_in local{};
  socklen_t size = sizeof local;
  if (!target || ::connect(probe.get(), reinterpret_cast<const sockaddr*>(&*target), size) != 0 ||
      getsockname(probe.get(), reinterpret_cast<sockaddr*>(&local), &size) != 0) {
    return std::nullopt;
  }
  return local;
}

bool is_outward(const Address& address) {
  return address && ntohl(address->sin_addr.s_addr) >> 24 != IN_LOOPBACKNET;
}

Address first_interface() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return std::nullopt;
  Address found;
  for (const ifaddrs* at = list; at != nullptr && !is_outward(found); at = at->ifa_next) {
    if (at->ifa_addr != nullptr && at->ifa_addr->sa_family == AF_INET && (at->ifa_flags & IFF_UP)) {
      found = as_ipv4(at->ifa_addr);
    }
  }
  freeifaddrs(list);
  return found;
}

std::string text_of(const sockaddr_in& address) {
  std::array<char, INET_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET, &address.sin_addr, text.data(), text.size());
}

}  // namespace

Hash network_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network {};
  stat("/proc/thread-self/ns/net", &network);
  return hash_of(fmt::format("{} {} {}", boot, network.st_ino, host_name()));
}

Result<std::string> outward_address() {
  if (const char* chosen = std::getenv("CKPT_HOST"); chosen != nullptr && *chosen != '\0') {
    if (const Address address = resolve(chosen)) return text_of(*address);
    return fail(Code::kInvalid, "CKPT_HOST is {}, which has no IPv4 address", in_quotes(chosen));
  }
  Address address = leading_to(resolve(std::getenv("MASTER_ADDR")));
  if (!is_outward(address)) address = leading_to(resolve(host_name().c_str()));
  if (!is_outward(address)) address = first_interface();
  if (address && is_outward(address)) return text_of(*address);
  return fail(Code::kIo, "rank 0 has no IPv4 address that other machines can reach; set CKPT_HOST");
}

}  // namespace ckpt::net

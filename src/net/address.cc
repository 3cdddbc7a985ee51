#include "net/address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "base/status.h"
#include "base/text.h"
#include "net/endpoint.h"

namespace ckpt::net {
namespace {

using Address = Result<Endpoint>;

Address resolve(const char* name) {
  return Endpoint::parse(fmt::format("{}:9", name == nullptr ? "" : name));
}
Address leading_to(const Address& target) { return target ? target->near_end() : target; }
bool is_outward(const Address& address) { return address && !address->is_loopback(); }

Address first_interface() {
  ifaddrs* list = nullptr;
  Address found = Error();
  if (getifaddrs(&list) != 0) return found;
  for (const ifaddrs* at = list; at != nullptr && !is_outward(found); at = at->ifa_next) {
    if (at->ifa_addr != nullptr && at->ifa_addr->sa_family == AF_INET && (at->ifa_flags & IFF_UP)) {
      found = Endpoint();
      std::memcpy(&found->address, at->ifa_addr, sizeof found->address);
    }
  }
  freeifaddrs(list);
  return found;
}

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

Hash network_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network {};
  stat("/proc/thread-self/ns/net", &network);
  return hash_of(fmt::format("{} {} {}", boot, network.st_ino, host_name()));
}

Result<std::string> outward_address() {
  if (const char* chosen = std::getenv("CKPT_HOST"); chosen != nullptr && *chosen != '\0') {
    if (const Address address = resolve(chosen)) return address->host();
    return fail(Code::kInvalid, "CKPT_HOST is {}, which has no IPv4 address", in_quotes(chosen));
  }
  Address address = leading_to(resolve(std::getenv("MASTER_ADDR")));
  if (!is_outward(address)) address = leading_to(resolve(host_name().c_str()));
  if (!is_outward(address)) address = first_interface();
  if (is_outward(address)) return address->host();
  return fail(Code::kIo, "rank 0 has no IPv4 address that other machines can reach; set CKPT_HOST");
}

}  // namespace ckpt::net

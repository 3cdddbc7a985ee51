#include "base/status.h"

#include <cerrno>
#include <system_error>

#include "base/text.h"

namespace ckpt {

Error system_error(int error_number, std::string_view action, std::string_view path) {
  Code code = Code::kIo;
  if (error_number == ENOENT) code = Code::kNotFound;
  if (error_number == EEXIST) code = Code::kExists;
  return fail(code, "cannot {} {}: {}", action, printable(path),
              std::generic_category().message(error_number));
}

}  // namespace ckpt

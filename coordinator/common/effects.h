// What goes into the coordinator's state machines, and what comes out.
#pragma once

#include <string>
#include <vector>

#include "cluster/term.h"

namespace ckpt::coordinator {

using Caller = std::string;
using cluster::Term;

struct Effects {
  struct Send {
    Caller caller;
    std::string bytes;
  };
  std::vector<Send> sends;
  std::vector<std::string> news;  // for the log
};

}  // namespace ckpt::coordinator

// Sorts nodes into parity groups. Pure.
#pragma once

#include <string>
#include <vector>

#include "cluster/messages.h"

namespace ckpt::cluster {

struct Candidate {
  std::string node;
  std::string domain;
  std::vector<Part> parts;  // none for a node that the run does not use
};

// Groups of at most `size` nodes where that leaves each more than `parity`, with each failure
// domain's nodes dealt out over them. Nodes without parts are taken only to make up too small a
// group. Gives nothing if there are too few nodes.
std::vector<std::shared_ptr<proto::GroupT>> form_groups(std::vector<Candidate> nodes, int parity,
                                                        int size);

}  // namespace ckpt::cluster

#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "layout/layout.h"

namespace ckpt::layout {

// A tree of bounding boxes over one tensor's pieces, which must outlive it. It is built in
// O(n log n), and for tilings a search costs about O(log n) for each piece found.
class PieceIndex {
 public:
  explicit PieceIndex(std::span<const Piece> pieces);

  [[nodiscard]] std::vector<const Piece*> overlapping(const Box& box) const;

 private:
  void build(std::size_t node, std::size_t begin, std::size_t end);
  void search(std::size_t node, std::size_t begin, std::size_t end, const Box& box,
              std::vector<const Piece*>& found) const;

  std::vector<const Piece*> pieces_;  // each node covers a range of these
  std::vector<Box> bounds_;           // node n has the children 2n + 1 and 2n + 2; leaves have none
};

}  // namespace ckpt::layout

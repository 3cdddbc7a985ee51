#include "layout/piece_index.h"

#include <algorithm>

namespace ckpt::layout {
namespace {

constexpr std::size_t kLeafPieces = 8;

}  // namespace

PieceIndex::PieceIndex(std::span<const Piece> pieces) {
  pieces_.reserve(pieces.size());
  for (const Piece& piece : pieces) pieces_.push_back(&piece);
  build(0, 0, pieces_.size());
}

void PieceIndex::build(std::size_t node, std::size_t begin, std::size_t end) {
  if (end - begin <= kLeafPieces) return;
  const std::span<const Piece*> range(pieces_.data() + begin, end - begin);
  Box bounds = range[0]->box;
  // Split along the dimension that the most pieces would fit along.
  std::size_t split = 0;
  double most = 0;
  for (std::size_t dim = 0; dim < bounds.size.size(); ++dim) {
    std::int64_t high = 0;
    double total = 1e-9;
    for (const Piece* piece : range) {
      bounds.start[dim] = std::min(bounds.start[dim], piece->box.start[dim]);
      high = std::max(high, piece->box.start[dim] + piece->box.size[dim]);
      total += static_cast<double>(piece->box.size[dim]);
    }
    bounds.size[dim] = high - bounds.start[dim];
    if (const double fit = static_cast<double>(bounds.size[dim]) / total; fit > most) {
      most = fit;
      split = dim;
    }
  }
  if (!bounds.size.empty()) {
    std::ranges::nth_element(range, range.begin() + std::ssize(range) / 2, {},
                             [split](const Piece* piece) { return piece->box.start[split]; });
  }
  if (bounds_.size() <= node) bounds_.resize(node + 1);
  bounds_[node] = std::move(bounds);
  const std::size_t middle = begin + (end - begin) / 2;
  build(2 * node + 1, begin, middle);
  build(2 * node + 2, middle, end);
}

void PieceIndex::search(std::size_t node, std::size_t begin, std::size_t end, const Box& box,
                        std::vector<const Piece*>& found) const {
  if (end - begin <= kLeafPieces) {
    for (std::size_t i = begin; i < end; ++i) {
      if (overlap(pieces_[i]->box, box)) found.push_back(pieces_[i]);
    }
  } else if (overlap(bounds_[node], box)) {
    const std::size_t middle = begin + (end - begin) / 2;
    search(2 * node + 1, begin, middle, box, found);
    search(2 * node + 2, middle, end, box, found);
  }
}

std::vector<const Piece*> PieceIndex::overlapping(const Box& box) const {
  std::vector<const Piece*> found;
  search(0, 0, pieces_.size(), box, found);
  return found;
}

}  // namespace ckpt::layout

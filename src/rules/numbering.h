// Layers over pipeline stages, or experts over ranks.
#pragma once

#include "rules/division.h"

namespace ckpt::rules {

// Chunks are dealt to the holders in turn.
class Numbering {
 public:
  struct Place {
    int holder = 0;
    std::int64_t chunk = 0;  // among the holder's
    std::int64_t in_chunk = 0;
    std::int64_t in_holder = 0;
  };

  Numbering() = default;
  // `counts` has one number for each chunk. If it is empty, `total` is shared out evenly.
  static Result<Numbering> of(std::int64_t total, int holders, int chunks_each, Dims counts);

  [[nodiscard]] std::int64_t total() const { return starts_.back(); }
  // `number` is below the total.
  [[nodiscard]] Place place(std::int64_t number) const;
  // `local` counts within the chunk if there is one.
  [[nodiscard]] std::optional<std::int64_t> number(int holder, std::optional<std::int64_t> chunk,
                                                   std::int64_t local) const;
  // For a tensor in which they are stacked.
  [[nodiscard]] Division division(std::size_t dim) const;

 private:
  int holders_ = 1;
  Dims starts_ = {0};  // of each chunk, and then the total
};

// The numberings for so many layers and experts, unless the scheme gives their counts.
Result<Numbering> number_layers(const Scheme& scheme, std::int64_t found);
Result<Numbering> number_experts(const Scheme& scheme, std::int64_t found);

}  // namespace ckpt::rules

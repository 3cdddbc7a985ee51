#include <algorithm>
#include <bit>
#include <numeric>
#include <set>

#include "base/sizes.h"
#include "erasure/combination.h"
#include "support/support.h"

namespace ckpt::test {
namespace {

using erasure::Fragment;
using erasure::Stripe;
using erasure::Stripes;
using Sizes = std::vector<std::vector<std::uint64_t>>;

// The geometry counts blocks, so short ones do here.
constexpr std::size_t kShortBlock = 67;

class CodedGroup {
 public:
  CodedGroup(const Sizes& sizes, int parity) : stripes_(sizes, parity), parity_(parity) {
    for (int member = 0; member < std::ssize(sizes); ++member) {
      for (int object = 0; object < std::ssize(sizes[member]); ++object)
        objects_[{member, object}] =
            random_bytes(sizes[member][object] * kShortBlock, member * 100 + object);
      objects_[{member, Fragment::kParity}].resize(stripes_.parity_blocks(member) * kShortBlock);
    }
    for (const Stripe& stripe : stripes_.all()) {
      for (std::size_t at = stripe.fragments.size() - parity; at < stripe.fragments.size(); ++at)
        std::ranges::copy(compute(stripe, at, {}), bytes_at(stripe.fragments[at]));
    }
  }

  // Whether every fragment of those members comes out of the others' as it was.
  testing::AssertionResult recovers(const std::set<int>& lost) {
    for (const Stripe& stripe : stripes_.all()) {
      for (std::size_t at = 0; at < stripe.fragments.size(); ++at) {
        if (!lost.contains(stripe.fragments[at].member)) continue;
        const std::string decoded = compute(stripe, at, lost);
        if (!std::equal(decoded.begin(), decoded.end(), bytes_at(stripe.fragments[at])))
          return testing::AssertionFailure() << "fragment " << at << " differs";
      }
    }
    return testing::AssertionSuccess();
  }

  [[nodiscard]] const std::string& object(int member, int index) const {
    return objects_.at({member, index});
  }

 private:
  char* bytes_at(const Fragment& fragment) {
    return objects_.at({fragment.member, fragment.object}).data() + fragment.block * kShortBlock;
  }

  std::string compute(const Stripe& stripe, std::size_t wanted, const std::set<int>& lost) {
    std::vector<std::size_t> inputs;
    std::vector<const std::byte*> buffers;
    for (std::size_t at = 0; inputs.size() < erasure::inputs_needed(stripe, parity_); ++at) {
      const Fragment& fragment = stripe.fragments.at(at);
      if (fragment.member == Fragment::kNobody || lost.contains(fragment.member)) continue;
      inputs.push_back(at);
      buffers.push_back(reinterpret_cast<const std::byte*>(bytes_at(fragment)));
    }
    std::string out(stripe.blocks * kShortBlock, '\0');
    erasure::Combination(stripe, parity_, wanted, inputs)
        .apply(buffers, reinterpret_cast<std::byte*>(out.data()), out.size());
    return out;
  }

  Stripes stripes_;
  int parity_;
  std::map<std::pair<int, int>, std::string> objects_;
};

std::set<int> members_in(unsigned bits) {
  std::set<int> members;
  for (int member = 0; bits >> member != 0; ++member) {
    if ((bits >> member & 1U) != 0) members.insert(member);
  }
  return members;
}

Sizes random_sizes(std::mt19937& random, std::int64_t members) {
  Sizes sizes(members);
  for (auto& objects : sizes) {
    objects.resize(between(random, 0, 3));
    for (std::uint64_t& blocks : objects)
      blocks = between(random, 1, between(random, 0, 4) == 0 ? 200 : 9);
  }
  return sizes;
}

TEST(Erasure, EveryLossOfTwoOfSixUnevenMembersYieldsIdenticalBytes) {
  CodedGroup group({{}, {1}, {65}, {3, 1, 9}, {20, 20}, {7}}, 2);
  int losses = 0;
  for (unsigned bits = 1; bits < 64; ++bits) {
    if (std::popcount(bits) > 2) continue;
    EXPECT_TRUE(group.recovers(members_in(bits))) << bits;
    ++losses;
  }
  EXPECT_EQ(losses, 6 + 15);
}

// A Vandermonde matrix has losses that it cannot recover in each of these.
TEST(Erasure, WideCodesRecoverTheLossesThatDefeatOtherMatrices) {
  EXPECT_TRUE(CodedGroup(Sizes(18, {9}), 9).recovers({0, 1, 2, 5, 7, 9, 10, 14, 16}));
  CodedGroup group(Sizes(11, {1}), 5);
  for (unsigned bits = 0; bits < 1U << 11; ++bits) {
    if (std::popcount(bits) != 5) continue;
    ASSERT_TRUE(group.recovers(members_in(bits))) << bits;
  }
}

TEST(Erasure, RandomGroupsRecoverAnyLossUpToTheirParity) {
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    const auto members = between(random, 2, 12);
    const int parity = static_cast<int>(between(random, 1, members - 1));
    std::set<int> lost;
    while (std::ssize(lost) < parity)
      lost.insert(static_cast<int>(between(random, 0, members - 1)));
    ASSERT_TRUE(CodedGroup(random_sizes(random, members), parity).recovers(lost)) << round;
  }
}

TEST(Stripes, CoverEachBlockOnceOnDistinctMembersWithTheLeastParity) {
  std::mt19937 random(2);
  for (int round = 0; round < 300; ++round) {
    const auto members = between(random, 2, 10);
    const int parity = static_cast<int>(between(random, 1, members - 1));
    const Sizes sizes = random_sizes(random, members);
    const Stripes stripes(sizes, parity);
    std::set<Fragment> covered;
    for (const Stripe& stripe : stripes.all()) {
      std::set<int> used;
      for (std::size_t at = 0; at < stripe.fragments.size(); ++at) {
        const Fragment& start = stripe.fragments[at];
        if (start.member == Fragment::kNobody) continue;
        ASSERT_TRUE(used.insert(start.member).second);
        for (std::uint64_t row = 0; row < stripe.blocks; ++row) {
          const Fragment block{start.member, start.object, start.block + row};
          ASSERT_TRUE(covered.insert(block).second);
          ASSERT_LT(block.block, start.object == Fragment::kParity
                                     ? stripes.parity_blocks(start.member)
                                     : sizes[start.member][start.object]);
          const Stripes::Place place = stripes.find(block);
          ASSERT_TRUE(place.stripe == &stripe && place.position == at && place.row == row);
        }
      }
    }
    std::uint64_t total = 0;
    std::uint64_t largest = 0;
    for (const auto& objects : sizes) {
      const std::uint64_t own = std::reduce(objects.begin(), objects.end());
      total += own;
      largest = std::max(largest, own);
    }
    ASSERT_EQ(covered.size(),
              total + parity * std::max(largest, divide_up(total, members - parity)));
  }
}

TEST(Stripes, SpreadParityEvenlyOverEqualMembers) {
  const Stripes stripes(Sizes(6, {100, 100}), 2);
  for (int member = 0; member < 6; ++member) EXPECT_EQ(stripes.parity_blocks(member), 100);
}

unsigned char times(unsigned a, unsigned b) {
  unsigned product = 0;
  for (; b != 0; b >>= 1, a = a << 1 ^ ((a & 0x80U) != 0 ? 0x11dU : 0)) product ^= (b & 1U) * a;
  return static_cast<unsigned char>(product);
}

// Disks hold these, so they must never change. docs/format.md has this example.
TEST(Stripes, PlacementAndParityAreAsTheFormatSays) {
  const Sizes sizes = {{3}, {1, 1}, {}, {2}};
  std::string text;
  const Stripes stripes(sizes, 2);
  for (const Stripe& stripe : stripes.all()) {
    text += std::to_string(stripe.blocks) + ":";
    for (const Fragment& f : stripe.fragments) {
      text += f.member == Fragment::kNobody
                  ? " -"
                  : " " + std::to_string(f.member) +
                        (f.object == Fragment::kParity ? "p" : "." + std::to_string(f.object)) +
                        "@" + std::to_string(f.block);
    }
    text += "\n";
  }
  EXPECT_EQ(text,
            "1: 0.0@0 1.1@0 2p@0 3p@0\n"
            "2: 0.0@1 3.0@0 1p@0 2p@1\n"
            "1: 1.0@0 - 0p@0 3p@1\n");

  const auto inverse = [](unsigned a) {
    unsigned b = 1;
    while (times(a, b) != 1) ++b;
    return b;
  };
  const CodedGroup group(sizes, 2);
  for (const int position : {2, 3}) {
    for (std::size_t i = 0; i < kShortBlock; ++i) {
      const auto byte = [&](int member, int object) {
        return static_cast<unsigned char>(group.object(member, object)[i]);
      };
      ASSERT_EQ(byte(position, Fragment::kParity),
                times(inverse(position), byte(0, 0)) ^ times(inverse(position ^ 1), byte(1, 1)));
    }
  }
}

}  // namespace
}  // namespace ckpt::test

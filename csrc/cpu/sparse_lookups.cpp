#include "launch/sparse_lookups.h"

#include <array>
#include <bit>
#include <numeric>
#include <utility>

namespace toc::sparse {
namespace {

// The counters of a digit, and the lines that it scatters to, stay in the cache.
constexpr int kDigitBits = 8;

struct Pairs {
  uint32_t* keys;
  int* positions;
};

void sort_by_digit(const Pairs& from, const Pairs& to, int size, int shift) {
  const auto digit = [&](int i) { return from.keys[i] >> shift & ((1U << kDigitBits) - 1); };
  std::array<int, 1 << kDigitBits> places{};
  for (int i = 0; i < size; ++i) ++places[digit(i)];
  std::exclusive_scan(places.begin(), places.end(), places.begin(), 0);
  for (int i = 0; i < size; ++i) {
    const int place = places[digit(i)]++;
    to.keys[place] = from.keys[i];
    to.positions[place] = from.positions[i];
  }
}

}  // namespace

std::optional<BadLookup> find_bad_lookup(std::span<const Lookups> tables) {
  for (const Lookups& lookups : tables) {
    for (int i = 0; i < lookups.size; ++i) {
      if (lookups.is_bad(i)) return lookups.as_bad(i);
    }
  }
  return std::nullopt;
}

// A radix sort, since std::sort would take as long as the update.
Sorted sort_lookups(const Context& /*context*/, std::span<const Lookups> tables,
                    const Allocate& allocate) {
  Sorted sorted = extent_of(tables);
  const int64_t size = sorted.size;
  auto* keys = static_cast<uint32_t*>(allocate(2 * size * int64_t{sizeof(uint32_t) + sizeof(int)}));
  auto* positions = reinterpret_cast<int*>(keys + 2 * size);
  Pairs pairs{keys, positions};
  Pairs spare{keys + size, positions + size};

  for (const Lookups& lookups : tables) {
    for (int i = 0; i < lookups.size; ++i) keys[lookups.first_position + i] = lookups.key(i);
  }
  std::iota(positions, positions + size, 0);
  for (int shift = 0; std::cmp_less(shift, std::bit_width(sorted.bad_key)); shift += kDigitBits) {
    sort_by_digit(pairs, spare, sorted.size, shift);
    std::swap(pairs, spare);
  }
  sorted.keys = pairs.keys;
  sorted.positions = pairs.positions;
  return sorted;
}

}  // namespace toc::sparse

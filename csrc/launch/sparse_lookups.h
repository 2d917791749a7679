// The row indices of a sparse step: their check, and the sort that brings duplicates together.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "launch/allocate.h"
#include "launch/launchers.h"

namespace toc::sparse {

inline constexpr int64_t kPaddingIndex = -1;
// For all tables of a call together. Sorting wider keys would take twice as long.
inline constexpr int64_t kMostKeys = UINT32_MAX - 1;
inline constexpr int64_t kMostLookups = int64_t{1} << 30;

struct IntegerList {
  const void* data = nullptr;
  int64_t stride = 0;
  bool wide = false;

  TOC_INLINE int64_t operator[](int64_t i) const {
    return wide ? read(static_cast<const int64_t*>(data) + i * stride)
                : read(static_cast<const int32_t*>(data) + i * stride);
  }
};

struct BadLookup {
  int64_t table;
  int64_t rows;
  int64_t position;
  int64_t index;
  int64_t count;
};

// One table's lookups. All tables of a call share one sort, in which each has a range of keys (its
// rows, then one for padding) and so keeps its range of positions.
struct Lookups {
  IntegerList indices;
  IntegerList counts;  // Optional.
  int64_t table;       // Among the call's parameters.
  int64_t rows;
  int size;
  int first_position;
  uint32_t first_key;

  [[nodiscard]] TOC_INLINE bool has_counts() const { return counts.data != nullptr; }
  [[nodiscard]] TOC_INLINE int64_t count(int i) const { return has_counts() ? counts[i] : 1; }
  [[nodiscard]] TOC_INLINE uint32_t padding_key() const {
    return static_cast<uint32_t>(first_key + rows);
  }

  [[nodiscard]] TOC_INLINE bool is_bad(int i) const {
    const int64_t index = indices[i];
    return index != kPaddingIndex && (index < 0 || index >= rows || count(i) < 1);
  }

  [[nodiscard]] TOC_INLINE BadLookup as_bad(int i) const {
    return {.table = table, .rows = rows, .position = i, .index = indices[i], .count = count(i)};
  }

  [[nodiscard]] TOC_INLINE uint32_t key(int i) const {
    const int64_t index = indices[i];
    return index == kPaddingIndex ? padding_key() : static_cast<uint32_t>(first_key + index);
  }
};

struct Report;

// The call's lookups by key, and by position where keys are equal. An entry is a place in this
// order, and a run is the entries of one row.
struct Sorted {
  const uint32_t* keys = nullptr;
  const int* positions = nullptr;
  int size = 0;
  uint32_t bad_key = 0;      // Above all others.
  Report* report = nullptr;  // CUDA

  // Then the call must change nothing.
  [[nodiscard]] TOC_INLINE bool has_bad_lookup() const {
    return size > 0 && keys[size - 1] == bad_key;
  }
};

// One table's part of the order, with entries and positions counted from its first.
struct Entries {
  Lookups lookups;
  Sorted sorted;

  [[nodiscard]] TOC_INLINE int size() const { return lookups.size; }
  [[nodiscard]] TOC_INLINE uint32_t key(int entry) const {
    return sorted.keys[lookups.first_position + entry];
  }
  [[nodiscard]] TOC_INLINE uint32_t row(int entry) const { return key(entry) - lookups.first_key; }
  [[nodiscard]] TOC_INLINE int position(int entry) const {
    return sorted.positions[lookups.first_position + entry] - lookups.first_position;
  }
  [[nodiscard]] TOC_INLINE bool is_padding(int entry) const {
    return key(entry) == lookups.padding_key();
  }
  [[nodiscard]] TOC_INLINE bool begins_run(int entry) const {
    return !is_padding(entry) && (entry == 0 || row(entry - 1) != row(entry));
  }

  // Most runs are short, so the search gallops away from the start before it bisects.
  [[nodiscard]] TOC_INLINE int end_of_run(int begin) const {
    const auto in_run = [&](int entry) { return entry < size() && row(entry) == row(begin); };
    int last = begin;
    int step = 1;
    for (; in_run(last + step); step *= 2) last += step;
    for (step /= 2; step > 0; step /= 2) last += in_run(last + step) ? step : 0;
    return last + 1;
  }
};

// The CPU searches these lookups. CUDA cannot without waiting, so it hands over, once, what the
// kernels of an earlier call have found.
std::optional<BadLookup> find_bad_lookup(std::span<const Lookups> tables);

// Call find_bad_lookup first.
Sorted sort_lookups(const Context& context, std::span<const Lookups> tables,
                    const Allocate& allocate);

// The sizes of a sort, before it has any memory.
inline Sorted extent_of(std::span<const Lookups> tables) {
  const Lookups& last = tables.back();
  return {.size = last.first_position + last.size, .bad_key = last.padding_key() + 1};
}

}  // namespace toc::sparse

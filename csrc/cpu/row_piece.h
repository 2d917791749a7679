// How the CPU cuts rows into pieces, and copies a piece between its tensors and a tile.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/lanes.h"
#include "launch/rows.h"

namespace toc::cpu {

inline constexpr int kMostWidth = 256;
// A row of up to this many items is read only once. The tile then still fits the L2 cache.
inline constexpr int kTileItems = 1 << 14;
// Short rows are taken in tiles of about this size, which fit the L1 cache.
inline constexpr int kShortTileItems = 1 << 11;

// Some positions of some consecutive rows.
struct Piece {
  const Task<Rows>* task;
  const Dim<Rows::kCount>* dims;
  // The tile holds one row after another, and vectors run along them. Otherwise it has a column for
  // each row, and vectors run across.
  bool along;
  int width;  // `rows`, rounded up to a multiple of kLanes.
  int rows;
  int length;
  int64_t first_row = 0;
  int64_t first_position = 0;

  // The largest piece of a task.
  static Piece plan(const Task<Rows>& task, const Dim<Rows::kCount>* dims) {
    const int64_t length = task.per_tensor.size;
    const int64_t interleaved = interleaved_rows(task, dims);
    // Along a row, each pass ends in a sum over the lanes. Across rows, lanes may be left empty.
    const bool along =
        task.numel < kLanes / 2 || (interleaved < kLanes / 2 && length / 2 >= kLanes);
    // Interleaved rows are read in runs of several cache lines.
    const int64_t wanted = std::max(kShortTileItems / length, std::min<int64_t>(interleaved, 128));
    const int rows = clipped(std::min(along ? wanted : round_up(wanted), task.numel), kMostWidth);
    const int width = static_cast<int>(round_up(rows));
    return {&task, dims, along, width, rows, clipped(length, kTileItems / (along ? rows : width))};
  }

  [[nodiscard]] int64_t strips() const { return ceil_div(task->numel, rows); }
  [[nodiscard]] int64_t parts() const { return ceil_div(task->per_tensor.size, length); }

  // One of the pieces of a plan.
  [[nodiscard]] Piece at(int64_t strip, int64_t part) const {
    Piece piece = *this;
    piece.first_row = strip * rows;
    piece.first_position = part * length;
    piece.rows = clipped(task->numel - piece.first_row, rows);
    piece.length = clipped(task->per_tensor.size - piece.first_position, length);
    return piece;
  }

  [[nodiscard]] int size() const { return length * (along ? rows : width); }

  // The operand's own memory if it is laid out as the tile, and else `buffer`.
  template <class Value>
  Value* place(Rows::Role role, Value* buffer) const {
    const bool adjoin = rows == 1 || (task->rank == 1 && dims->strides[role] == length);
    if (!along || !adjoin || task->per_tensor.strides[role] != 1) return buffer;
    auto* data = start<Value>(role, first_row);
    return is_aligned(data, sizeof(Value)) ? data : buffer;
  }

  template <class Value>
  Value* read(Rows::Role role, Value* buffer) const {
    Value* values = place(role, buffer);
    if (values == buffer) copy</*kToTile=*/true>(role, buffer);
    return values;
  }

  template <class Value>
  void write(Rows::Role role, Value* values) const {
    if (values != place<Value>(role, nullptr)) copy</*kToTile=*/false>(role, values);
  }

 private:
  static int clipped(int64_t count, int most) {
    return static_cast<int>(std::min<int64_t>(count, most));
  }

  static int64_t round_up(int64_t rows) { return ceil_div(rows, kLanes) * kLanes; }

  template <class Value>
  [[nodiscard]] Value* start(Rows::Role role, int64_t row) const {
    int64_t offsets[Rows::kCount];
    locate_row(*task, dims, row, offsets);
    return static_cast<Value*>(task->data[role]) + offsets[role] +
           first_position * task->per_tensor.strides[role];
  }

  // The tensor's memory need not be aligned.
  template <bool kToTile, class Value>
  static void copy_run(Value* tile, Value* memory, int64_t stride, int count) {
    const auto move = [](void* in_tile, void* in_memory, size_t bytes) {
      std::memcpy(kToTile ? in_tile : in_memory, kToTile ? in_memory : in_tile, bytes);
    };
    if (stride == 1 && count >= kLanes) return move(tile, memory, count * sizeof(Value));
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) move(tile + i, memory + i * stride, sizeof(Value));
  }

  // It gains nothing from wider vectors, so one copy of it serves every rule.
  template <bool kToTile, class Value>
  [[gnu::noinline]] void copy(Rows::Role role, Value* tile) const {
    const int64_t step = task->per_tensor.strides[role];
    if (along) {
      for (int row = 0; row < rows; ++row, tile += length) {
        copy_run<kToTile>(tile, start<Value>(role, first_row + row), step, length);
      }
      return;
    }
    // Lanes without a row hold zeros, so that nothing depends on the tile before.
    if (kToTile && rows < width) std::memset(static_cast<void*>(tile), 0, size() * sizeof(Value));
    const int64_t run = task->rank == 0 ? task->numel : dims->size;
    const int64_t row_step = task->rank == 0 ? 1 : dims->strides[role];
    for (int done = 0; done < rows;) {
      const int count = clipped(run - (first_row + done) % run, rows - done);
      auto* memory = start<Value>(role, first_row + done);
      for (int position = 0; position < length; ++position) {
        copy_run<kToTile>(tile + position * width + done, memory + position * step, row_step,
                          count);
      }
      done += count;
    }
  }
};

}  // namespace toc::cpu

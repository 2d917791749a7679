// A piece of some rows, held as items in buffers that stay in the cache, and its way in and out.
#pragma once

#include <memory>

#include "cpu/halves.h"
#include "cpu/isa.h"
#include "cpu/row_piece.h"
#include "cpu/row_prefetch.h"
#include "rules/elementary.h"

namespace toc::cpu {

template <class Real>
struct alignas(64) Tile {
  // Vectors may run past the last item. The padding also keeps the arrays in different cache sets.
  static constexpr int kLength = kTileItems + 13 * kLanes;

  Real weights[kLength];
  Real moves[kLength];
  Real results[kLength];
  Real settled[kLength];
  Real spare[kLength];
  RowPrefetcher next;

  // It is too large for the stack.
  static Tile& of_this_thread() {
    thread_local const auto kTile = std::make_unique<Tile>();
    return *kTile;
  }
};

// Sets the weights and the moves. A piece's first load also advances the momentum.
template <class Storage, class Options, class Real>
void load_tile(const Options& options, const Piece& piece, bool first, Tile<Real>& tile) {
  using T = Storage::Stored;
  tile.next.template aim<T>(piece);
  vectorised([&] {
    const Storage storage(options, static_cast<Real>(piece.task->per_tensor.size));
    const int count = piece.size();
    Real* weights = tile.weights;
    Real* moves = tile.moves;
    const bool has_buffer = piece.task->data[Rows::kBuffer] != nullptr;
    const bool needs_grad = first || !has_buffer;
    const T* params = piece.read(Rows::kParam, reinterpret_cast<T*>(tile.results));
    const T* grads =
        needs_grad ? piece.read(Rows::kGrad, reinterpret_cast<T*>(tile.spare)) : params;
    const Real* compensations = kIs16Bit<T> ? piece.read(Rows::kCompensation, weights) : weights;
    Real* buffers = has_buffer ? piece.read(Rows::kBuffer, moves) : moves;
    const auto load = [&](int at, int size, auto* held_params, auto* held_grads) {
#pragma omp simd
      for (int i = 0; i < size; ++i) {
        const Real x = storage.weight(held_params[i], compensations[at + i]);
        const Real direction = storage.descent.direction(x, widen(held_grads[i]), buffers[at + i]);
        weights[at + i] = x;
        buffers[at + i] = choose(needs_grad, direction, buffers[at + i]);
      }
    };
    for_each_run(count, load, params, grads);
    if (has_buffer && first) piece.write(Rows::kBuffer, buffers);
#pragma omp simd
    for (int i = 0; i < count; ++i) moves[i] = storage.descent.move(buffers[i]);
  });
}

// Writes the results to the parameter.
template <class Storage, class Options, class Real>
void store_tile(const Options& options, const Piece& piece, Tile<Real>& tile) {
  using T = Storage::Stored;
  vectorised([&] {
    const Storage storage(options, static_cast<Real>(piece.task->per_tensor.size));
    const int count = piece.size();
    const Real* results = tile.results;
    T* params = piece.place(Rows::kParam, reinterpret_cast<T*>(tile.spare));
    Real* compensations = kIs16Bit<T> ? piece.place(Rows::kCompensation, tile.moves) : tile.moves;
    const auto store = [&](int at, int size, auto* held) {
#pragma omp simd
      for (int i = 0; i < size; ++i) storage.store(results[at + i], held[i], compensations[at + i]);
    };
    for_each_run(count, store, params);
    piece.write(Rows::kParam, params);
    if constexpr (kIs16Bit<T>) piece.write(Rows::kCompensation, compensations);
  });
}

}  // namespace toc::cpu

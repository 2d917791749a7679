// The two passes over a layer's weight matrix, which each back end defines. All arrays are
// row-major.
#pragma once

#include "launch/launchers.h"
#include "rules/delta.h"

namespace toc::delta {

// A gradient as output_gradsᵀ·inputs, with a row of each for every sample.
template <class T>
struct Factors {
  T* output_grads;
  T* inputs;
  int rows;
};

template <class T>
struct Update {
  using Real = RealOf<T>;

  // One outer product of the blended gradient.
  struct Term {
    const T* output_grads;
    const T* inputs;
    Real weight;
  };

  int64_t outputs;
  int64_t inputs;
  T* weight;
  float* compensation;  // For a 16-bit weight.
  Factors<T> current;
  Factors<T> previous;   // Its rows are the room that there is.
  float* previous_rows;  // In use. A graph may be replayed after a step with another batch size.
  DeltaRule<T>::Options options;

  [[nodiscard]] TOC_INLINE int terms() const {
    const float used = options.momentum != 0 && *previous_rows > 0 ? *previous_rows : 0;
    return current.rows + static_cast<int>(at_most(used, static_cast<float>(previous.rows)));
  }

  [[nodiscard]] TOC_INLINE Term term(int index) const {
    const bool is_current = index < current.rows;
    const int row = is_current ? index : index - current.rows;
    return {(is_current ? current.output_grads : previous.output_grads) + row * outputs,
            (is_current ? current.inputs : previous.inputs) + row * inputs,
            is_current ? 1 : options.momentum};
  }
};

// Moves the weight, and then keeps the current factors as the previous ones.
template <class T>
void update(const Context& context, const Update<T>& job);

template <class T>
struct Forward {
  int64_t rows;
  int64_t outputs;
  int64_t inputs;
  const T* input;
  const T* weight;
  const T* bias;  // Or null.
  T* output;
  Activation activation;

  TOC_INLINE void finish(int64_t row, int64_t column, RealOf<T> product) const {
    const RealOf<T> shift = bias != nullptr ? widen(bias[column]) : 0;
    output[row * outputs + column] = narrow<T>(activate(activation, product + shift));
  }
};

template <class T>
void forward(const Context& context, const Forward<T>& job);

}  // namespace toc::delta

#define TOC_INSTANTIATE_DELTA(function, Job)                    \
  template void function(const Context&, const Job<float>&);    \
  template void function(const Context&, const Job<double>&);   \
  template void function(const Context&, const Job<BFloat16>&); \
  template void function(const Context&, const Job<Half>&);

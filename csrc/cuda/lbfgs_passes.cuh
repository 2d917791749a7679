// One thread's part in each of the two passes over the history.
#pragma once

#include "cuda/wide.cuh"
#include "launch/lbfgs.h"

namespace toc::lbfgs {

template <class Real>
constexpr int kWidth = 16 / sizeof(Real);

template <class T, class Real>
using Packed = cuda::Wide<T, kWidth<Real>>;

template <class Real, class T>
__device__ Packed<T, Real>& pack_at(T* vector, int64_t pack) {
  return reinterpret_cast<Packed<T, Real>*>(vector)[pack];
}

// Most GPUs convert to double as slowly as they multiply in it: at 1/64 of the float rate. Shifting
// a float's bits into place gives its value times 2^-896 exactly, and the other factor makes up for
// it.
template <class Real>
constexpr double kExpansion = std::is_same_v<Real, float> ? 0x1p896 : 1;

template <class Real, class Stored>
__device__ double shrunk(Stored value) {
  if constexpr (std::is_same_v<Real, float>) {
    const int bits = __float_as_int(widen(value));
    return __hiloint2double((bits >> 3) & 0x8fffffff, bits << 29);
  } else {
    return widen(value);
  }
}

// The packs of the pair that the plan adds, as they are stored.
template <class Real, class Stored>
class NewPair {
 public:
  __device__ NewPair(const Vectors<Real>& vectors, const Machine& machine)
      : vectors_(vectors),
        latest_(index_of(machine.latest, 1)),
        s_factor_(1 / machine.s_scale),
        y_factor_(1 / machine.y_scale) {}

  __device__ Packed<Stored, Real> s(int64_t pack) const {
    return difference(kPoint, pack, s_factor_);
  }
  __device__ Packed<Stored, Real> y(int64_t pack) const {
    return difference(kGradient, pack, y_factor_);
  }

 private:
  __device__ Packed<Stored, Real> difference(VectorIndex index, int64_t pack, double factor) const {
    const auto now = pack_at<Real>(vectors_.get(latest_, index), pack);
    const auto before = pack_at<Real>(vectors_.get(1 - latest_, index), pack);
    Packed<Stored, Real> result;
#pragma unroll
    for (int i = 0; i < kWidth<Real>; ++i) {
      result.values[i] = to_history<Stored>(now.values[i], before.values[i], factor);
    }
    return result;
  }

  const Vectors<Real>& vectors_;
  int latest_;
  double s_factor_;
  double y_factor_;
};

// The first pass, for the group that begins `first` pairs before the newest, which is stored on the
// way. `pair(row)` is that row of the group. It takes every `stride`th pack, from `begin`.
template <class Real, class Stored, int kGroup, class Pair>
__device__ __forceinline__ void multiply_group(const Vectors<Real>& vectors, const Machine& machine,
                                               int count, int first, const Pair& pair,
                                               int64_t begin, int64_t stride,
                                               double (&sums)[kGroup * kProductCount]) {
  const bool stores = machine.new_pair != 0 && first == 0;
  const int latest = index_of(machine.latest, 1);
  const NewPair<Real, Stored> made(vectors, machine);
  const int64_t packs = vectors.length / kWidth<Real>;

  for (int64_t pack = begin; pack < packs; pack += stride) {
    Packed<Stored, Real> s[kGroup] = {};
    Packed<Stored, Real> y[kGroup] = {};
#pragma unroll
    for (int row = 0; row < kGroup; ++row) {
      if (first + row < count && !(stores && row == 0)) {
        s[row] = pack_at<Real>(pair(row), pack);
        y[row] = pack_at<Real>(pair(row), packs + pack);
      }
    }
    const auto g = pack_at<Real>(vectors.get(latest, kGradient), pack);
    const auto y_new = made.y(pack);
    if (stores) {
      pack_at<Real>(pair(0), pack) = s[0] = made.s(pack);
      pack_at<Real>(pair(0), packs + pack) = y[0] = y_new;
    }
#pragma unroll
    for (int i = 0; i < kWidth<Real>; ++i) {
      const double g_value = kExpansion<Real> * g.values[i];
      const double y_new_value = kExpansion<Real> * widen(y_new.values[i]);
#pragma unroll
      for (int row = 0; row < kGroup; ++row) {
        const double s_value = shrunk<Real>(s[row].values[i]);
        const double y_value = shrunk<Real>(y[row].values[i]);
        double* products = sums + row * kProductCount;
        products[kSg] += s_value * g_value;
        products[kYg] += y_value * g_value;
        products[kSyNew] += s_value * y_new_value;
        products[kYyNew] += y_value * y_new_value;
      }
    }
  }
}

// The second pass, for one pack of the direction.
template <class Real, class Stored>
class Combination {
 public:
  __device__ Combination(const Vectors<Real>& vectors, const Machine& machine, int64_t pack)
      : packs_(vectors.length / kWidth<Real>),
        pack_(pack),
        gradient_(pack_at<Real>(vectors.get(index_of(machine.latest, 1), kGradient), pack)) {}

  template <int kPairsInFlight, class Pair>
  __device__ __forceinline__ void add(int count, const Pair& pair, const Term* terms) {
    for (int row = 0; row < count; row += kPairsInFlight) {
      Packed<Stored, Real> s[kPairsInFlight];
      Packed<Stored, Real> y[kPairsInFlight];
#pragma unroll
      for (int k = 0; k < kPairsInFlight; ++k) {
        if (row + k >= count) break;
        s[k] = pack_at<Real>(pair(row + k), pack_);
        y[k] = pack_at<Real>(pair(row + k), packs_ + pack_);
      }
#pragma unroll
      for (int k = 0; k < kPairsInFlight; ++k) {
        if (row + k >= count) break;
#pragma unroll
        for (int i = 0; i < kWidth<Real>; ++i) {
          sums_[i] += terms[row + k].s * shrunk<Real>(s[k].values[i]);
          sums_[i] += terms[row + k].y * shrunk<Real>(y[k].values[i]);
        }
      }
    }
  }

  // What `add` takes for a term.
  static __device__ Term expanded(Term term) {
    return {kExpansion<Real> * term.s, kExpansion<Real> * term.y};
  }

  __device__ void store(const Vectors<Real>& vectors, double gamma) const {
    Packed<Real, Real> direction;
#pragma unroll
    for (int i = 0; i < kWidth<Real>; ++i) {
      direction.values[i] = static_cast<Real>(sums_[i] - gamma * gradient_.values[i]);
    }
    pack_at<Real>(vectors.get(0, kDirection), pack_) = direction;
  }

 private:
  int64_t packs_;
  int64_t pack_;
  Packed<Real, Real> gradient_;
  double sums_[kWidth<Real>] = {};
};

}  // namespace toc::lbfgs

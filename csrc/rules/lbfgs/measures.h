// What one pass over an evaluated point finds out. Here g is the gradient and d the direction, and
// s and y are the changes of the parameters and of the gradient since the accepted point.
#pragma once

#include <cstdint>

#include "rules/numeric.h"

namespace toc::lbfgs {

enum Measure : uint8_t {
  // Sums.
  kSlope,       // g·d
  kStartSlope,  // g·d for the accepted point's gradient
  kPredicted,   // g·s for the accepted point's gradient
  kSy,
  kSs,
  kYy,
  kGg,
  kGradSum,      // Σ|g|
  kSensitivity,  // Σ|g|·(|θ| + 1)
  kJump,         // The part of sᵀy that is the pseudo-gradient's jump on reaching a wall.
  kPenalty,
  // Maxima.
  kGradMax,
  kStepMax,
  kChangeMax,  // max|y|
  kParamMax,
  kRelativeStep,  // max |s| / (|θ| + the typical size)
  kFineStep,      // The same with a far smaller typical size.
  kWall,          // 1 / the step at which the path met its first wall, or 0.
  kMeasureCount,
};

struct Measures {
  static constexpr int kTotals = kMeasureCount;
  static constexpr int kSums = kGradMax;
};

// Whether a pair's curvature stands out from the rounding of its products.
TOC_INLINE bool has_curvature(double sy, double ss, double yy) {
  return sy > 1e-15 * std::sqrt(ss) * std::sqrt(yy);
}

}  // namespace toc::lbfgs

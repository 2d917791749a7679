// Adadelta's hyperparameters, checked once for the dense op and the sparse one.
#pragma once

#include "ops/options.h"
#include "rules/adadelta.h"

namespace toc {

class AdadeltaOptions {
 public:
  AdadeltaOptions(const Call& call, double lr, const std::optional<Tensor>& lr_tensor, double rho,
                  double eps, double weight_decay, bool maximize)
      : lr_(Override::non_negative(call, "lr", lr, lr_tensor)),
        rho_(rho),
        eps_(eps),
        weight_decay_(weight_decay),
        maximize_(maximize) {
    require_fraction(call.name("rho"), rho);
    require_non_negative(call.name("eps"), eps);
    require_non_negative(call.name("weight_decay"), weight_decay);
  }

  template <class T>
  [[nodiscard]] Adadelta<T>::Options for_rule() const {
    using Real = RealOf<T>;
    return {.lr = lr_.scalar<Real>(),
            .rho = static_cast<Real>(rho_),
            .one_minus_rho = static_cast<Real>(1 - rho_),
            .eps = static_cast<Real>(eps_),
            .weight_decay = static_cast<Real>(weight_decay_),
            .grad_sign = static_cast<Real>(maximize_ ? -1 : 1)};
  }

 private:
  Override lr_;
  double rho_;
  double eps_;
  double weight_decay_;
  bool maximize_;
};

}  // namespace toc

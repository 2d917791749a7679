// The arguments that only the sparse ops have, checked and put into the launchers' terms.
#pragma once

#include "launch/sparse_rows.h"
#include "ops/call.h"

namespace toc::sparse {

// The elements of a row must be evenly spaced, as those of any real matrix are.
Matrix rows_of(const View& view, const Name& name);

// A table with the shape of `view`, and no operands yet.
Table table_like(const View& view, const Name& name);

// One float64 vector for each parameter.
Views decay_logs(Call& call, const Tensors& tensors);
DecayLog decay_log_in(const View& view);

// The indices into each parameter, and what comes with each index.
class LookupLists {
 public:
  LookupLists(Call& call, const Tensors& indices);

  void add_counts(const Tensors& counts);
  Views add_gradients(const Tensors& grads);

  // One for each of the call's positions. It raises for a bad lookup that is known by now.
  [[nodiscard]] Vector<Lookups> checked() const;

 private:
  Views add_integers(const char* argument, const Tensors& tensors);
  [[noreturn]] void fail(const BadLookup& bad) const;

  Call& call_;
  Views indices_;
  Views counts_;
};

}  // namespace toc::sparse

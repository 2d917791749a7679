// The ops' signatures. torch_optim_cuda/functional.py documents the arguments.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY(torch_optim_cuda, library) {
  library.def(
      "adadelta_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] square_avgs, "
      "Tensor(c!)[] acc_deltas, Tensor(d!)[] compensations, Tensor(e!)[] steps, Tensor? layout, "
      "int[] rows, float lr, Tensor? lr_tensor, float rho, float eps, float weight_decay, "
      "bool maximize) -> ()");
  library.def(
      "adahessian_(Tensor(a!)[] params, Tensor[] grads, Tensor[] curvatures, "
      "Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_hessian_diag_sqs, Tensor(d!)[] compensations, "
      "Tensor(e!)[] steps, Tensor(f!)[] hessian_steps, Tensor? layout, int[] rows, float lr, "
      "Tensor? lr_tensor, float beta1, Tensor? beta1_tensor, float beta2, float eps, "
      "float weight_decay, float hessian_power, int? block, float max_update, "
      "bool bias_correction, bool maximize, bool skip_non_finite, float? delta, int[] precisions) "
      "-> ()");
  library.def(
      "fill_probe_(Tensor(a!)[] probes, int seed, Tensor draw, int sample, int[] streams, "
      "float size) -> ()");
  library.def(
      "perturb_(Tensor(a!)[] params, Tensor(b!)[] saved, int seed, Tensor draw, int sample, "
      "int[] streams, float delta, int[] precisions) -> ()");
  library.def("restore_(Tensor(a!)[] params, Tensor[] saved) -> ()");
  library.def(
      "add_curvature_(Tensor(a!)[] sums, Tensor[] params, Tensor[] curvatures, Tensor[] grads, "
      "int seed, Tensor draw, int sample, int[] streams, float? delta, int[] precisions, "
      "float weight) -> ()");
  library.def(
      "lbfgs_advance_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!) vectors, Tensor(c!) machine, "
      "Tensor(d!)[] history, Tensor(e!) gram, Tensor(f!) scales, Tensor(g!)? report, "
      "float loss, Tensor? loss_tensor, "
      "float loss_epsilon, int phase, bool move, float lr, int max_iter, int? max_eval, "
      "float? tolerance_grad, float? tolerance_change, bool line_search, bool maximize) -> ()");
  library.def("lbfgs_move_(Tensor(a!)[] params, Tensor vectors, Tensor machine) -> ()");
  library.def("find_overlap(Tensor[] params) -> int[]");
}

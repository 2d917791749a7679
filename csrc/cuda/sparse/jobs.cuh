// Runs a kernel for many embedding tables in one launch, through the multi-tensor launcher's table.
#pragma once

#include "cuda/table.cuh"

namespace toc::sparse {

using cuda::kThreads;

// A Kernel has the types Options and Job, and `run(options, job, block)` on the device.
template <class Kernel>
class Jobs {
 public:
  void add(const Kernel::Job& job, int64_t blocks) {
    // nvcc 12.1 garbles designators here.
    if (blocks > 0) batch_.tasks.push_back({{}, job, blocks, 0, 0});
  }

  void launch(const Context& context, const Kernel::Options& options) const {
    cuda::launch<AsRule>(context, options, batch_);
  }

  struct AsRule {
    using Operands = OperandList<Read<char>>;  // Unused: the job has the addresses.
    using Options = Kernel::Options;
    using PerTensor = Kernel::Job;

    static int64_t tiles(const Task<AsRule>& task, const Dim<1>* /*dims*/) { return task.numel; }

    static __device__ __forceinline__ void run(const Options& options, const Task<AsRule>& task,
                                               const Dim<1>* /*dims*/, int64_t block) {
      Kernel::run(options, task.per_tensor, block);
    }
  };

 private:
  Batch<AsRule> batch_;
};

}  // namespace toc::sparse

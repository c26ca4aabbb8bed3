include "mlir/Pass/PassBase.td"

def AssembleKernels : Pass<"raddle-assemble-kernels", "::mlir::ModuleOp"> {
  let summary = "Replace each `gpu.module` by a `gpu.binary` of PTX, and a cubin if possible";
  let description = [{
    Kernels are compiled in parallel. Where no `ptxas` is found, the driver compiles
    the PTX when the module is first called.
  }];
  let options = [Option<"cubin", "cubin", "bool", "true", "Run ptxas, if there is one">];
  let dependentDialects = ["::mlir::gpu::GPUDialect", "::mlir::NVVM::NVVMDialect"];
}

def ScheduleForCPU : Pass<"raddle-schedule-for-cpu", "::mlir::ModuleOp"> {
  let summary = "Give each kernel a GPU's schedule but no producer, so that the CPU can run it";
  let description = [{
    Runs that target's scheduling passes up to `-rtile-split-roles`, before which a
    kernel is still sequential. The CPU takes kernels that those passes refuse, such as
    one that reads what it stores. Such a kernel stays as it is, and a remark says why.
  }];
  let options = [Option<"target", "target", "std::string", "\"sm_90a\"", "sm_90a or sm_80">];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::scf::SCFDialect"];
}

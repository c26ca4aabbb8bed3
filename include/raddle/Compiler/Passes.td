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

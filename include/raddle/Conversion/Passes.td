include "mlir/Pass/PassBase.td"

def ConvertRaddleToTile : Pass<"convert-raddle-to-tile", "::mlir::ModuleOp"> {
  let summary = "Turn each graph into kernels and a host function";
  let description = [{
    Needs the plans of `-raddle-route`. Results become output arguments, and other
    intermediates go in the workspace, each until its last use. Softmax weights are rounded to the inputs'
    type before they multiply `v`; all else is computed in f32, or in f64 if the inputs are f64.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::math::MathDialect",
                           "::mlir::scf::SCFDialect", "::raddle::tile::TileDialect"];
}

def ConvertTileToGPU : Pass<"convert-tile-to-gpu", "::mlir::ModuleOp"> {
  let summary = "Lower scheduled kernels to `gpu` and `nvvm`";
  let description = [{
    Each kernel becomes a `gpu.module`, and each launch a `gpu.launch_func`. In f32, `exp`,
    `exp2` and division use the hardware's approximations, which are good to 2 ulp. Beside
    dots of 16 bits so does `tanh`, to a relative error of 2^-11 or better. Dots of f32 and
    f64 are fused multiply-adds.
  }];
  let options = [
    Option<"trapOnStall", "trap-on-stall", "bool", "false",
           "Trap when a ring is waited on for two seconds">,
    Option<"target", "target", "std::string", "\"sm_90a\"", "sm_90a or sm_80">
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::gpu::GPUDialect",
                           "::mlir::LLVM::LLVMDialect", "::mlir::math::MathDialect",
                           "::mlir::NVVM::NVVMDialect", "::mlir::scf::SCFDialect"];
}

def ConvertTileToCPU : Pass<"convert-tile-to-cpu", "::mlir::ModuleOp"> {
  let summary = "Lower kernels without a producer to loops on vectors";
  let description = [{
    Each kernel becomes a function of one work item, and each launch an
    `rtile.parallel`. Dots use fused multiply-adds in f32.

    A kernel may have a GPU's schedule, if its producer is absent or empty. It then runs
    so that the schedule's mistakes show. A dot reads its stages only when it is waited
    for, and a release fills its stage with NaN, or for integers sets all bits. Every
    stage of a work item holds NaN if the item pushes to a stage that is not free,
    acquires one that was not pushed, releases one twice, or ends with one in use.
    Turns do nothing.
  }];
  let options = [
    Option<"accumulators", "accumulators", "int64_t", "16",
           "How many 16-lane vectors a dot may keep in registers">
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::LLVM::LLVMDialect",
                           "::mlir::math::MathDialect", "::mlir::scf::SCFDialect",
                           "::mlir::vector::VectorDialect"];
}

def ConvertHostToLLVM : Pass<"convert-host-to-llvm", "::mlir::ModuleOp"> {
  let summary = "Lower host functions to calls of the runtime, and build the module's table";
  let description = [{
    Each host function becomes two: one checks the call and sizes its workspace,
    and one launches. GPU code must already be in `gpu.binary` ops. A function of many
    launches is cut into sections, and sections that differ only in their operands
    share their code.
  }];
  let options = [
    Option<"target", "target", "std::string", "\"cpu\"", "The target that the table names">,
    Option<"cpuLevel", "cpu-level", "unsigned", "3", "The x86-64 level that the code needs">
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::LLVM::LLVMDialect",
                           "::mlir::scf::SCFDialect"];
}

def ConvertScalarsToLLVM : Pass<"convert-scalars-to-llvm"> {
  let summary = "Lower `scf`, `arith`, `math` and `vector` to `llvm`, with no library calls";
  let description = [{
    Transcendental functions become polynomials, good to a few ulp. Outside GPU
    modules, bf16 conversions become integer arithmetic.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::cf::ControlFlowDialect",
                           "::mlir::LLVM::LLVMDialect", "::mlir::math::MathDialect",
                           "::mlir::vector::VectorDialect"];
}

// RUN: raddle-opt %s -convert-scalars-to-llvm \
// RUN:   | FileCheck %s --implicit-check-not=llvm.call --implicit-check-not=llvm.intr.exp \
// RUN:     --implicit-check-not=llvm.intr.log --implicit-check-not=llvm.fptrunc

// Nothing here may become a call: neither the functions nor the rounding to bf16.
// CHECK: llvm.intr.fma
// CHECK: llvm.fadd %{{.*}} : f32
// CHECK: llvm.bitcast %{{.*}} : i16 to bf16
llvm.func @f(%x: bf16) -> bf16 {
  %power = math.exp2 %x : bf16
  %log = math.log2 %power : bf16
  %bent = math.tanh %log : bf16
  %sum = arith.addf %bent, %x : bf16
  llvm.return %sum : bf16
}

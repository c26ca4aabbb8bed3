// RUN: raddle-opt %s -raddle-route=target=sm_90a | raddle-opt | FileCheck %s

!w = tensor<2x8x8xf16>
!i = tensor<3xi32>

// CHECK-LABEL: func.func @f(
func.func @f(%any: tensor<?x8xf16>, %few: tensor<48x8xf16>, %many: tensor<49x8xf16>, %w: !w, %i: !i) {
  // CHECK-NEXT: plan(#raddle.blocks<rows = 128, columns = 192, {{.*}}) few([{{.*}}swapped = true{{.*}}, up_to = 48>, {{.*}}rows = 160, {{.*}}, up_to = 288>])
  %a = raddle.grouped_matmul %any, %w, %i : tensor<?x8xf16>, !w, !i -> tensor<?x8xf16>
  // CHECK-NEXT: plan(#raddle.blocks<rows = 32, {{[^>]*}}swapped = true{{[^>]*}}>) :
  %b = raddle.grouped_matmul %few, %w, %i : tensor<48x8xf16>, !w, !i -> tensor<48x8xf16>
  // CHECK-NEXT: plan(#raddle.blocks<rows = 128, {{[^>]*}}>) :
  %c = raddle.grouped_matmul %many, %w, %i : tensor<49x8xf16>, !w, !i -> tensor<49x8xf16>
  // CHECK-NEXT: plan(#raddle.blocks<rows = 64, columns = 64, depth = 64>) :
  %d = raddle.grouped_matmul %any, %w, %i plan(#raddle.blocks<rows = 64, columns = 64, depth = 64>)
      : tensor<?x8xf16>, !w, !i -> tensor<?x8xf16>
  return
}

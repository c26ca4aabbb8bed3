include "mlir/Pass/PassBase.td"

def Route : Pass<"raddle-route", "::mlir::ModuleOp"> {
  let summary = "Attach the router's plan to each attention op and grouped matmul";
  let description = [{
    An op that already has a plan keeps it. Tile sizes decide the order of
    additions, so two plans may round differently.
  }];
  let options = [
    Option<"target", "target", "std::string", "\"cpu\"", "The target to plan for">,
    Option<"multiprocessors", "multiprocessors", "int64_t", "0",
           "The multiprocessors of a GPU that plans should fill, up to 1024; 0 is the default, 132">
  ];
}

defvar LinalgDialects = ["::mlir::arith::ArithDialect", "::mlir::linalg::LinalgDialect",
                         "::mlir::tensor::TensorDialect", "::raddle::RaddleDialect"];

def NormalizeOps : Pass<"raddle-normalize-ops", "::mlir::ModuleOp"> {
  let summary = "Rewrite upstream ops that exporters use into those that Raddle lowers";
  let description = [{
    Results that nothing uses are dropped, such as the index beside a maximum. Tensors without axes
    become scalars, `tensor.concat` a `linalg.generic`, small constant powers products, and a `dense_resource` a
    plain constant. torch-mlir's assertion that a reciprocal has no divisor of 0 goes, so that gives `inf`.
  }];
  let dependentDialects = LinalgDialects # ["::mlir::cf::ControlFlowDialect",
                                            "::mlir::math::MathDialect"];
}

def SimplifySizes : Pass<"raddle-simplify-sizes", "::mlir::ModuleOp"> {
  let summary = "Work out dynamic sizes as products of the arguments' axes";
  let description = [{
    Two axes are one size from where a `cf.assert` says so, and the call checks that they are. The
    same holds for an axis and a minimum or maximum, such as a slice's clamped end. Other
    assertions go if they always hold. `tensor.reshape` becomes a collapse and an expansion.

    A `linalg.generic` that only extracts elements at its own indices becomes a broadcast. If it would
    broadcast a dynamic axis that has a size of 1 at the call, that axis must have the result's size
    instead, as `torch.export` assumes too.
  }];
  let dependentDialects = LinalgDialects # ["::mlir::cf::ControlFlowDialect"];
}

def RaiseAttention : Pass<"raddle-raise-attention", "::mlir::ModuleOp"> {
  let summary = "Turn attention that is spelled in `linalg` into `raddle.attention`";
  let description = [{
    It finds a contraction of queries and keys, elementwise arithmetic, a softmax over the keys, and a
    contraction with the values. The ops may be named or generic, with reshapes, transposes and float
    casts between them. The softmax may be spelled out, and may give 0 for a row that is all -inf. Keys
    and values that are broadcast over groups of heads are read in place.

    The arithmetic becomes the op's scale, softcap, mask, bias and score function. A row that sees no key
    keeps what the ops give it: 0, NaN or the mean of the values. Sums may round differently.

    Each softmax that is left gets a remark that says why.
  }];
  let dependentDialects = LinalgDialects # ["::mlir::cf::ControlFlowDialect",
                                            "::mlir::math::MathDialect"];
}

def RaiseMatmuls : Pass<"raddle-raise-matmuls", "::mlir::ModuleOp"> {
  let summary = "Turn each `linalg.matmul` into a grouped matmul of one group";
  let description = [{
    The second operand must have a static shape, and may be transposed. A truncation of
    the product becomes part of the op. Sums are in f32, or in f64 for f64 operands, whatever the
    result's type.

    Any other `linalg.matmul`, and a `linalg.batch_matmul`, stays one, and takes the transposes and
    broadcasts of its operands into its indexing maps.
  }];
  let dependentDialects = LinalgDialects;
}

def FuseElementwise : Pass<"raddle-fuse-elementwise", "::mlir::ModuleOp"> {
  let summary = "Make each chain of elementwise ops, with the reduction after it, one `linalg` op";
  let description = [{
    `arith` and `math` ops on tensors, and `linalg.softmax`, become `linalg.generic` first.
    A value with several users is stored, unless it is a fill, a broadcast or booleans. A
    result of the graph that is only a view is copied. Results keep their bits.
  }];
  let dependentDialects = LinalgDialects # ["::mlir::math::MathDialect"];
}

def FuseRope : Pass<"raddle-fuse-rope", "::mlir::ModuleOp"> {
  let summary = "Make the rope of new keys, and of their queries, part of their append";
  let description = [{
    The rope that gives an `append_kv` its keys joins it, and so do other ropes by
    the same angles, unless a result is needed before the append. They then take
    one launch. Results keep their bits.
  }];
}

def FuseDispatch : Pass<"raddle-fuse-dispatch", "::mlir::ModuleOp"> {
  let summary = "Let a grouped matmul's loads gather its rows";
  let description = [{
    The dispatched rows are then stored only if something else needs them. Results keep
    their bits, except that a weight is applied to the sums, which rounds less.
  }];
}

def FuseActivation : Pass<"raddle-fuse-activation", "::mlir::ModuleOp"> {
  let summary = "Apply an activation to a grouped matmul's sums, before they are stored";
  let description = [{
    A matmul stays as it is if something else reads its product, or if it has a plan.
    The sums are no longer rounded before the activation.
  }];
}

def SpecializeLayouts : Pass<"raddle-specialize-layouts", "::mlir::ModuleOp"> {
  let summary = "Fold each cache's strides to constants and multiples of the capacity";
  let description = [{
    Every kernel that reads or writes the cache then has the constant strides in
    its 64-bit address arithmetic, and a call with other strides is refused.
    Results keep their bits.
  }];
}

def FoldBuiltMasks : Pass<"raddle-fold-built-masks", "::mlir::ModuleOp"> {
  let summary = "Turn a bias that `build_mask` makes back into its mask";
  let description = [{
    The array is then built only if something else needs it. An op keeps its bias if
    it has left padding, or a mask or score at other positions than the built mask's.
    Hidden keys are skipped and no longer added as 0, so sums may round differently.
  }];
}

def RaiseSoftcap : Pass<"raddle-raise-softcap", "::mlir::ModuleOp"> {
  let summary = "Turn a score function that starts with `c * tanh(s / c)` into a softcap";
  let description = [{
    A softcap folds both of its products into factors that the kernel applies anyway,
    so only the `tanh` is left to compute. Results may differ in their last bits.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect"];
}

def ShareMasks : Pass<"raddle-share-masks", "::mlir::ModuleOp"> {
  let summary = "Bring masks to their canonical forms, and keep one of each set of equal ones";
  let description = [{
    The same goes for scores and built masks. Layers that then have one mask also
    share its block map. Results keep their bits.
  }];
}

include "mlir/Pass/PassBase.td"

def Route : Pass<"raddle-route", "::mlir::ModuleOp"> {
  let summary = "Attach the router's plan to each attention op and grouped matmul";
  let description = [{
    An op that already has a plan keeps it. Tile sizes decide the order of
    additions, so two plans may round differently.
  }];
  let options = [
    Option<"target", "target", "std::string", "\"cpu\"", "The target to plan for">
  ];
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

def ShareMasks : Pass<"raddle-share-masks", "::mlir::ModuleOp"> {
  let summary = "Bring masks to their canonical forms, and keep one of each set of equal ones";
  let description = [{
    The same goes for scores and built masks. Layers that then have one mask also
    share its block map. Results keep their bits.
  }];
}

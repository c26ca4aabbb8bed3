include "mlir/Pass/PassBase.td"

def Route : Pass<"raddle-route", "::mlir::ModuleOp"> {
  let summary = "Attach the router's plan to each attention op";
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

def SpecializeLayouts : Pass<"raddle-specialize-layouts", "::mlir::ModuleOp"> {
  let summary = "Fold each cache's strides to constants and multiples of the capacity";
  let description = [{
    Every kernel that reads or writes the cache then has the constant strides in
    its 64-bit address arithmetic, and a call with other strides is refused. So is
    a layout that no kernel can index. Results keep their bits.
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

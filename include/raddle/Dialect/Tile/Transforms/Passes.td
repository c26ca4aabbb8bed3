include "mlir/Pass/PassBase.td"

def BuildRings : Pass<"rtile-build-rings", "::raddle::tile::KernelOp"> {
  let summary = "Bring the operands of dots, and the loads marked `ahead`, through rings";
  let description = [{
    Each load that feeds a dot becomes a ring, a push and an acquire. A load in a
    stream gets the schedule's `stages`, and any other gets one, or two with
    `prefetch`. A load marked `ahead` gets a ring too, and an `rtile.fetch` for its other
    users. So does a load of codes, which an `rtile.unpack` then reads from its stage. A computed
    tile that a dot needs in shared memory gets a ring of one stage, and an `rtile.stash`.
    Results keep their bits.
  }];
}

def InterleavePushes : Pass<"rtile-interleave-pushes", "::raddle::tile::KernelOp"> {
  let summary = "Let the consumers load their own tiles, as many steps ahead as the rings allow";
  let description = [{
    This is the schedule of sm_80, and of dots that wgmma lacks. The producer stays empty,
    and `-rtile-pipeline-dots` and `-rtile-split-roles` leave the kernel alone. A push whose
    place depends on a carried value is not moved. Results keep their bits.
  }];
  let options = [
    Option<"wideOnly", "wide-only", "bool", "false", "Take only kernels with dots of f32 or f64">
  ];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::scf::SCFDialect"];
}

def AddRelays : Pass<"rtile-add-relays", "::raddle::tile::KernelOp"> {
  let summary = "Let the copiers prepare the codes that dots read";
  let description = [{
    Codes that the consumers would only unpack and stash are widened by an `rtile.relay` instead,
    and a relay turns a tile of bytes that a dot takes untransposed. The second ring gets as many
    stages as a load's would. A kernel without a producer stays as it is. Results keep their bits.
  }];
}

def PipelineDots : Pass<"rtile-pipeline-dots", "::raddle::tile::KernelOp"> {
  let summary = "Split dots into a start and a wait, with other work between";
  let description = [{
    Two dots in a row that have the same first operand start together, and a dot stays in flight
    while the next one's codes are unpacked. A dot of bytes stays in flight until its result is needed.
    With `overlap`, a stream whose last dot only updates a carried tile is
    rotated: that dot starts in the next step, just after that step's first dot,
    and stays in flight until its result or its registers are needed. With
    `turns`, each run of starts is put between `take_turn` and `pass_turn`. Without `overlap`, a
    step's second turn lasts until the next step's first dot has started, if its rings allow that.
    With `stagger` in the place of `turns`, a rotated stream has one turn, for all of its first step,
    if that step needs nothing from other consumers.
    Results keep their bits.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::scf::SCFDialect"];
}

def PlaceReleases : Pass<"rtile-place-releases", "::raddle::tile::KernelOp"> {
  let summary = "Release each stage as soon as the last dot or fetch that reads it is done";
  let description = "Results keep their bits.";
}

def SplitRoles : Pass<"rtile-split-roles", "::raddle::tile::KernelOp"> {
  let summary = "Split a kernel into a producer and its consumers";
  let description = [{
    The producer gets the pushes and relays, and the consumers the rest, and both get the
    loops, branches and scalars. But the integers at the start of a work item are
    found by the producer alone, and sent. There is one consumer for each 64 rows of
    the tiles that are computed. Results keep their bits.
  }];
}

def ChooseCopies : Pass<"rtile-choose-copies", "::raddle::tile::KernelOp"> {
  let summary = "Say who copies each tile into its ring";
  let description = [{
    A consumer's push is `by consumers`. A producer's is `by tma`, unless its rows are
    scattered in a way that TMA cannot follow: pages that are no multiple of 8 slots, folded
    heads, or a last axis with a stride. It is then `by copiers`. A push that has a `by`
    keeps it. Results keep their bits.
  }];
}

def Allocate : Pass<"rtile-allocate", "::raddle::tile::KernelOp"> {
  let summary = "Give each role its threads and registers, and each ring its place";
  let description = [{
    A producer that has work gets a warpgroup of 128 threads, and so does each consumer.
    Without a producer, tiles of 16 rows get one warp, and two consumers share a warpgroup
    if their sums fit its registers. The producer keeps the few registers that its kind of
    work needs, and the consumers share the rest. Rings lie one after another in shared
    memory. Figures that are there already are kept. Results keep their bits.
  }];
}

def StepSchedule : Pass<"rtile-step-schedule", "::raddle::tile::KernelOp"> {
  let summary = "Step through a scheduled kernel, and fail on a deadlock or a misused stage";
  let description = [{
    Runs the scalars and the control flow of each role for the given arguments,
    with every `rtile.read` of an integer giving its last index times `spacing`, and
    any other 0. Each stage must be released once, after its
    last dot is done. Then the roles' pushes, stashes, relays, acquires, releases, sends and turns
    are played against each other. No role's step can block another's, so one order
    shows whether any order deadlocks. The pass changes nothing.
  }];
  let options = [
    ListOption<"arguments", "arguments", "int64_t",
               "The dynamic sizes of each view and the value of each scalar, in order">,
    Option<"items", "items", "int64_t", "1", "The number of work items">,
    Option<"spacing", "spacing", "int64_t", "0", "The step between integers in memory">
  ];
}

def MergeKernels : Pass<"rtile-merge-kernels", "::mlir::ModuleOp"> {
  let summary = "Keep one of each set of equal kernels";
  let description = [{
    So the layers of a model share their code. Results keep their bits.
  }];
}

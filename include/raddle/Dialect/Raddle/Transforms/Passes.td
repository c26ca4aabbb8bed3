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

# One library a layer. A layer uses only those above it in this file.
file(GLOB routing CONFIGURE_DEPENDS Routing/*.cpp)
raddle_library(RaddleRouting ${routing})

raddle_library(RaddleDialect
  Dialect/Raddle/IR/AttentionOps.cpp
  Dialect/Raddle/IR/CacheOps.cpp
  Dialect/Raddle/IR/Conjuncts.cpp
  Dialect/Raddle/IR/Dialect.cpp
  Dialect/Raddle/IR/ExpertOps.cpp
  Dialect/Raddle/IR/Formula.cpp
  Dialect/Raddle/IR/Layout.cpp
  Dialect/Raddle/IR/MaskOps.cpp
  Dialect/Raddle/IR/Ranges.cpp
  Dialect/Raddle/Transforms/FoldBuiltMasks.cpp
  Dialect/Raddle/Transforms/FuseActivation.cpp
  Dialect/Raddle/Transforms/FuseDispatch.cpp
  Dialect/Raddle/Transforms/FuseRope.cpp
  Dialect/Raddle/Transforms/Route.cpp
  Dialect/Raddle/Transforms/ShareMasks.cpp
  Dialect/Raddle/Transforms/SpecializeLayouts.cpp
  USES RaddleRouting)

raddle_library(RaddleTileDialect
  Dialect/Tile/IR/Dialect.cpp
  Dialect/Tile/IR/Syntax.cpp
  Dialect/Tile/IR/Verifiers.cpp
  Dialect/Tile/Transforms/BuildRings.cpp
  Dialect/Tile/Transforms/InterleavePushes.cpp
  Dialect/Tile/Transforms/MergeKernels.cpp
  Dialect/Tile/Transforms/PipelineDots.cpp
  Dialect/Tile/Transforms/PlaceReleases.cpp
  Dialect/Tile/Transforms/SplitRoles.cpp
  Dialect/Tile/Transforms/StepSchedule.cpp)

file(GLOB_RECURSE conversions CONFIGURE_DEPENDS Conversion/*.cpp)
list(FILTER conversions EXCLUDE REGEX Support/Emitter.cpp)
raddle_library(RaddleConversion ${conversions} $<TARGET_OBJECTS:RaddlePrecompiled>
  USES RaddleDialect RaddleTileDialect)

file(GLOB compiler CONFIGURE_DEPENDS Compiler/*.cpp)
raddle_library(RaddleCompiler ${compiler} USES RaddleConversion)

file(GLOB reference CONFIGURE_DEPENDS Reference/*.cpp)
raddle_library(RaddleReference ${reference} USES RaddleDialect)

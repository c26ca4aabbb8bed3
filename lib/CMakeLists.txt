# One library a layer. A layer uses only those above it in this file.
file(GLOB routing CONFIGURE_DEPENDS Routing/*.cpp)
raddle_library(RaddleRouting ${routing})

file(GLOB_RECURSE graphs CONFIGURE_DEPENDS Dialect/Raddle/*.cpp)
raddle_library(RaddleDialect ${graphs} USES RaddleRouting)

file(GLOB_RECURSE tiles CONFIGURE_DEPENDS Dialect/Tile/*.cpp)
raddle_library(RaddleTileDialect ${tiles})

file(GLOB_RECURSE conversions CONFIGURE_DEPENDS Conversion/*.cpp)
list(FILTER conversions EXCLUDE REGEX Support/Emitter.cpp)
raddle_library(RaddleConversion ${conversions} $<TARGET_OBJECTS:RaddlePrecompiled>
  USES RaddleDialect RaddleTileDialect)

file(GLOB compiler CONFIGURE_DEPENDS Compiler/*.cpp)
raddle_library(RaddleCompiler ${compiler} USES RaddleConversion)

file(GLOB reference CONFIGURE_DEPENDS Reference/*.cpp)
raddle_library(RaddleReference ${reference} USES RaddleDialect)

# For other programs: the C API as a shared library, and a plugin for mlir-opt.
add_library(raddle_compiler SHARED Compiler/CApi.cpp)
target_link_libraries(raddle_compiler PRIVATE RaddleCompiler raddle_runtime RaddleMLIR)
target_include_directories(raddle_compiler PRIVATE .)
set_target_properties(raddle_compiler PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
target_link_options(raddle_compiler PRIVATE LINKER:--exclude-libs,ALL)

set_target_properties(raddle_compiler PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

if(RADDLE_SHARED_MLIR)
  add_library(RaddlePlugin MODULE Plugin/Plugin.cpp)
  target_link_libraries(RaddlePlugin PRIVATE RaddleCompiler RaddleMLIR)
  set_target_properties(RaddlePlugin PROPERTIES PREFIX "" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS RaddlePlugin DESTINATION lib)
endif()

install(TARGETS RaddleRouting RaddleDialect RaddleTileDialect RaddleConversion RaddleCompiler
                raddle_compiler DESTINATION lib)
install(FILES ${PROJECT_SOURCE_DIR}/include/raddle-c/compiler.h DESTINATION include/raddle-c)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/raddle ${PROJECT_BINARY_DIR}/include/raddle
  DESTINATION include FILES_MATCHING PATTERN *.h PATTERN *.td PATTERN *.h.inc
  PATTERN CMakeFiles EXCLUDE PATTERN docs EXCLUDE)

# find_package(Raddle) gives Raddle::runtime: libraddle_runtime and its C headers.
#
# With COMPONENTS compiler, which needs MLIR 22, it also gives
#   Raddle::compiler   the C API that compiles, as a shared library
#   Raddle::mlir       the dialects, passes and pipelines, for C++ that uses the shared libMLIR
#   Raddle_PLUGIN      the path of the plugin for mlir-opt
get_filename_component(_raddle_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
if(NOT TARGET Raddle::runtime)
  add_library(Raddle::runtime SHARED IMPORTED)
  set_target_properties(Raddle::runtime PROPERTIES
    IMPORTED_LOCATION "${_raddle_root}/lib/libraddle_runtime.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_raddle_root}/include")
endif()

foreach(_raddle_component IN LISTS Raddle_FIND_COMPONENTS)
  if(_raddle_component STREQUAL "runtime")
    set(Raddle_runtime_FOUND TRUE)
  elseif(_raddle_component STREQUAL "compiler" AND EXISTS "${_raddle_root}/lib/RaddlePlugin.so")
    find_package(MLIR CONFIG QUIET HINTS /usr/lib/llvm-22/lib/cmake/mlir)
    if(MLIR_FOUND AND LLVM_VERSION_MAJOR EQUAL 22)
      set(Raddle_compiler_FOUND TRUE)
    endif()
  endif()
  if(Raddle_FIND_REQUIRED_${_raddle_component} AND NOT Raddle_${_raddle_component}_FOUND)
    set(Raddle_FOUND FALSE)
    set(Raddle_NOT_FOUND_MESSAGE "Raddle lacks the component '${_raddle_component}'. It has \
'runtime', and where it was built with the compiler and MLIR 22 is found (MLIR_DIR), 'compiler'.")
  endif()
endforeach()

if(Raddle_compiler_FOUND AND NOT TARGET Raddle::compiler)
  add_library(Raddle::compiler SHARED IMPORTED)
  set_target_properties(Raddle::compiler PROPERTIES
    IMPORTED_LOCATION "${_raddle_root}/lib/libraddle_compiler.so"
    INTERFACE_LINK_LIBRARIES Raddle::runtime)

  add_library(Raddle::mlir INTERFACE IMPORTED)
  foreach(_raddle_layer Compiler Conversion TileDialect Dialect Routing)
    target_link_libraries(Raddle::mlir INTERFACE "${_raddle_root}/lib/libRaddle${_raddle_layer}.a")
  endforeach()
  target_link_libraries(Raddle::mlir INTERFACE Raddle::runtime MLIR LLVM)
  target_include_directories(Raddle::mlir INTERFACE ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS})
  target_compile_features(Raddle::mlir INTERFACE cxx_std_20)
endif()
if(Raddle_compiler_FOUND)
  set(Raddle_PLUGIN "${_raddle_root}/lib/RaddlePlugin.so")
endif()
unset(_raddle_root)

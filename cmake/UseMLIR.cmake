# Finds MLIR, and defines how Raddle's libraries and programs are built against it.
find_package(MLIR REQUIRED CONFIG HINTS /usr/lib/llvm-22/lib/cmake/mlir)
if(NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(FATAL_ERROR "Raddle needs MLIR 22, but found ${LLVM_PACKAGE_VERSION} in ${MLIR_DIR}")
endif()
find_program(RADDLE_TBLGEN mlir-tblgen HINTS ${LLVM_TOOLS_BINARY_DIR} NO_DEFAULT_PATH REQUIRED)

add_library(RaddleHeaders INTERFACE)
target_include_directories(RaddleHeaders INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(RaddleHeaders SYSTEM INTERFACE
  ${PROJECT_BINARY_DIR}/include ${LLVM_INCLUDE_DIRS} ${MLIR_INCLUDE_DIRS} ${RADDLE_DLPACK_DIR})

add_library(RaddlePrecompiled OBJECT ${PROJECT_SOURCE_DIR}/lib/Conversion/Support/Emitter.cpp)
target_link_libraries(RaddlePrecompiled PUBLIC RaddleHeaders)
target_precompile_headers(RaddlePrecompiled PRIVATE
  <mlir/Dialect/Arith/IR/Arith.h> <mlir/Dialect/Func/IR/FuncOps.h>
  <mlir/Dialect/LLVMIR/LLVMDialect.h> <mlir/Dialect/Math/IR/Math.h> <mlir/Dialect/SCF/IR/SCF.h>
  <mlir/IR/IRMapping.h> <mlir/Pass/Pass.h> <llvm/ADT/TypeSwitch.h>)

# raddle_library(NAME SOURCES... [USES LIBRARIES...]). It links no MLIR: programs choose which.
function(raddle_library name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "USES")
  add_library(${name} STATIC ${ARG_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PUBLIC RaddleHeaders ${ARG_USES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/lib)
  target_precompile_headers(${name} REUSE_FROM RaddlePrecompiled)
  add_dependencies(${name} raddle-generated)
endfunction()

# MLIR's archives name the shared libLLVM as their dependency, so they are linked by path.
# The linker takes from them only what is used.
file(GLOB archives ${LLVM_LIBRARY_DIR}/libMLIR*.a ${LLVM_LIBRARY_DIR}/libLLVM*.a)
add_library(RaddleStaticMLIR INTERFACE)
target_link_libraries(RaddleStaticMLIR INTERFACE
  -Wl,--start-group ${archives} -Wl,--end-group -l:libz.a -l:libzstd.a)
target_link_options(RaddleStaticMLIR INTERFACE
  LINKER:--exclude-libs,ALL LINKER:--strip-all -static-libstdc++ -static-libgcc)

add_library(RaddleMLIR INTERFACE)
if(RADDLE_SHARED_MLIR)
  target_link_libraries(RaddleMLIR INTERFACE MLIR LLVM)
else()
  target_link_libraries(RaddleMLIR INTERFACE RaddleStaticMLIR)
endif()

# Linked against the archives, each program has a twin under standalone/ that needs no LLVM.
add_custom_target(standalone)

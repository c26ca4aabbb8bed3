# The package, in python/ against the shared MLIR and in standalone/python/ against its archives.
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

add_library(RaddleExtension OBJECT Native.cpp Shortcuts.cpp)
target_compile_definitions(RaddleExtension PRIVATE Py_LIMITED_API=0x030A0000)
target_include_directories(RaddleExtension PRIVATE ${PROJECT_SOURCE_DIR}/tools)
target_link_libraries(RaddleExtension PRIVATE RaddleHeaders Python3::Module)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  raddle/*.py raddle/*.pyi raddle/py.typed)

function(raddle_package name folder mlir)
  add_library(${name} MODULE ${ARGN} $<TARGET_OBJECTS:RaddleExtension>)
  target_link_libraries(${name}
    raddle-compile-main raddle-opt-main raddle-run-main RaddleRuntime ${mlir})
  # Another LLVM in the process, such as Triton's, must not meet this one's symbols.
  target_link_options(${name} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  set_target_properties(${name} PROPERTIES
    PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${folder}/raddle)
  foreach(source ${sources})
    get_filename_component(parent ${folder}/${source} DIRECTORY)
    file(MAKE_DIRECTORY ${parent})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${folder}/${source} SYMBOLIC)
  endforeach()
endfunction()

raddle_package(raddle-python ${PROJECT_BINARY_DIR}/python RaddleMLIR)
raddle_package(raddle-python-standalone ${PROJECT_BINARY_DIR}/standalone/python RaddleStaticMLIR
  EXCLUDE_FROM_ALL)
add_dependencies(standalone raddle-python-standalone)

foreach(tool raddle-opt raddle-compile raddle-run)
  file(GLOB sources CONFIGURE_DEPENDS ${tool}/*.cpp)
  raddle_library(${tool}-main ${sources} USES RaddleCompiler RaddleReference)
  target_compile_definitions(${tool}-main PRIVATE RADDLE_VERSION="${PROJECT_VERSION}")
  add_executable(${tool} $<TARGET_OBJECTS:${tool}-main>)
  target_link_libraries(${tool} RaddleCompiler RaddleReference RaddleRuntime RaddleSharedMLIR)

  add_executable(${tool}-standalone EXCLUDE_FROM_ALL $<TARGET_OBJECTS:${tool}-main>)
  target_link_libraries(${tool}-standalone
    RaddleCompiler RaddleReference RaddleRuntime RaddleStaticMLIR)
  set_target_properties(${tool}-standalone PROPERTIES
    OUTPUT_NAME ${tool} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standalone/bin)
  add_dependencies(standalone ${tool}-standalone)
endforeach()

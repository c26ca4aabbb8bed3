foreach(name opt compile run)
  set(tool raddle-${name})
  file(GLOB sources CONFIGURE_DEPENDS ${tool}/*.cpp)
  raddle_library(${tool}-main ${sources} USES RaddleCompiler RaddleReference)
  target_include_directories(${tool}-main PUBLIC .)
  target_compile_definitions(${tool}-main PRIVATE RADDLE_VERSION="${PROJECT_VERSION}")

  add_executable(${tool} Main.cpp)
  target_link_libraries(${tool} ${tool}-main RaddleRuntime RaddleMLIR)

  add_executable(${tool}-standalone EXCLUDE_FROM_ALL Main.cpp)
  target_link_libraries(${tool}-standalone ${tool}-main RaddleRuntime RaddleStaticMLIR)
  set_target_properties(${tool}-standalone PROPERTIES
    OUTPUT_NAME ${tool} RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/standalone/bin)
  add_dependencies(standalone ${tool}-standalone)
  set_target_properties(${tool} ${tool}-standalone PROPERTIES
    COMPILE_DEFINITIONS RADDLE_MAIN=${name}Main)
endforeach()

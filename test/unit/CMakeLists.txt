find_package(GTest REQUIRED)

add_executable(runtime-tests OverlapTest.cpp RuntimeTest.cpp ThreadPoolTest.cpp)
target_include_directories(runtime-tests PRIVATE ${PROJECT_SOURCE_DIR}/runtime)
target_link_libraries(runtime-tests RaddleRuntime GTest::gtest_main)
add_test(NAME runtime COMMAND runtime-tests)
set_tests_properties(runtime PROPERTIES ENVIRONMENT RADDLE_NUM_THREADS=16)

if(RADDLE_BUILD_COMPILER)
  set(run ${PROJECT_SOURCE_DIR}/tools/raddle-run)
  add_executable(compiler-tests
    CompiledTest.cpp LayoutTest.cpp NpyTest.cpp ReferenceTest.cpp RouterTest.cpp
    ${run}/HostArray.cpp ${run}/Npy.cpp)
  target_include_directories(compiler-tests PRIVATE ${run} ${PROJECT_SOURCE_DIR}/lib)
  target_link_libraries(compiler-tests
    RaddleCompiler RaddleReference RaddleRuntime RaddleMLIR GTest::gtest_main)
  add_test(NAME compiler COMMAND compiler-tests)
  set_tests_properties(compiler PROPERTIES ENVIRONMENT RADDLE_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache)
endif()

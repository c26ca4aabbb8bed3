# Headers and reference pages, generated from ODS.
file(GLOB_RECURSE definitions CONFIGURE_DEPENDS *.td)
list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)

macro(generate output source)
  get_filename_component(folder ${CMAKE_CURRENT_BINARY_DIR}/${output} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(OUTPUT ${output} DEPENDS ${definitions}
    COMMAND ${RADDLE_TBLGEN} ${ARGN} ${includes} -I${PROJECT_SOURCE_DIR}/include
            ${CMAKE_CURRENT_SOURCE_DIR}/${source} --write-if-changed -o ${output})
  list(APPEND generated ${output})
endmacro()

macro(generate_dialect folder name)
  set(ir Dialect/${folder}/IR)
  foreach(part "Dialect;dialect" "Ops;op" "Types;typedef" "Attrs;attrdef" "Enums;enum")
    list(GET part 0 stem)
    list(GET part 1 kind)
    set(only -dialect=${name} -typedefs-dialect=${name} -attrdefs-dialect=${name})
    generate(${ir}/${stem}.h.inc ${ir}/Ops.td -gen-${kind}-decls ${only})
    generate(${ir}/${stem}.cpp.inc ${ir}/Ops.td -gen-${kind}-defs ${only})
  endforeach()
  generate(docs/${name}.md ${ir}/Ops.td -gen-dialect-doc -dialect=${name})
endmacro()

macro(generate_passes folder name)
  generate(${folder}/Passes.h.inc ${folder}/Passes.td -gen-pass-decls -name ${name})
  generate(docs/${name}Passes.md ${folder}/Passes.td -gen-pass-doc)
endmacro()

generate_dialect(Raddle raddle)
generate_dialect(Tile rtile)
generate_passes(Dialect/Raddle/Transforms Graph)
generate_passes(Dialect/Tile/Transforms Tile)
generate_passes(Conversion Conversion)
generate_passes(Compiler Compiler)
add_custom_target(raddle-generated DEPENDS ${generated})

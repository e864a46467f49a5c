# Writes `output`: one C++ initializer {name, TOML text} for each file under `folder`, sorted by name.
# Adding or editing a file makes the next build configure again.
function(embed_toml folder output)
  file(GLOB_RECURSE names CONFIGURE_DEPENDS RELATIVE ${folder} ${folder}/*.toml)
  list(TRANSFORM names REPLACE "\\.toml$" "")
  list(SORT names)
  set(initializers "")
  foreach(name IN LISTS names)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${folder}/${name}.toml)
    file(READ ${folder}/${name}.toml toml)
    string(APPEND initializers "{\"${name}\", R\"toml(${toml})toml\"},\n")
  endforeach()
  file(CONFIGURE OUTPUT ${output} CONTENT "@initializers@" @ONLY)
endfunction()

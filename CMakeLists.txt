cmake_minimum_required(VERSION 3.28.0...3.28.0 FATAL_ERROR)

project(ProtonVerify)

# Where the repository is published. The Extensions Manager fetches the pictures from there.
set(ProtonVerify_URL "https://example.org/SlicerProtonVerify" CACHE STRING "The repository's web address")

set(EXTENSION_HOMEPAGE "${ProtonVerify_URL}")
set(EXTENSION_CONTRIBUTORS "The ProtonVerify project")
set(EXTENSION_DESCRIPTION "Proton dose verification from ultrasound and from 4D cone-beam CT. For research only.")
set(EXTENSION_ICONURL "${ProtonVerify_URL}/raw/main/Resources/ProtonVerify.png")
set(EXTENSION_SCREENSHOTURLS "${ProtonVerify_URL}/raw/main/Resources/ProtonAcousticDose.png ${ProtonVerify_URL}/raw/main/Resources/SyntheticCT4D.png")
set(EXTENSION_DEPENDS "NA")

find_package(Slicer REQUIRED)
include(${Slicer_USE_FILE})

# Everything in the calling folder is a script or a resource; further arguments go to Slicer's macro.
function(protonverify_build_folder)
  get_filename_component(name ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  file(GLOB_RECURSE scripts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.py)
  file(GLOB_RECURSE resources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
    *.html *.safetensors *.svg *.toml *.ui requirements.txt)
  slicerMacroBuildScriptedModule(NAME ${name} SCRIPTS ${scripts} RESOURCES ${resources} ${ARGN})
  if(BUILD_TESTING AND "WITH_GENERIC_TESTS" IN_LIST ARGN)
    slicer_add_python_unittest(SCRIPT ${name}.py)
  endif()
endfunction()

add_subdirectory(src/protonverify)
add_subdirectory(src/protonverify_slicer)
add_subdirectory(ProtonAcousticDose)
add_subdirectory(SyntheticCT4D)

include(${Slicer_EXTENSION_GENERATE_CONFIG})
include(${Slicer_EXTENSION_CPACK})

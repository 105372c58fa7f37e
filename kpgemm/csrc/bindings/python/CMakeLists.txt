find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)

python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI formats.c module.c pool.c probes.c)
target_link_libraries(_native PRIVATE kpgemm_core)
install(TARGETS _native DESTINATION kpgemm)

# Python runs a .pth file at start-up only from the root of site-packages.
install(FILES kpgemm.pth DESTINATION .)

// The entry point of a library that holds many of Inductor's kernels. Python loads it once under the name of each,
// and gets that kernel's own module. DETOPS_MODULES lists the names, each with the function that makes its module.

static PyObject* create_module(PyObject* spec, PyModuleDef*) {
  const std::pair<const char*, PyObject* (*)()> modules[] = {DETOPS_MODULES};
  PyObject* name = PyObject_GetAttrString(spec, "name");
  if (!name) return nullptr;
  const auto is_wanted = [&](const auto& each) { return PyUnicode_CompareWithASCIIString(name, each.first) == 0; };
  const auto found = std::find_if(std::begin(modules), std::end(modules), is_wanted);
  PyObject* module =
      found != std::end(modules) ? found->second() : PyErr_Format(PyExc_ImportError, "This library lacks %U.", name);
  Py_DECREF(name);
  return module;
}

PyMODINIT_FUNC PyInit_kernel() {
  static PyModuleDef_Slot slots[] = {{Py_mod_create, reinterpret_cast<void*>(create_module)},
#ifdef Py_GIL_DISABLED
                                     {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
                                     {0, nullptr}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernel", nullptr, 0, nullptr, slots};
  return PyModuleDef_Init(&definition);
}

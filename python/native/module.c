/* The module `distworker._native`. */

#include "native.h"

PyObject *raise_status(DistStatus status) {
    const char *text = dist_last_error();
    OWNED message = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
    OWNED errors = message ? PyImport_ImportModule("distworker._errors") : NULL;
    OWNED error = errors ? PyObject_CallMethod(errors, "from_status", "iO", status, message) : NULL;
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    return NULL;
}

PyObject *none_or_raise(DistStatus status) {
    return status == DIST_OK ? Py_NewRef(Py_None) : raise_status(status);
}

void flush_streams(void) {
    for (int i = 0; i < 2; i++) {
        PyObject *stream = PySys_GetObject(i ? "stderr" : "stdout");
        OWNED result = stream ? PyObject_CallMethod(stream, "flush", NULL) : NULL;
        if (!result) PyErr_Clear();
    }
}

void free_object(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "distworker._native", .m_size = -1};

PyMODINIT_FUNC PyInit__native(void) {
    OWNED module = PyModule_Create(&definition);
    OWNED core = module ? PyType_FromSpec(&core_spec) : NULL;
    if (!core || PyModule_AddType(module, (PyTypeObject *)core) < 0) return NULL;
    if (PyModule_AddIntConstant(module, "VERSION", dist_version()) < 0) return NULL;
    return Py_NewRef(module);
}

/* The module `distworker._native`. */

#include "native.h"

#include <pthread.h>

struct PythonSide python;
struct Names names;
struct Types types;
unsigned fork_generation;

PyObject *decode_text(const char *text) {
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}

PyObject *raise_status(DistStatus status) {
    OWNED message = decode_text(dist_last_error());
    OWNED error = message ? PyObject_CallFunction(python.from_status, "iO", status, message) : NULL;
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    return NULL;
}

PyObject *none_or_raise(DistStatus status) {
    return status == DIST_OK ? Py_NewRef(Py_None) : raise_status(status);
}

PyObject *take_exception(void) {
    OWNED type = NULL;
    OWNED traceback = NULL;
    PyObject *error;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    return error;
}

void flush_streams(void) {
    for (int i = 0; i < 2; i++) {
        OWNED stream = Py_XNewRef(PySys_GetObject(i ? "stderr" : "stdout"));
        OWNED result = stream ? CALL_METHOD(stream, names.flush) : NULL;
        if (!result) PyErr_Clear();
    }
}

void free_object(void *object) {
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

static PyObject *bind(PyObject *Py_UNUSED(module), PyObject *bridge) {
#define BIND(name) \
    if (!(python.name = PyObject_GetAttrString(bridge, #name))) return NULL;
    PYTHON_SIDE(BIND)
    Py_RETURN_NONE;
}

static PyObject *describe_call(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    const DistCall *call = current_call;
    if (!call) Py_RETURN_NONE;
    return Py_BuildValue("iIiIIIN", call->worker_type, call->worker_index, call->device_id,
                         call->rank, call->group_size, call->host,
                         PyBool_FromLong(dist_call_should_stop(call)));
}

/* The engine logs under its locks, so the sink must not wait for the GIL. It leaves each line,
 * whose first byte is the level, to the main thread. */

static int pass_line_on(void *line) {
    OWNED result =
        PyObject_CallFunction(python.log, "iN", *(char *)line, decode_text((char *)line + 1));
    free(line);
    return result ? 0 : -1;
}

static void log_sink(void *Py_UNUSED(user), int32_t level, const char *message) {
    char *line;
    if (asprintf(&line, "%c%s", level, message) < 0) return;
    if (Py_AddPendingCall(pass_line_on, line) < 0) free(line);
}

static PyObject *set_log_level(PyObject *Py_UNUSED(module), PyObject *args) {
    int level;
    if (!PyArg_ParseTuple(args, "i", &level)) return NULL;
    return none_or_raise(dist_set_log_sink(level ? log_sink : NULL, NULL, level));
}

static void count_fork(void) { fork_generation++; }

static PyMethodDef functions[] = {
    {"bind", bind, METH_O, NULL},
    {"describe_call", describe_call, METH_NOARGS, NULL},
    {"running_core", running_core, METH_NOARGS, NULL},
    {"address_of", address_of, METH_O, NULL},
    {"run_collective", run_collective, METH_VARARGS, NULL},
    {"run_transfer", run_transfer, METH_VARARGS, NULL},
    {"set_log_level", set_log_level, METH_VARARGS, NULL},
    {"become_template", become_template, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "distworker._native",
                                 .m_size = -1, .m_methods = functions};

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    bool has_target = spec == &in_spec || spec == &out_spec || spec == &inout_spec ||
                   spec == &per_rank_spec;
    PyObject *type = PyType_FromSpecWithBases(spec, has_target ? (PyObject *)types.mark : NULL);
    return type && PyModule_AddType(module, (PyTypeObject *)type) == 0 ? (PyTypeObject *)type
                                                                       : NULL;
}

PyMODINIT_FUNC PyInit__native(void) {
    OWNED module = PyModule_Create(&definition);
    if (!module) return NULL;
#define INTERN(name) \
    if (!(names.name = PyUnicode_InternFromString(#name))) return NULL;
    NAMES(INTERN)
#define ADD(name) \
    if (!(types.name = add_type(module, &name##_spec))) return NULL;
    TYPES(ADD)
    if (add_pto(module) < 0) return NULL;
#define CONSTANT(name) \
    if (PyModule_AddIntConstant(module, #name, DIST_##name) < 0) return NULL;
    CONSTANT(MAX_WINDOW)
    CONSTANT(MAX_WORKERS)
    CONSTANT(CONFIG_NO_HELPING)
    CONSTANT(CONFIG_SPAWN)
    CONSTANT(CONFIG_CHECK_WRITES)
    CONSTANT(CONFIG_MPI)
    if (PyModule_AddIntConstant(module, "VERSION", dist_version()) < 0) return NULL;
    if (pthread_atfork(NULL, NULL, count_fork) != 0) return PyErr_NoMemory();
    return Py_NewRef(module);
}

/* `Core`: the owner of a `DistWorker`. */

#include "native.h"

typedef struct {
    PyObject_HEAD
    DistWorker *worker;
} Core;

static PyObject *core_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *fields;
    if (!PyArg_ParseTuple(args, "O!", &PyDict_Type, &fields)) return NULL;
    OWNED self = PyType_GenericAlloc(type, 0);
    if (!self || create_worker(fields, &((Core *)self)->worker) < 0) return NULL;
    return Py_NewRef(self);
}

static void core_dealloc(Core *self) {
    dist_worker_destroy(self->worker);
    free_object((PyObject *)self);
}

static PyObject *without_gil(DistStatus (*call)(DistWorker *), Core *self) {
    PyThreadState *state = PyEval_SaveThread();
    DistStatus status = call(self->worker);
    PyEval_RestoreThread(state);
    return none_or_raise(status);
}

static PyObject *core_init(Core *self, PyObject *Py_UNUSED(none)) {
    return without_gil(dist_worker_init, self);
}

static PyObject *core_close(Core *self, PyObject *Py_UNUSED(none)) {
    return without_gil(dist_worker_close, self);
}

static PyObject *core_handle(Core *self, PyObject *Py_UNUSED(none)) {
    return PyLong_FromVoidPtr(self->worker);
}

static PyMethodDef core_methods[] = {
    {"init", METHOD(core_init), METH_NOARGS, NULL},
    {"close", METHOD(core_close), METH_NOARGS, NULL},
    {"handle", METHOD(core_handle), METH_NOARGS, NULL},
    {0},
};

PyType_Spec core_spec = {
    .name = "distworker._native.Core",
    .basicsize = sizeof(Core),
    .slots = (PyType_Slot[]){
        {Py_tp_new, core_new}, {Py_tp_dealloc, core_dealloc}, {Py_tp_methods, core_methods}, {0}},
};

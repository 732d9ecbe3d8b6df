/* The functions that `distworker.pypto` calls. */

#include "pto.h"

/* A signature is given as a `bytes` of int32. Each builder is called twice: first for the size. */

static PyObject *build_core_callable(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *signature, *binary;
    Py_ssize_t signature_bytes, binary_bytes;
    if (!PyArg_ParseTuple(args, "y#y#", &signature, &signature_bytes, &binary, &binary_bytes))
        return NULL;
    size_t bytes = 0;
    for (OWNED blob = NULL;;) {
        DistStatus status = dist_core_callable_build(
            (const int32_t *)signature, (size_t)signature_bytes / 4, binary, (size_t)binary_bytes,
            blob ? PyByteArray_AsString(blob) : NULL, bytes, &bytes);
        if (status != DIST_OK) return raise_status(status);
        if (blob) return Py_NewRef(blob);
        if (!(blob = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes))) return NULL;
    }
}

/* `build_chip_callable(signature, func_name, binary, a tuple of (func_id, blob))` */
static PyObject *build_chip_callable(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *signature, *name, *binary;
    Py_ssize_t signature_bytes, binary_bytes;
    PyObject *children;
    if (!PyArg_ParseTuple(args, "y#sy#O!", &signature, &signature_bytes, &name, &binary,
                          &binary_bytes, &PyTuple_Type, &children)) {
        return NULL;
    }
    WRITER(kernels);
    for (Py_ssize_t i = 0; i < PyTuple_Size(children); i++) {
        int func_id;
        const char *blob;
        Py_ssize_t length;
        if (!PyArg_Parse(PyTuple_GetItem(children, i), "(iy#)", &func_id, &blob, &length))
            return NULL;
        DistChipKernel kernel = {.func_id = func_id, .callable = blob, .bytes = (size_t)length};
        write_bytes(&kernels, &kernel, sizeof kernel);
    }
    if (writer_check(&kernels) < 0) return NULL;
    size_t bytes = 0;
    for (OWNED blob = NULL;;) {
        DistStatus status = dist_chip_callable_build(
            (const int32_t *)signature, (size_t)signature_bytes / 4, name, binary,
            (size_t)binary_bytes, (DistChipKernel *)kernels.data, (size_t)PyTuple_Size(children),
            blob ? PyByteArray_AsString(blob) : NULL, bytes, &bytes);
        if (status != DIST_OK) return raise_status(status);
        if (blob) return Py_NewRef(blob);
        if (!(blob = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes))) return NULL;
    }
}

/* Gives a `Core` the child behind `(address, type, pid, args_bytes)`; None shuts it down. */
static PyObject *use_mailbox(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *core, *address;
    Py_ssize_t args_bytes;
    const void *memory;
    DistMailbox mailbox = {.size = sizeof mailbox};
    if (!PyArg_ParseTuple(args, "O(Oiin)", &core, &address, &mailbox.worker_type, &mailbox.peer_pid,
                          &args_bytes) ||
        to_address(address, "mailbox_ptr", &memory) < 0) {
        return NULL;
    }
    mailbox.memory = (void *)memory, mailbox.args_bytes = (size_t)args_bytes;
    if (core == Py_None) return none_or_raise(dist_mailbox_shutdown(&mailbox));
    if (Py_TYPE(core) != types.core) return PyErr_BadArgument(), NULL;
    return none_or_raise(dist_worker_add_mailbox(((Core *)core)->worker, &mailbox));
}

/* Every executor calls this with its key, so that the engine holds no Python object. */
static PyObject *dispatch;

static int32_t execute(const DistCall *call) {
    const DistWorkerPayload *payload = call->params;
    OWNED result = PyObject_CallFunction(
        dispatch, "nKKiiOi", (Py_ssize_t)call->user, (unsigned long long)payload->callable,
        (unsigned long long)payload->args, payload->block_dim, payload->aicpu_thread_num,
        payload->enable_profiling ? Py_True : Py_False, payload->callable_id);
    OWNED error = result ? NULL : take_exception();
    return error ? fail_with(call, error) : 0;
}

static int32_t run_executor(const DistCall *call) { return in_host(execute, call); }

/* `add_executor(core, dispatch, key)`, as a chip. */
static PyObject *add_executor(PyObject *Py_UNUSED(module), PyObject *args) {
    Core *core;
    PyObject *function;
    Py_ssize_t key;
    if (!PyArg_ParseTuple(args, "O!On", types.core, &core, &function, &key)) return NULL;
    if (!dispatch) dispatch = Py_NewRef(function);
    return none_or_raise(
        dist_worker_add_executor(core->worker, DIST_WORKER_CHIP, run_executor, (void *)key));
}

/* `probe_platform(fields)`, with those of a `Core`. */
static PyObject *probe_platform(PyObject *Py_UNUSED(module), PyObject *fields) {
    if (!PyDict_Check(fields)) return PyErr_BadArgument(), NULL;
    DistWorkerConfig config = {.size = sizeof config};
    OWNED kept = read_config(fields, &config);
    if (!kept) return NULL;
    DistStatus status;
    WITHOUT_GIL(status = dist_platform_probe(&config));
    return none_or_raise(status);
}

static PyMethodDef functions[] = {
    {"build_core_callable", build_core_callable, METH_VARARGS, NULL},
    {"build_chip_callable", build_chip_callable, METH_VARARGS, NULL},
    {"use_mailbox", use_mailbox, METH_VARARGS, NULL},
    {"add_executor", add_executor, METH_VARARGS, NULL},
    {"probe_platform", probe_platform, METH_O, NULL},
    {"submit_to_chip", submit_to_chip, METH_VARARGS, NULL},
    {0},
};

int add_pto(PyObject *module) {
    if (intern_payload_fields() < 0 || PyModule_AddFunctions(module, functions) < 0) return -1;
    return add_ledger_types(module);
}

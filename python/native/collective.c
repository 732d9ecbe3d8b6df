/* The communicator of the task that this thread is running. `_collective.py` checks the arrays. */
#include "native.h"

PyObject *address_of(PyObject *Py_UNUSED(module), PyObject *array) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array, &buffer, PyBUF_SIMPLE) < 0) return NULL;
    PyObject *address = PyLong_FromVoidPtr(buffer.buf);
    PyBuffer_Release(&buffer);
    return address;
}

PyObject *run_collective(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long count, send, recv, timeout_ms;
    DistCollective call = {.size = sizeof call};
    if (!PyArg_ParseTuple(args, "iiiIKKKK", &call.pattern, &call.dtype, &call.op, &call.root, &count,
                          &send, &recv, &timeout_ms))
        return NULL;
    call.count = count, call.send = (void *)(uintptr_t)send, call.recv = (void *)(uintptr_t)recv;
    DistCommWait wait = {.size = sizeof wait, .timeout_ms = timeout_ms};
    DistComm *comm;
    DistStatus status = dist_call_comm(current_call, &comm);
    if (status != DIST_OK) return raise_status(status);
    PyThreadState *state = PyEval_SaveThread();
    status = dist_comm_run(comm, &call, &wait);
    PyEval_RestoreThread(state);
    return none_or_raise(status);
}

PyObject *run_transfer(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long count, buffer, timeout_ms;
    int is_send;
    DistTransfer message = {0};
    if (!PyArg_ParseTuple(args, "pIiKKK", &is_send, &message.peer, &message.dtype, &count, &buffer,
                          &timeout_ms))
        return NULL;
    message.flags = is_send ? DIST_TRANSFER_SEND : 0;
    message.count = count, message.buffer = (void *)(uintptr_t)buffer;
    DistCommWait wait = {.size = sizeof wait, .timeout_ms = timeout_ms};
    DistComm *comm;
    DistStatus status = dist_call_comm(current_call, &comm);
    if (status != DIST_OK) return raise_status(status);
    PyThreadState *state = PyEval_SaveThread();
    status = dist_comm_exchange(comm, &message, 1, &wait);
    PyEval_RestoreThread(state);
    return none_or_raise(status);
}

/* What the files of the module `distworker._native` share.
 *
 * The module is a client of the C API, so Python shares one engine with everything else in the
 * process. It keeps to Python's stable ABI. Unless a comment says otherwise, a function is called
 * with the GIL, returns a new reference, and gives NULL or -1 with an exception set. */

#ifndef DISTWORKER_NATIVE_H
#define DISTWORKER_NATIVE_H

#define _GNU_SOURCE
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <distworker/distworker.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static inline void drop_reference(PyObject **object) { Py_XDECREF(*object); }

/* A reference that is dropped at the end of its block. */
#define OWNED __attribute__((cleanup(drop_reference))) PyObject *
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* module.c */

/* Raises the exception for `status` with this thread's last error. Gives NULL. */
PyObject *raise_status(DistStatus status);
/* Gives None, or raises. */
PyObject *none_or_raise(DistStatus status);
/* Flushes `sys.stdout` and `sys.stderr`, and ignores their errors. */
void flush_streams(void);
/* The end of a `tp_dealloc`. */
void free_object(PyObject *object);

/* config.c */

/* Reads an integer from 0 to `most`. An error calls it `name`. */
int to_count(PyObject *value, const char *name, uint64_t most, uint64_t *out);
/* Makes a worker from a dict of the fields of `DistWorkerConfig`. */
int create_worker(PyObject *fields, DistWorker **out);

/* core.c */

extern PyType_Spec core_spec;

#endif

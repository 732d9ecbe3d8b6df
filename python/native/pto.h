/* The native half of `distworker.pypto`.
 *
 *   pto.c          the builders, the probe, mailboxes and executors
 *   pto_submit.c   a payload as a task with a Ticket
 *   pto_ledger.c   PyPTO's `submit`, with its inputs and outputs */

#ifndef DISTWORKER_PTO_H
#define DISTWORKER_PTO_H

#include "native.h"

/* pto_submit.c */

int intern_payload_fields(void);
/* Reads an address. An error calls it `name`. */
int to_address(PyObject *value, const char *name, const void **out);
/* These read a `WorkerPayload`, or only its `callable_id`. */
int read_payload(PyObject *payload, DistWorkerPayload *out);
int read_callable_id(PyObject *payload, int32_t *out);
/* Gives the future. */
PyObject *submit_payloads(Core *core, DistTask *task, const DistWorkerPayload *payloads,
                          size_t count);
PyObject *submit_to_chip(PyObject *module, PyObject *args);

/* pto_ledger.c */

int add_ledger_types(PyObject *module);

#endif

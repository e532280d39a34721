"""Small C programs that use the simulated driver."""

import textwrap

from .programs import compile_c

SHARED = ("-shared", "-fPIC")

PRELUDE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
int cuInit(), cuDevicePrimaryCtxRetain(), cuCtxSetCurrent(), cuModuleLoadData();
int cuModuleGetFunction(), cuLaunchKernel(), cuCtxSynchronize();

static inline void *start_cuda(void) {
    void *context, *module, *kernel;
    cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context);
    cuModuleLoadData(&module, ""), cuModuleGetFunction(&kernel, module, "kernel");
    return kernel;
}

static inline void print_childs_status(void) {
    int status;
    wait(&status), printf("%d\\n", status), fflush(stdout);
}
"""


def build(sim, name, source, *flags):
    """A program, or a library if its name says so, whose source is beside it in `NAME.c`."""
    path = sim.write(f"{name}.c", PRELUDE + textwrap.dedent(source))
    driver = sim.environment.simulator / "libcuda.so.1"
    shared = SHARED if name.endswith(".so") else ()
    return compile_c(path, sim.folder / name, *shared, "-pthread", *flags, driver)

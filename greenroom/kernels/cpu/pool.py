"""Threads that share out a kernel's tasks.

Each thread has a seat with a run of consecutive tasks, so that it reads memory in order, and takes from the other
seats when its own is empty. The caller waits for tasks, never for threads. That is why this is not OpenMP, where
every launch stalls until each thread has had its turn on a core that it may share with other processes.
"""

import ctypes
import math
import struct
import threading
import time
import weakref
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from greenroom.kernels.cpu.compiler import Kernel, compile_function, inlined
from greenroom.kernels.cpu.instructions import I32, I64, Longs, Pointer, PointerType, call, instruction
from greenroom.kernels.cpu.target import Precision
from greenroom.kernels.cpu.tile import CACHE_LINE

# Long enough to bridge the Python between two kernels, since waking a thread takes tens of microseconds.
SPIN_NANOSECONDS = 200_000

# The shared state is rows of 64-bit words, far enough apart not to share cache lines: a header, then the seats.
ROW = 16
JOB, PROGRESS, STOPPED = range(3)
THREADS, SCRATCH, SCRATCH_STRIDE = range(8, 11)
UNCLAIMED, END, ASLEEP, SEMAPHORE = range(4)
# A job is these words, then the kernel's arguments.
FUNCTION, TASKS, SHARED, ARGUMENT_BYTES, ARGUMENTS = range(5)
_pack_job = struct.Struct(f"{ARGUMENTS}q").pack


@instruction(types.int64, PointerType)
def _read(builder: ir.IRBuilder, word: Pointer) -> ir.Value:
    return builder.load_atomic(word.address, "seq_cst", 8)


@instruction(types.int64, PointerType, types.int64)
def _swap(builder: ir.IRBuilder, word: Pointer, value: ir.Value) -> ir.Value:
    return builder.atomic_rmw("xchg", word.address, value, "seq_cst")


@instruction(types.int64, PointerType, types.int64)
def _fetch_and_add(builder: ir.IRBuilder, word: Pointer, value: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", word.address, value, "seq_cst")


@instruction(PointerType(torch.int64), types.int64)
def _pointer(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I64.as_pointer())


@instruction(types.int64, PointerType)
def _address(builder: ir.IRBuilder, pointer: Pointer) -> ir.Value:
    return builder.ptrtoint(pointer.address, I64)


@instruction(types.none, types.int64, types.int64, types.int64, PointerType)
def _call(builder: ir.IRBuilder, function: ir.Value, task: ir.Value, scratch: ir.Value, arguments: Pointer) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64, I64, arguments.address.type])
    builder.call(builder.inttoptr(function, kind.as_pointer()), [task, scratch, arguments.address])


@instruction(types.int64)
def _nanoseconds(builder: ir.IRBuilder) -> ir.Value:
    now = cgutils.alloca_once(builder, I64, size=2)
    call(builder, "clock_gettime", I32, I32(time.CLOCK_MONOTONIC), now)
    return builder.add(builder.mul(builder.load(now), I64(10**9)), builder.load(builder.gep(now, [I64(1)])))


@instruction(types.none)
def _yield_core(builder: ir.IRBuilder) -> None:
    call(builder, "sched_yield", I32)


@instruction(types.none, PointerType)
def _sem_wait(builder: ir.IRBuilder, semaphore: Pointer) -> None:
    call(builder, "sem_wait", I32, semaphore.address)


@instruction(types.none, PointerType)
def _sem_post(builder: ir.IRBuilder, semaphore: Pointer) -> None:
    call(builder, "sem_post", I32, semaphore.address)


@inlined
def _seat(state: Longs, thread: int) -> Longs:
    return state + ROW * (thread + 1)


@inlined
def _wait_until_positive(word: Longs, state: Longs, thread: int) -> None:
    seat, deadline = _seat(state, thread), _nanoseconds() + SPIN_NANOSECONDS
    while _read(word) <= 0:
        if _nanoseconds() > deadline:
            _swap(seat + ASLEEP, 1)
            if _read(word) <= 0:
                _sem_wait(seat + SEMAPHORE)
            _swap(seat + ASLEEP, 0)
            deadline = _nanoseconds() + SPIN_NANOSECONDS
        elif thread > 0:
            _yield_core()  # a helper holds no task now, so this is the best time for another process to run


@inlined
def _wake(seat: Longs) -> None:
    if _read(seat + ASLEEP) and _swap(seat + ASLEEP, 0):
        _sem_post(seat + SEMAPHORE)


@inlined
def _work(state: Longs, thread: int, threads: int) -> None:
    finished = 0
    for turn in range(threads):
        seat = _seat(state, (thread + turn) % threads)
        while _read(seat + UNCLAIMED) > 0:
            left = _fetch_and_add(seat + UNCLAIMED, -1)
            if left <= 0:
                break
            job = _pointer(state[JOB])  # only now is it sure to be current, and to stay so until we report
            _call(job[FUNCTION], seat[END] - left, state[SCRATCH] + thread * state[SCRATCH_STRIDE], job + ARGUMENTS)
            finished += 1
    if finished and _fetch_and_add(state + PROGRESS, finished) + finished > 0:
        _wake(_seat(state, 0))


@inlined
def _do(state: Longs, job: Longs) -> None:
    tasks = job[TASKS]
    threads = min(state[THREADS], tasks) if job[SHARED] else 1
    if threads <= 1:
        for task in range(tasks):
            _call(job[FUNCTION], task, state[SCRATCH], job + ARGUMENTS)
        return
    state[JOB], state[PROGRESS] = _address(job), 1 - tasks
    for thread in range(threads):
        seat = _seat(state, thread)
        seat[END] = tasks * (thread + 1) // threads
        _swap(seat + UNCLAIMED, seat[END] - tasks * thread // threads)
        _wake(seat)
    _work(state, 0, threads)
    _wait_until_positive(state + PROGRESS, state, 0)


def _launch(state: Longs, job: Longs, size: int) -> None:
    end = _address(job) + size
    while _address(job) < end:
        _do(state, job)
        job += ARGUMENTS + job[ARGUMENT_BYTES] // 8


def _help(state: Longs, thread: int, threads: int) -> None:
    while True:
        _wait_until_positive(_seat(state, thread) + UNCLAIMED, state, thread)
        if _read(state + STOPPED):
            return
        _work(state, thread, threads)


_compiled = cache(compile_function)
_libc = ctypes.CDLL(None)


def _semaphore(seat: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(seat[SEMAPHORE:].ctypes.data)


def _stop(state: np.ndarray, helpers: list[threading.Thread]) -> None:
    state[0, STOPPED] = 1
    for seat, helper in zip(state[2:], helpers, strict=True):
        while helper.is_alive():
            seat[UNCLAIMED] = 1
            _libc.sem_post(_semaphore(seat))
            helper.join(0.01)


def aligned_zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Memory that starts on a cache line."""
    raw = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw.data, -raw.ctypes.data % CACHE_LINE)


class Pool:
    """The calling thread and `threads - 1` helpers. It runs one job at a time, without the GIL.

    Its memory is numpy's: a step that is being recorded would take in torch operations on it, and replay them.
    """

    def __init__(self, threads: int, scratch_floats: int) -> None:
        if threads < 1:
            raise ValueError(f"At least one thread is needed, not {threads}.")
        self.threads, self.scratch_floats = threads, 0
        self._state = aligned_zeros((threads + 1, ROW), np.int64)
        self._state_address = self._state.ctypes.data
        for seat in self._state[1:]:
            _libc.sem_init(_semaphore(seat), 0, 0)
        self._state[0, THREADS] = threads
        self.reserve(scratch_floats)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)
        self._launch = signature(_compiled(_launch).address)
        serve = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(_compiled(_help).address)
        helpers = [
            threading.Thread(target=serve, args=(self._state_address, thread, threads), name="kernels", daemon=True)
            for thread in range(1, threads)
        ]
        for helper in helpers:
            helper.start()
        weakref.finalize(self, _stop, self._state, helpers)

    def reserve(self, floats: int) -> None:
        """Give each thread at least this much scratch memory."""
        if floats > self.scratch_floats:
            self.scratch_floats = (floats + 1023) // 1024 * 1024
            self._scratch = aligned_zeros((self.threads, self.scratch_floats), np.float32)
            self._state[0, SCRATCH], self._state[0, SCRATCH_STRIDE] = self._scratch.ctypes.data, 4 * self.scratch_floats

    def run(self, jobs: bytes) -> None:
        """Do one job, or several that are joined, in order."""
        self._launch(self._state_address, jobs, len(jobs))


def make_job(kernel: Kernel, dtype: Precision, tasks: int, shared: bool, *arguments: Any) -> bytes:
    """Tasks 0 to `tasks - 1`, for the calling thread alone unless `shared`."""
    packed = kernel.pack(*arguments)
    return _pack_job(kernel.address(dtype), tasks, shared, len(packed)) + packed

package main

import (
	"bytes"
	"maps"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const mebibyte = 1 << 20

// The commands in this file take memory and processes in ways that a limit could miss, or could count twice. Sizes
// are in MiB.
func init() {
	maps.Copy(commands, map[string]func([]string) error{
		"pin-memfd": pinMemfd, "pin-mapping": pinMapping, "pin-segments": pinSegments,
		"read-at-once": readAtOnce, "share": share, "fork-past-limit": forkPastLimit,
	})
}

// pinMemfd fills a file in memory that it never maps.
func pinMemfd(args []string) error {
	fd, err := unix.MemfdCreate("pinned", 0)
	if err != nil {
		return err
	}
	chunk := make([]byte, mebibyte)
	for range mustAtoi(args[0]) {
		if _, err := unix.Write(fd, chunk); err != nil {
			return err
		}
	}
	return nil
}

// pinMapping fills an anonymous shared mapping, and keeps none of it resident.
func pinMapping(args []string) error {
	const flags = unix.MAP_SHARED | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE
	rest, err := unix.Mmap(-1, 0, mustAtoi(args[0])*mebibyte, unix.PROT_READ|unix.PROT_WRITE, flags)
	if err != nil {
		return err
	}
	for ; len(rest) > 0; rest = rest[mebibyte:] {
		clear(rest[:mebibyte])
		if err := unix.Madvise(rest[:mebibyte], unix.MADV_DONTNEED); err != nil {
			return err
		}
	}
	return nil
}

// pinSegments fills System V segments, which outlive the process.
func pinSegments(args []string) error {
	for range mustAtoi(args[0]) {
		id, err := unix.SysvShmGet(unix.IPC_PRIVATE, mebibyte, unix.IPC_CREAT|0o600)
		if err != nil {
			return err
		}
		segment, err := unix.SysvShmAttach(id, 0, 0)
		if err != nil {
			return err
		}
		clear(segment)
		if err := unix.SysvShmDetach(segment); err != nil {
			return err
		}
	}
	return nil
}

// readAtOnce reads a file of holes in one system call, and waits to be killed for the memory that the read took.
func readAtOnce(args []string) error {
	file, err := os.CreateTemp("/tmp", "")
	if err != nil {
		return err
	}
	size := mustAtoi(args[0]) * mebibyte
	if err := file.Truncate(int64(size)); err != nil {
		return err
	}
	const flags = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE
	buffer, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, flags)
	if err != nil {
		return err
	}
	if _, err := file.Read(buffer); err != nil {
		return err
	}
	time.Sleep(time.Minute)
	return nil
}

// share takes memory once and lets several processes have it: children of fork, and then children of vfork.
func share(args []string) error {
	held := bytes.Repeat([]byte{1}, mustAtoi(args[0])*mebibyte)
	defer runtime.KeepAlive(held)
	for range 4 {
		pid, _, errno := syscall.RawSyscall6(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0, 0, 0, 0)
		if errno != 0 {
			return errno
		}
		for pid == 0 { // the child has no runtime, and can only wait
			_, _, _ = syscall.RawSyscall6(unix.SYS_PPOLL, 0, 0, 0, 0, 0, 0)
		}
		defer unix.Kill(int(pid), unix.SIGKILL) //nolint:errcheck // it is our child
	}
	for range 20 {
		if err := exec.Command("sleep", "0.01").Run(); err != nil {
			return err
		}
	}
	return printLine("shared")
}

// forkPastLimit is fork, after it has raised its limit on processes as far as it may.
func forkPastLimit(args []string) error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NPROC, &limit); err != nil {
		return err
	}
	if unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}) != nil {
		if err := unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: limit.Max, Max: limit.Max}); err != nil {
			return err
		}
	}
	return fork(args)
}

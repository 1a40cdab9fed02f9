//go:build linux

// Package relock gives a guest that CRIU has restored the POSIX locks that it had.
//
// CRIU takes each lock again, but then closes its own descriptors of the files that the process has mapped, and Linux
// drops a process's locks on a file at any close. SQLite maps and locks the index of its write-ahead log. Without those
// locks the next process takes itself for the only user, and destroys the log under the first.
package relock

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// maxLocks bounds the locks that are looked at, since a guest chooses how many it takes.
const maxLocks = 1 << 16

// A Lock is a POSIX lock that a process of the guest holds on a file that it has mapped.
type Lock struct {
	// PID is the process's id in the guest.
	PID     int  `json:"pid"`
	FD      int  `json:"fd"`
	IsWrite bool `json:"write,omitzero"`
	// Length is zero for all that follows Start.
	Start  int64 `json:"start"`
	Length int64 `json:"length"`
}

// List returns the locks of a guest that is stopped. proc is the /proc of the PID namespace that holds the guest's.
func List(proc string) ([]Lock, error) {
	all, err := os.ReadFile(proc + "/locks")
	if err != nil {
		return nil, err
	}
	holders := map[string]bool{}
	for line := range strings.Lines(string(all)) {
		const kind, pid = 1, 4
		if fields := strings.Fields(line); len(fields) > pid && fields[kind] == "POSIX" {
			holders[fields[pid]] = true
		}
	}
	var found lister
	for holder := range holders {
		dir := filepath.Join(proc, holder)
		pid := pidInGuest(dir)
		if pid == 0 {
			continue
		}
		if err := found.add(dir, pid); err != nil {
			return nil, err
		}
	}
	return found.locks, nil
}

// pidInGuest returns the guest's id for the process whose directory in /proc is dir, or zero if that is not the
// guest's.
func pidInGuest(dir string) (pid int) {
	status, _ := os.ReadFile(dir + "/status") // a process outside the guest may have ended
	_, ids, _ := strings.Cut(string(status), "\nNSpid:")
	line, _, _ := strings.Cut(ids, "\n")
	_, _ = fmt.Sscan(line, new(int), &pid)
	return pid
}

// A lister gathers the locks of a guest's processes.
type lister struct {
	locks []Lock
	lines int
}

// add adds the locks of the process whose directory in /proc is dir.
func (l *lister) add(dir string, pid int) error {
	mapped, err := mappedInodes(dir)
	if err != nil {
		return err
	}
	descriptors, err := os.ReadDir(dir + "/fdinfo")
	if err != nil {
		return err
	}
	type lockOnFile struct {
		Lock
		file string
	}
	seen := map[lockOnFile]bool{} // each copy of a descriptor repeats its locks
	for _, descriptor := range descriptors {
		info, err := os.ReadFile(dir + "/fdinfo/" + descriptor.Name())
		if err != nil {
			return err
		}
		for line := range strings.Lines(string(info)) {
			lock, file, ok := parseLock(line)
			if !ok {
				continue
			}
			l.lines++
			if key := (lockOnFile{lock, file}); mapped[inodeOf(file)] && !seen[key] {
				seen[key] = true
				lock.PID = pid
				lock.FD, _ = strconv.Atoi(descriptor.Name()) // the kernel has only numbers there
				l.locks = append(l.locks, lock)
			}
			if l.lines > maxLocks {
				return fmt.Errorf("the guest's descriptors hold more than %d locks", maxLocks)
			}
		}
	}
	return nil
}

// inodeOf returns the last part of a file as parseLock gives it.
func inodeOf(file string) string { return file[strings.LastIndexByte(file, ':')+1:] }

// mappedInodes returns the numbers of the files that a process has mapped. It leaves out their devices, which an
// overlay reports in more than one way. To take a lock once too often does no harm.
func mappedInodes(dir string) (map[string]bool, error) {
	maps, err := os.ReadFile(dir + "/maps")
	inodes := map[string]bool{}
	for line := range strings.Lines(string(maps)) {
		const inode = 4
		if fields := strings.Fields(line); len(fields) > inode {
			inodes[fields[inode]] = true
		}
	}
	return inodes, err
}

// parseLock reads a line such as "lock: 1: POSIX ADVISORY READ 25 00:2f:1234 128 128".
func parseLock(line string) (lock Lock, file string, ok bool) {
	fields := strings.Fields(line)
	if len(fields) != 9 || fields[0] != "lock:" || fields[2] != "POSIX" {
		return lock, "", false
	}
	lock.IsWrite = fields[4] == "WRITE"
	lock.Start, _ = strconv.ParseInt(fields[7], 10, 64)
	if end, err := strconv.ParseInt(fields[8], 10, 64); err == nil { // otherwise it is "EOF"
		lock.Length = end - lock.Start + 1
	}
	return lock, fields[6], true
}

// Restore has each process take its locks again. The guest must be stopped, and stays so. The caller must be in the PID
// namespace that holds the guest's, and must be a process of its own, since it waits for those that it traces.
func Restore(locks []Lock) error {
	runtime.LockOSThread() // a tracer is one thread
	byProcess := map[int][]Lock{}
	for _, lock := range locks {
		byProcess[lock.PID] = append(byProcess[lock.PID], lock)
	}
	delete(byProcess, 0)
	dirs, _ := filepath.Glob("/proc/[0-9]*") // the pattern is valid
	for _, dir := range dirs {
		held := byProcess[pidInGuest(dir)]
		if len(held) == 0 {
			continue
		}
		pid, _ := strconv.Atoi(filepath.Base(dir)) // the pattern matches only numbers there
		if err := restoreIn(pid, held); err != nil {
			return fmt.Errorf("give process %d its locks: %w", held[0].PID, err)
		}
	}
	return nil
}

func restoreIn(pid int, locks []Lock) (err error) {
	t, err := seize(pid)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, t.release()) }()
	for _, lock := range locks {
		request := unix.Flock_t{Type: unix.F_RDLCK, Start: lock.Start, Len: lock.Length}
		if lock.IsWrite {
			request.Type = unix.F_WRLCK
		}
		if err := t.setLock(lock.FD, &request); err != nil {
			return err
		}
	}
	return nil
}

//go:build linux

package intercept

import (
	"bytes"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A guest's other threads could change a call's path or descriptor after the guard has checked it. So for a guest that
// shares the kernel, the guard opens the file, checks it, and changes the mode itself, with the caller's rights.

// chmodTimeShare bounds the guard's work for a guest, which no cgroup counts, to one part in so many of a processor.
const chmodTimeShare = 4

// A target is the file that a call names: the path relative to the caller's descriptor dir, or dir itself.
type target struct {
	dir      int
	path     string
	noFollow bool
}

// chmodForGuest carries out one of chmodCalls.
func (g *Guard) chmodForGuest(c *call, mode uint32) error {
	began := time.Now()
	defer func() { time.Sleep((chmodTimeShare - 1) * time.Since(began)) }()
	file, err := targetOf(c)
	if err != nil {
		return err
	}
	caller, err := credentialsOf(c)
	if err != nil {
		return err
	}
	dir, err := c.openPath(file.dir)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	root, err := unix.Open(c.procDir()+"/root", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(root)
	if err := c.checkAlive(); err != nil {
		return err
	}
	file.dir = dir

	result := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with the root and the ids that it was given
		result <- g.chmodAs(caller, root, file, mode)
	}()
	return <-result
}

// targetOf reads the arguments of one of chmodCalls.
func targetOf(c *call) (target, error) {
	file := target{dir: c.intArg(0)}
	pathArg, flags := 1, 0
	switch c.number {
	case unix.SYS_FCHMOD:
		if file.dir < 0 {
			return file, unix.EBADF
		}
		return file, nil
	case sysChmod:
		file.dir, pathArg = unix.AT_FDCWD, 0
	case unix.SYS_FCHMODAT2:
		flags = c.intArg(3)
	}
	path, _, isWhole := bytes.Cut(c.read(c.args[pathArg], make([]byte, unix.PathMax)), []byte{0})
	switch {
	case !isWhole:
		return file, unix.ENAMETOOLONG
	case len(path) == 0 && flags&unix.AT_EMPTY_PATH == 0:
		return file, unix.ENOENT
	}
	file.path = string(path)
	file.noFollow = flags&unix.AT_SYMLINK_NOFOLLOW != 0
	if strings.HasPrefix(file.path, "/") {
		file.dir = unix.AT_FDCWD
	}
	// This is how C libraries change a file that they have opened with O_PATH. "self" would be the guard.
	if number, ok := strings.CutPrefix(file.path, "/proc/self/fd/"); ok && !file.noFollow {
		if fd, err := strconv.Atoi(number); err == nil && fd >= 0 {
			return target{dir: fd}, nil
		}
	}
	return file, nil
}

// credentials are a thread's rights to files, with the guard's own ids.
type credentials struct {
	uid, gid     int
	groups       []int
	capabilities uint32 // the first 32, which are all that concern files
}

func credentialsOf(c *call) (caller credentials, _ error) {
	status, err := os.ReadFile(c.procDir() + "/status")
	if err != nil {
		return caller, err
	}
	numbers := map[string][]int{}
	for line := range strings.Lines(string(status)) {
		key, value, _ := strings.Cut(line, ":")
		base := 10
		if key == "CapEff" {
			base = 16
		}
		for field := range strings.FieldsSeq(value) {
			n, _ := strconv.ParseInt(field, base, 64) // the lines that are used below hold only numbers
			numbers[key] = append(numbers[key], int(n))
		}
	}
	const forFiles = 3 // after the real, the effective and the saved id
	if len(numbers["Uid"]) <= forFiles || len(numbers["Gid"]) <= forFiles || len(numbers["CapEff"]) == 0 {
		return caller, unix.EPERM
	}
	return credentials{
		uid: numbers["Uid"][forFiles], gid: numbers["Gid"][forFiles], groups: numbers["Groups"],
		capabilities: uint32(numbers["CapEff"][0]),
	}, nil
}

// chmodAs changes a file's mode as the caller would. file.dir and root are the guard's own descriptors. It changes the
// calling thread for good.
func (g *Guard) chmodAs(caller credentials, root int, file target, mode uint32) error {
	ownFDs, err := unix.Open("/proc/self/fd", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(ownFDs)
	if err := g.become(caller, root); err != nil {
		return err
	}
	fd := file.dir
	if file.path != "" {
		how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_MAGICLINKS}
		if file.noFollow {
			how.Flags |= unix.O_NOFOLLOW
		}
		if fd, err = unix.Openat2(file.dir, file.path, how); err != nil {
			return err
		}
		defer unix.Close(fd)
	}
	if err := g.checkMode(fd, mode); err != nil {
		return err
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT == unix.S_IFLNK {
		return unix.EOPNOTSUPP
	}
	// The guard's capabilities are the host's, and the caller's hold only over the guest's own files.
	if g.FirstID != 0 && (!g.isGuests(stat.Uid) || !g.isGuests(stat.Gid)) {
		return unix.EPERM
	}
	return unix.Fchmodat(ownFDs, strconv.Itoa(fd), mode, 0)
}

func (g *Guard) isGuests(id uint32) bool { return int(id) >= g.FirstID && int(id) < g.FirstID+g.IDs }

// become gives the calling thread the caller's root directory and rights to files.
func (g *Guard) become(caller credentials, root int) error {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	if err := unix.Fchdir(root); err != nil {
		return err
	}
	if err := unix.Chroot("."); err != nil {
		return err
	}
	if g.FirstID != 0 {
		if err := setFileIDs(caller); err != nil {
			return err
		}
	}
	const overFiles = 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER | 1<<unix.CAP_FSETID
	kept := caller.capabilities & overFiles
	sets := [2]unix.CapUserData{{Effective: kept, Permitted: kept}}
	return unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
}

// setFileIDs sets the ids with which the calling thread reaches files.
func setFileIDs(caller credentials) error {
	if err := unix.Setgroups(caller.groups); err != nil {
		return err
	}
	// These calls report no failure, so each is made twice. The second returns the id that the first has left.
	_, _ = unix.SetfsgidRetGid(caller.gid)
	_, _ = unix.SetfsuidRetUid(caller.uid)
	gid, _ := unix.SetfsgidRetGid(caller.gid)
	uid, _ := unix.SetfsuidRetUid(caller.uid)
	if uid != caller.uid || gid != caller.gid {
		return unix.EPERM
	}
	return nil
}

//go:build linux

package intercept

import (
	"maps"
	"slices"

	"golang.org/x/sys/unix"
)

// setID are the bits of a mode that make a program run as its owner or its group.
const setID = unix.S_ISUID | unix.S_ISGID

// A Guard keeps setuid files, setgid files and devices out of a guest's writable binds. What a guest writes there
// belongs to the directory's owner, who may be root, and "nosuid" holds only for the guest's own mount. The guest may
// still make such files in its overlays, as package managers do.
type Guard struct {
	// SharesKernel says that the callers are the guest's own programs, and not gVisor's kernel. The guard then answers
	// only the calls that change a mode, and the runtime's filter must refuse the other ways to make such a file.
	SharesKernel bool
	// FirstID and IDs are the host's ids that such a guest has. FirstID is zero if that is only the guard's own.
	FirstID, IDs int
	// AllOverlaysAreGuests says that the sentry can write to no overlay but the guest's own.
	AllOverlaysAreGuests bool
}

// A guardedCall is a system call that goes to the guard if its argument number arg has any of bits.
type guardedCall struct{ arg, bits uint32 }

// chmodCalls change the mode of a file that exists, and creatingCalls are the other ways that gVisor has.
var (
	chmodCalls = map[int32]guardedCall{
		sysChmod: {1, setID}, unix.SYS_FCHMOD: {1, setID}, unix.SYS_FCHMODAT: {2, setID}, unix.SYS_FCHMODAT2: {2, setID},
	}
	creatingCalls = map[int32]guardedCall{
		unix.SYS_OPENAT:    {3, setID},
		unix.SYS_MKNODAT:   {2, setID | unix.S_IFCHR}, // block devices have that bit too
		unix.SYS_RENAMEAT2: {4, unix.RENAME_WHITEOUT},
	}
)

func (g *Guard) calls() map[int32]guardedCall {
	calls := maps.Clone(chmodCalls)
	if !g.SharesKernel {
		maps.Copy(calls, creatingCalls)
	}
	return calls
}

// program returns the guard's part of a filter. It starts, and for other calls ends, with the call's number loaded.
func (g *Guard) program() (filter []unix.SockFilter) {
	calls := g.calls()
	for _, number := range slices.Sorted(maps.Keys(calls)) {
		filter = append(filter,
			jump(unix.BPF_JEQ, uint32(number), 0, 4),
			load(argsOffset+8*calls[number].arg), jump(unix.BPF_JSET, calls[number].bits, 0, 1), notify,
			load(numberOffset))
	}
	return filter
}

// answer returns proceed for a call that is harmless.
func (g *Guard) answer(c *call) reply {
	guarded, isGuarded := chmodCalls[c.number]
	if !isGuarded {
		guarded = creatingCalls[c.number]
	}
	switch {
	case uint32(c.args[guarded.arg])&guarded.bits == 0:
		return proceed
	case g.SharesKernel:
		return finish(g.chmodForGuest(c, uint32(c.args[guarded.arg])))
	}
	return proceedUnless(g.checkSentry(c))
}

// checkSentry checks a call of gVisor's. A guest cannot change such a call while it waits, so the kernel may carry it
// out afterwards. The sentry gives each file by a descriptor, or by one name in a directory.
func (g *Guard) checkSentry(c *call) error {
	const creating = unix.O_CREAT | unix.O_TMPFILE&^unix.O_DIRECTORY
	if c.number == unix.SYS_OPENAT && c.intArg(2)&creating == 0 {
		return nil
	}
	_, isCreating := creatingCalls[c.number]
	if name, _ := c.nameArg(1); c.number != unix.SYS_FCHMOD && (!isCreating || !isPlainName(name)) {
		return unix.EPERM
	}
	fd, err := c.openPath(c.intArg(0))
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if isCreating {
		return g.checkOnOverlay(fd)
	}
	return g.checkMode(fd, uint32(c.args[1]))
}

// checkMode fails unless the open file may get a mode that has some of setID. A directory may keep the bits that it
// has, since chmod(1) asks for that whenever it changes the others.
func (g *Guard) checkMode(fd int, mode uint32) error {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT == unix.S_IFDIR && mode&setID&^stat.Mode == 0 {
		return nil
	}
	return g.checkOnOverlay(fd)
}

// checkOnOverlay fails unless the open file is on one of the guest's overlays. A bind may be of an overlay too, but
// each bind is nosuid, and the kernel lets neither the runtime nor the guest change that. gVisor makes all its
// mounts nosuid, so there a bind of an overlay costs the guest those modes in its own.
func (g *Guard) checkOnOverlay(fd int) error {
	var stat unix.Statfs_t
	if err := unix.Fstatfs(fd, &stat); err != nil {
		return err
	}
	isGuests := g.AllOverlaysAreGuests || stat.Flags&unix.ST_NOSUID == 0
	if stat.Type != unix.OVERLAYFS_SUPER_MAGIC || !isGuests {
		return unix.EPERM
	}
	return nil
}

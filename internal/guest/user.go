//go:build linux

package guest

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/passwd"
	"github.com/sandbox/sandbox/provider"
)

// An identity is a user of the guest. The zero value is root, as the agent is.
type identity struct {
	uid, gid int
	groups   []int
	home     string
}

// lookUpUser resolves USER[:GROUP], by name or number, in the guest's own files.
func lookUpUser(spec string) (identity, error) { return lookUpUserIn("", spec) }

// lookUpUserIn is lookUpUser for the files below the directory root.
func lookUpUserIn(root, spec string) (identity, error) {
	open := func(path string) (*os.File, error) { return os.OpenFile(root+path, os.O_RDONLY|unix.O_NONBLOCK, 0) }
	found, err := passwd.LookUp(spec, open)
	if err != nil {
		return identity{}, fmt.Errorf(
			"%w %q: the name is not in the image's /etc/passwd and /etc/group; a number needs no entry",
			provider.ErrUnknownUser, spec)
	}
	return identity{uid: found.Uid, gid: found.Gid, groups: found.Sgids, home: found.Home}, nil
}

// groupsAreFixed reports whether setgroups is denied, as in a user namespace that was made without privilege.
var groupsAreFixed = sync.OnceValue(func() bool {
	setting, _ := os.ReadFile("/proc/self/setgroups")
	return bytes.HasPrefix(setting, []byte("deny"))
})

// credential returns the ids that a command of this user starts with.
func (id identity) credential() *syscall.Credential {
	credential := &syscall.Credential{Uid: uint32(id.uid), Gid: uint32(id.gid), NoSetGroups: groupsAreFixed()}
	for _, group := range id.groups {
		credential.Groups = append(credential.Groups, uint32(group))
	}
	return credential
}

// do calls act with the user's permissions. Only the calling thread changes, and only its effective ids, so the user
// gains no right to signal or trace the agent. It panics rather than leave a thread with the wrong ids.
func (id identity) do(act func() error) error {
	if id.uid == 0 && id.gid == 0 {
		return act()
	}
	runtime.LockOSThread()
	defer func() {
		if err := resumeRoot(); err != nil {
			panic(err)
		}
		runtime.UnlockOSThread()
	}()
	if err := unix.Setgroups(id.groups); err != nil {
		return err
	}
	if err := setEffective(unix.SYS_SETRESGID, id.gid); err != nil {
		return err
	}
	if err := setEffective(unix.SYS_SETRESUID, id.uid); err != nil {
		return err
	}
	return act()
}

// resumeRoot gives the calling thread the agent's own ids again.
func resumeRoot() error {
	if err := setEffective(unix.SYS_SETRESUID, 0); err != nil {
		return err
	}
	if err := setEffective(unix.SYS_SETRESGID, 0); err != nil || groupsAreFixed() {
		return err
	}
	return unix.Setgroups(nil)
}

// setEffective sets the calling thread's effective user or group id. It makes the raw system call, because package
// syscall would change every thread.
func setEffective(call uintptr, id int) error {
	const unchanged = ^uintptr(0)
	if _, _, errno := unix.RawSyscall(call, unchanged, uintptr(id), unchanged); errno != 0 {
		return errno
	}
	return nil
}

// queryAs is [identity.do] for a function that returns a value.
func queryAs[T any](id identity, get func() (T, error)) (value T, err error) {
	err = id.do(func() error {
		value, err = get()
		return err
	})
	return value, err
}

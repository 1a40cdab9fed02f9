//go:build linux

package supervisor

import (
	"encoding/binary"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

func TestOverlayOptions(t *testing.T) {
	const paths = "lowerdir=l1:l2,upperdir=changes/root,workdir=changes/root.work,"
	const untrusted = "index=off,metacopy=off,userxattr"
	for name, c := range map[string]struct {
		plan      Plan
		isPrivate bool
		want      string
	}{
		"without root": {want: paths + untrusted},
		"volatile":     {plan: Plan{VolatileRoot: true}, want: paths + untrusted + ",volatile"},
		"trusted":      {plan: Plan{Trusted: true}, want: paths + tree.TrustedOverlay + ",nfs_export=off"},
		"for CRIU": {
			plan: Plan{Trusted: true, FileHandles: true}, want: paths + tree.TrustedOverlay + ",nfs_export=on",
		},
		"over private files": {
			plan: Plan{Trusted: true, FileHandles: true}, isPrivate: true,
			want: paths + "index=off,metacopy=off,redirect_dir=nofollow",
		},
		"under the runtime's own overlay": {
			plan: Plan{Trusted: true, RuntimeKeepsRoot: true},
			want: "lowerdir=l1:l2,upperdir=mountpoints/root,workdir=mountpoints/root.work," + untrusted + ",volatile",
		},
	} {
		s := newSupervisor(c.plan)
		o := s.rootOverlay("/", []string{"l1", "l2"}, "")
		o.isPrivate = c.isPrivate
		assert.Equal(t, Rootfs, o.target, name)
		assert.Equal(t, c.want, s.overlayOptions(o), name)
	}
}

// Memory snapshots and work directories hold these names.
func TestStoredNamesStayAsReleased(t *testing.T) {
	assert.Equal(t, "root", rootUpper("/"))
	assert.Equal(t, "root-usr-local", rootUpper("/usr/local"))
	assert.Equal(t, "mount3", mountUpper(3))
	assert.Equal(t, "/dev/shm/mount3", MountSource(3))
	assert.Equal(t, "/dev/shm/bind0", BindSource(0))
	assert.Equal(t, "will.part", ExitArchiveFile+PartSuffix)
}

func TestABindsOwnerBecomesTheGuestsUser(t *testing.T) {
	const first = 10 * IDs
	s := newSupervisor(Plan{FirstID: first})
	assert.Equal(t, []syscall.SysProcIDMap{{ContainerID: 501, HostID: first, Size: 1}}, s.bindIDMap(501, 0))
	assert.Equal(t, []syscall.SysProcIDMap{
		{ContainerID: 501, HostID: first + 1000, Size: 1},
		{ContainerID: first, HostID: first, Size: 1},
	}, s.bindIDMap(501, 1000))
}

func TestOnlyASupervisorWithoutRootGetsAUserNamespace(t *testing.T) {
	const always = unix.CLONE_NEWPID | unix.CLONE_NEWNS
	assert.EqualValues(t, always, namespaces(false).Cloneflags)
	rootless := namespaces(true)
	assert.EqualValues(t, always|unix.CLONE_NEWUSER, rootless.Cloneflags)
	assert.Equal(t, []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}, rootless.UidMappings)
}

func TestAMaskHasAWhiteoutForEachHiddenPath(t *testing.T) {
	testenv.NeedRoot(t)
	t.Chdir(t.TempDir())
	mask, err := newSupervisor(Plan{}).maskLayer([]string{"a/b/c", "a/d", "e", "e/below", "f/above", "f"})
	require.NoError(t, err)
	var whiteouts []string
	require.NoError(t, fs.WalkDir(os.DirFS(mask), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type()&fs.ModeCharDevice != 0 {
			whiteouts = append(whiteouts, path)
		}
		return err
	}))
	assert.Equal(t, []string{"a/b/c", "a/d", "e", "f"}, whiteouts)
}

func TestAWritableBindMayHoldNoPrivilegedFile(t *testing.T) {
	dir, err := os.Open(t.TempDir())
	require.NoError(t, err)
	defer dir.Close()
	program := filepath.Join(dir.Name(), "bin", "program")
	require.NoError(t, os.Mkdir(filepath.Dir(program), 0o755))
	require.NoError(t, os.WriteFile(program, nil, 0o755))
	assert.NoError(t, checkNoPrivilegedFiles(dir, 0))
	for _, mode := range []fs.FileMode{0o755 | fs.ModeSetuid, 0o644 | fs.ModeSetgid} {
		require.NoError(t, os.Chmod(program, mode))
		assert.ErrorContains(t, checkNoPrivilegedFiles(dir, 0), program, mode)
	}
}

func TestTheSourceOfABindMayHaveNoLink(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.Symlink(".", dir+"/link"))
	_, err := openPath(dir + "/link/.")
	assert.ErrorIs(t, err, unix.ELOOP)
}

func TestHostIDsInAnEntryBecomeTheGuests(t *testing.T) {
	const first = 10 * IDs
	words := func(values ...uint32) (data []byte) {
		for _, value := range values {
			data = binary.LittleEndian.AppendUint32(data, value)
		}
		return data
	}
	const owner, namedUser, noID = 1, 2, math.MaxUint32
	const revision2, revision3 = 2 << 24, 3 << 24
	e := provider.Entry{UID: first + 5, GID: first - 1, Xattrs: map[string][]byte{
		"system.posix_acl_access": words(2, owner, noID, namedUser, first+7),
		"security.capability":     words(revision3, 1, 2, 3, 4, first),
		"user.other":              words(first),
	}}
	toGuestIDs(&e, first)
	assert.Equal(t, provider.Entry{UID: 5, GID: nobody, Xattrs: map[string][]byte{
		"system.posix_acl_access": words(2, owner, noID, namedUser, 7),
		"security.capability":     words(revision2, 1, 2, 3, 4),
		"user.other":              words(first),
	}}, e)
}
